# Bash reads this in place of ~/.bashrc.

source "$_KEEP_GPU_HOOKS/common.sh"

_keep_gpu_before_prompt() {
    local status=$?
    _keep_gpu_check all
    _keep_gpu_label_prompt
    return $status
}

# The hold may end while the shell waits at its prompt, so commands need a check too.
_keep_gpu_before_command() {
    # This expands to nothing in another bash, which may inherit PROMPT_COMMAND.
    local hook='${_keep_gpu_seen+_keep_gpu_before_prompt}'
    if [[ ${PROMPT_COMMAND[*]-} == *"$hook"* ]]; then
        _keep_gpu_check new 2>&3
        return 0
    fi
    _keep_gpu_check all 2>&3 # at the start, or after ~/.bashrc has been read again
    if [[ -n ${PROMPT_COMMAND[1]+several} ]] && ((BASH_VERSINFO * 100 + BASH_VERSINFO[1] > 500)); then
        PROMPT_COMMAND+=("$hook")
    else  # unlike an assignment, this does not abort the user's command if it is read-only
        printf -v PROMPT_COMMAND '%s\n%s' "${PROMPT_COMMAND-}" "$hook" || :
    fi
}

if [[ -f ~/.bashrc ]]; then source ~/.bashrc; fi

# The user's own trap goes first. The argument keeps $_ as it was.
eval "_keep_gpu_trap=($(trap -p DEBUG))"
trap "${_keep_gpu_trap[2]-}"$'\n''{ _keep_gpu_before_command "$_"; } 3>&2 2>/dev/null' DEBUG
unset _keep_gpu_trap
