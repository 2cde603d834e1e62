# For bash and zsh. watcher.py describes the file that this reads. Nothing here starts a process.

_keep_gpu_news=$_KEEP_GPU_NEWS _keep_gpu_secret=$_KEEP_GPU_SECRET
_keep_gpu_seen=0 _keep_gpu_label= _keep_gpu_first_label=
unset _KEEP_GPU_NEWS _KEEP_GPU_SECRET _KEEP_GPU_HOOKS

# Act on what is new. With "all", also put back variables that have been changed in this shell.
_keep_gpu_check() {
    [[ -n $_keep_gpu_news ]] || return 0
    if ! { [[ -f $_keep_gpu_news ]] && _keep_gpu_read "$1" <"$_keep_gpu_news"; }; then
        _keep_gpu_news=
        echo "keep-gpu: this shell's watcher has gone, so its mask may be wrong; open a new one" >&2
    fi
}

_keep_gpu_read() {
    local IFS=' ' secret latest number verb name text
    read -r secret latest && [[ $secret == "$_keep_gpu_secret" ]] || return 1
    [[ $1 == all || $latest != "$_keep_gpu_seen" ]] || return 0
    while read -r number verb name text; do
        if ((number <= _keep_gpu_seen)); then
            [[ $verb == *set ]] && _keep_gpu_differs "$verb" "$name" "$text" || continue
            echo "keep-gpu: $name is put back, as this shell is for the hold's GPUs" >&2
        fi
        case $verb in
            set) export "$name=$text" ;;
            unset) unset "$name" ;;
            label) _keep_gpu_label="$text " && : "${_keep_gpu_first_label:="$text "}" ;;
            say) printf 'keep-gpu: %s\n' "$text" >&2 ;;
        esac
    done
    _keep_gpu_seen=$latest
}

# A mask that the user has narrowed to some of the hold's GPUs, or to none, may stay.
_keep_gpu_differs() {
    local is_set value
    eval "is_set=\${$2+yes} value=\${$2-}"
    if [[ $1 == unset ]]; then
        [[ -n $is_set ]]
    else
        [[ -z $is_set || (-n $value && ,$3, != *,"$value",*) ]]
    fi
}

_keep_gpu_label_prompt() {
    [[ ${PS1-} == *"$_keep_gpu_label"* ]] || PS1=$_keep_gpu_label${PS1/"$_keep_gpu_first_label"/}
}
