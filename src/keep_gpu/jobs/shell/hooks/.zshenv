# Zsh reads this first, as ZDOTDIR leads here. It finds the user's other files by itself.

if [[ -n ${_KEEP_GPU_ZDOTDIR+set} ]]; then ZDOTDIR=$_KEEP_GPU_ZDOTDIR; else unset ZDOTDIR; fi
unset _KEEP_GPU_ZDOTDIR
source "$_KEEP_GPU_HOOKS/common.sh"

_keep_gpu_before_prompt() {
    emulate -L zsh
    _keep_gpu_check all
    _keep_gpu_label_prompt
    _keep_gpu_go_last
}

# The hold may end while the shell waits at its prompt, so commands need a check too.
_keep_gpu_before_command() {
    emulate -L zsh
    _keep_gpu_check all
    _keep_gpu_go_last
}

# After any hook that rebuilds the prompt or sets a mask.
_keep_gpu_go_last() {
    precmd_functions=(${precmd_functions:#_keep_gpu_before_prompt} _keep_gpu_before_prompt)
    preexec_functions=(${preexec_functions:#_keep_gpu_before_command} _keep_gpu_before_command)
}

# This runs just before the first prompt, whatever .zshrc has done to the lists of hooks.
if [[ -o interactive ]]; then sched +0 _keep_gpu_before_prompt; fi

if [[ -f ${ZDOTDIR-$HOME}/.zshenv ]]; then source "${ZDOTDIR-$HOME}/.zshenv"; fi

if [[ ! -o interactive ]]; then _keep_gpu_check all; fi
