# Fish reads this after the user's config. It does what common.sh does for bash and zsh.

set -g _keep_gpu_news $_KEEP_GPU_NEWS
set -g _keep_gpu_secret $_KEEP_GPU_SECRET
set -g _keep_gpu_seen 0
set -e _KEEP_GPU_NEWS _KEEP_GPU_SECRET _KEEP_GPU_HOOKS

# Before commands too, as the hold may end while the shell waits at its prompt.
function _keep_gpu_check --on-event fish_preexec
    set -q _keep_gpu_news; or return
    if not begin; test -f $_keep_gpu_news; and _keep_gpu_read "$argv" <$_keep_gpu_news; end
        set -e _keep_gpu_news
        echo "keep-gpu: this shell's watcher has gone, so its mask may be wrong; open a new one" >&2
    end
end

function _keep_gpu_read -a command
    read -l -d ' ' secret latest; and test "$secret" = $_keep_gpu_secret; or return 1
    while read -l -d ' ' number verb name text
        string match -q -- '*_VISIBLE_DEVICES' $name; and _keep_gpu_warn $name "$text" $command
        if test $number -le $_keep_gpu_seen
            contains $verb set unset; and _keep_gpu_differs $verb $name "$text"; or continue
            echo "keep-gpu: $name is put back, as this shell is for the hold's GPUs" >&2
        end
        switch $verb
            case set
                set -gx $name "$text"
            case unset
                set -eg $name
                # A universal variable is saved for all the user's shells, and one cannot hide it.
                set -qUx $name
                and echo "keep-gpu: the universal $name may lead programs to other GPUs" >&2
            case label
                set -g _keep_gpu_label "$text "
            case say
                printf 'keep-gpu: %s\n' $text >&2
        end
    end
    set -g _keep_gpu_seen $latest
    return 0
end

function _keep_gpu_differs -a verb name wanted
    if test $verb = unset
        set -qg $name; or return 1
    else
        set -qx $name; or return 0
    end
    not _keep_gpu_within $name $wanted "$$name"
end

function _keep_gpu_within -a name wanted value
    test "$value" = "$wanted"; or test "$name$value" = CUDA_VISIBLE_DEVICES; and return
    string match -q -- '*_VISIBLE_DEVICES' $name; and test -n "$value"; or return
    for entry in (string split -- , $value)
        contains -- $entry -1 (string split -- , $wanted); or return
    end
end

function _keep_gpu_warn -a name wanted command
    set -l advice ''
    contains -- $wanted '' -1; or set advice ", or pick from $name=$wanted"
    set -l pattern "(?:$name=|set +(?:-[lgx]+ +)*$name +)\K[^\s;&|)]*"
    for value in (string match -ar -- $pattern $command | string replace -ar '["\']' '')
        string match -qr '[$({]' -- $value; or _keep_gpu_within $name $wanted $value
        or echo "keep-gpu: warning: $name=$value is outside the hold's mask; leave it out$advice" >&2
    end
end

function _keep_gpu_before_prompt --on-event fish_prompt
    _keep_gpu_check
    set -q _keep_gpu_label; or return
    string match -q -- '*_keep_gpu_label*' (functions fish_prompt); and return
    # Each copy has a name of its own, as it may call an earlier one, like a virtualenv's does.
    set -l inner _keep_gpu_prompt_(random)(random)
    functions --copy fish_prompt $inner
    function fish_prompt --inherit-variable inner
        set -l prompt ($inner $argv | string collect --no-trim-newlines)
        string replace -q -- $_keep_gpu_label '' "$prompt"; or printf %s $_keep_gpu_label
        printf %s $prompt
    end
end

_keep_gpu_check
