# Bash reads this in place of ~/.bashrc.

source "$_KEEP_GPU_HOOKS/common.sh"
_keep_gpu_now= _keep_gpu_checked= _keep_gpu_may_trap= _keep_gpu_has_prompted=
_keep_gpu_terminal=255 # where bash keeps it

_keep_gpu_before_prompt() {
    local status=$?
    _keep_gpu_has_prompted=yes _keep_gpu_checked=
    _keep_gpu_check
    _keep_gpu_label_prompt
    return $status
}

# The hold may end while the shell waits at its prompt, so commands need a check too.
_keep_gpu_before_command() {
    _keep_gpu_checked=$_keep_gpu_now
    _keep_gpu_check "${1-}"
    _keep_gpu_join
    _keep_gpu_watch_sources
}

# A RETURN trap fires after each `source`, where it sees only a DEBUG trap that the file has set.
# Under `set -T` it fires after each function too, which would cost too much. It is not set before
# the first command, as hooks that install themselves at the first prompt would take it for that.
_keep_gpu_watch_sources() {
    [[ -n $_keep_gpu_may_trap && -n $_keep_gpu_has_prompted ]] || return 0
    _keep_gpu_may_trap=
    trap '{ [[ $- == *T* ]] || { _keep_gpu_check; _keep_gpu_join "$(trap -p DEBUG)"; }; } 2>/dev/null' RETURN
}

# This runs for each command of a loop, and bash copies it each time, so it is short. It reads the
# file only every 10 ms (in bash 4, every second), unless a mask has changed or is about to.
_keep_gpu_debug() {
    _keep_gpu_now=$SECONDS${EPOCHREALTIME+${EPOCHREALTIME::13}}/${CUDA_VISIBLE_DEVICES-.}/${HIP_VISIBLE_DEVICES-.}/${ROCR_VISIBLE_DEVICES-.}
    [[ $_keep_gpu_now == "$_keep_gpu_checked" && $BASH_COMMAND != *_DEVICES=* ]] ||
        _keep_gpu_before_command "$BASH_COMMAND"
}

# Join the user's hooks, which ~/.bashrc sets anew each time. $1 is what `trap -p DEBUG` prints.
_keep_gpu_join() {
    if [[ ${PROMPT_COMMAND[*]-} == *__bp_* ]]; then # bash-preexec, which must have both to itself
        precmd_functions=(${precmd_functions[@]/_keep_gpu_before_prompt} _keep_gpu_before_prompt)
        preexec_functions=(${preexec_functions[@]/_keep_gpu_before_command} _keep_gpu_before_command)
        return 0
    fi
    # It expands to nothing in another bash, which may inherit PROMPT_COMMAND. With `&&`, the status
    # that it hands on is no failure to `set -e` or an ERR trap.
    local hook='{ ${_keep_gpu_seen+_keep_gpu_before_prompt} && : _keep_gpu_; } 2>/dev/null' theirs
    if [[ ${PROMPT_COMMAND[*]-} == *"$hook"* ]]; then
        :
    elif [[ -n ${PROMPT_COMMAND[1]+several} ]] && ((BASH_VERSINFO * 100 + BASH_VERSINFO[1] > 500)); then
        PROMPT_COMMAND+=("$hook")
    else  # unlike an assignment, this does not abort the user's command if it is read-only
        printf -v PROMPT_COMMAND '%s\n%s' "${PROMPT_COMMAND-}" "$hook" || :
    fi
    [[ -n ${1-} && $1 != *_keep_gpu_debug* ]] || return 0
    eval "theirs=($1)"
    # The user's goes first, but not for our hook, which VS Code would take for the user's command.
    # The argument keeps $_ as it was, and `set -x` has nowhere to write.
    theirs=${theirs[2]:+'case $BASH_COMMAND in *_keep_gpu_*) ;; *) '${theirs[2]}$'\n'esac$'\n'}
    trap "$theirs"'{ _keep_gpu_debug "$_"; } 2>&-' DEBUG
}

if [[ -f ~/.bashrc ]]; then source ~/.bashrc; fi

_keep_gpu_check
_keep_gpu_join "$(trap -p DEBUG) "
[[ -n $(trap -p RETURN) ]] || _keep_gpu_may_trap=yes
