# Zsh reads this first, as ZDOTDIR leads here. It finds the user's other files by itself.

if [[ -n ${_KEEP_GPU_ZDOTDIR+set} ]]; then ZDOTDIR=$_KEEP_GPU_ZDOTDIR; else unset ZDOTDIR; fi
unset _KEEP_GPU_ZDOTDIR
source "$_KEEP_GPU_HOOKS/common.sh"

# Zsh has no hook between the commands of `activate && train`, so the check ends the function that
# sets a mask. It would replace that function's own EXIT trap, so it withdraws at any trap.
_keep_gpu_has_trap= _keep_gpu_within_a_line='case $ZSH_EVAL_CONTEXT/$ZSH_DEBUG_CMD in
    (*shfunc*/trap\ *|*shfunc*/TRAP*) trap - DEBUG ;;
    (*shfunc*_VISIBLE_DEVICES*) trap "() { emulate -L zsh; _keep_gpu_check }" EXIT ;;
esac'

_keep_gpu_before_prompt() {
    emulate -L zsh
    unsetopt localtraps
    [[ -z $_keep_gpu_has_trap || $(trap) != *ZSH_DEBUG_CMD*_keep_gpu_check* ]] || trap - DEBUG
    _keep_gpu_has_trap=
    _keep_gpu_check
    _keep_gpu_label_prompt
    _keep_gpu_go_last
}

# The hold may end while the shell waits at its prompt, so commands need a check too.
_keep_gpu_before_command() {
    emulate -L zsh
    _keep_gpu_check "$3"
    _keep_gpu_go_last
    if [[ $3 == *(\&\&|\|\||\;)* && $(trap) != *DEBUG* ]]; then
        unsetopt localtraps
        _keep_gpu_has_trap=yes
        trap $_keep_gpu_within_a_line DEBUG
    fi
    # .zshrc may be read again. Only then, as anything scheduled replaces $pipestatus.
    [[ " $3" != *[[:space:]](source|.)\ * ]] || sched +0 '_keep_gpu_after_source && :'
}

_keep_gpu_after_source() {
    local last=$?
    _keep_gpu_before_prompt
    return $last
}

# After any hook that rebuilds the prompt or sets a mask.
_keep_gpu_go_last() {
    precmd_functions=(${precmd_functions:#_keep_gpu_before_prompt} _keep_gpu_before_prompt)
    preexec_functions=(${preexec_functions:#_keep_gpu_before_command} _keep_gpu_before_command)
}

# This runs just before the first prompt, whatever .zshrc has done to the lists of hooks.
sched +0 _keep_gpu_before_prompt

if [[ -f ${ZDOTDIR-$HOME}/.zshenv ]]; then source "${ZDOTDIR-$HOME}/.zshenv"; fi
