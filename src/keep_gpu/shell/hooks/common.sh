# For bash and zsh. watcher.py describes the file that this reads. Nothing here starts a process.

_keep_gpu_news=$_KEEP_GPU_NEWS _keep_gpu_secret=$_KEEP_GPU_SECRET
_keep_gpu_seen=0 _keep_gpu_label= _keep_gpu_first_label=
unset _KEEP_GPU_NEWS _KEEP_GPU_SECRET _KEEP_GPU_HOOKS

# Act on what is new, put back what this shell has changed, and look over the command, if given.
_keep_gpu_check() {
    [[ -n $_keep_gpu_news ]] || return 0
    if ! { [[ -f $_keep_gpu_news ]] && _keep_gpu_read "${1-}" <"$_keep_gpu_news"; }; then
        _keep_gpu_news=
        _keep_gpu_say "this shell's watcher has gone, so its mask may be wrong; open a new one"
    fi
}

# Not on stderr, which a loop may send to a file. But under `su -c` there is no /dev/tty.
_keep_gpu_say() {
    { printf 'keep-gpu: %s\n' "$1" >/dev/tty; } 2>/dev/null ||
        printf 'keep-gpu: %s\n' "$1" >&"${_keep_gpu_terminal-2}" || :
}

_keep_gpu_read() {
    local IFS=' ' secret latest number verb name text
    read -r secret latest && [[ $secret == "$_keep_gpu_secret" ]] || return 1
    while read -r number verb name text; do
        [[ $name != *_VISIBLE_DEVICES ]] || _keep_gpu_warn "$name" "$text" "$1"
        if ((number <= _keep_gpu_seen)); then
            [[ $verb == *set ]] && _keep_gpu_differs "$verb" "$name" "$text" || continue
            _keep_gpu_say "$name is put back, as this shell is for the hold's GPUs"
            _keep_gpu_checked= # or bash would let the same value pass next time
        fi
        case $verb in
            set) export "$name=$text" ;;
            unset) unset "$name" ;;
            label) _keep_gpu_label="$text " && : "${_keep_gpu_first_label:="$text "}" ;;
            say) _keep_gpu_say "$text" ;;
        esac
    done
    _keep_gpu_seen=$latest
}

_keep_gpu_differs() {
    local is_set value
    eval "is_set=\${$2+yes} value=\${$2-}"
    if [[ -n $is_set ]]; then ! _keep_gpu_within "$2" "$3" "$value"; else [[ $1 == set ]]; fi
}

# A mask may have some of the hold's GPUs, in any order, or none. NO_GPU says why HIP's needs -1.
_keep_gpu_within() {
    [[ $3 != "$2" && $1$3 != CUDA_VISIBLE_DEVICES ]] || return 0
    [[ $1 == *_VISIBLE_DEVICES && -n $3 ]] || return 1
    local rest=$3,
    while [[ -n $rest && ,$2,-1, == *,"${rest%%,*}",* ]]; do rest=${rest#*,}; done
    [[ -z $rest ]]
}

# A mask in front of a command goes to that command alone, so it cannot be put back.
_keep_gpu_warn() {
    local rest=$3 value advice=
    [[ ${2:--1} == -1 ]] || advice=", or pick from $1=$2"
    while [[ $rest == *"$1="* ]]; do
        rest=${rest#*"$1="}
        value=${rest%%[[:space:]\;\&\|\)]*} && value=${value//[\"\']/}
        [[ $value == *[\$\`\{]* ]] || _keep_gpu_within "$1" "$2" "$value" ||
            _keep_gpu_say "warning: $1=$value is outside the hold's mask; leave it out$advice"
    done
}

_keep_gpu_label_prompt() {
    [[ ${PS1-} != *"$_keep_gpu_label"* ]] || return 0
    PS1=${PS1/"$_keep_gpu_first_label"/}
    # Powerlevel10k draws over whatever stands before it.
    if [[ $PS1 == *_p9k_* ]]; then PS1=$PS1$_keep_gpu_label; else PS1=$_keep_gpu_label$PS1; fi
}
