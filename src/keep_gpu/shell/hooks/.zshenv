# Zsh reads this first, as ZDOTDIR leads here. It finds the user's other files by itself.

if [[ -n ${_KEEP_GPU_ZDOTDIR+set} ]]; then ZDOTDIR=$_KEEP_GPU_ZDOTDIR; else unset ZDOTDIR; fi
unset _KEEP_GPU_ZDOTDIR
source "$_KEEP_GPU_HOOKS/common.sh"

_keep_gpu_before_prompt() {
    emulate -L zsh
    _keep_gpu_check
    _keep_gpu_label_prompt
    _keep_gpu_go_last
}

# The hold may end while the shell waits at its prompt, so commands need a check too.
_keep_gpu_before_command() {
    emulate -L zsh
    _keep_gpu_check "$3"
    _keep_gpu_go_last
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
