"""The variables that decide which GPUs a program sees, inside a hold and outside."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress

from keep_gpu.gpus.amd.rocm_masks import MASKS, OPENCL
from keep_gpu.gpus.base import HOLD_VARIABLE

ENDED_VARIABLE = "_KEEP_GPU_ENDED"  # replaces `HOLD_VARIABLE` in a shell whose hold has ended
MASK_VARIABLES = (*MASKS, OPENCL, "CUDA_DEVICE_ORDER")
# Not empty: some releases of HIP ignore an empty mask, and then show every GPU.
NO_GPU = dict.fromkeys(MASKS, "-1")
# In a hold's shell: the mask that its user had before, to which their jobs can go back.
OWN_MASKS_VARIABLE = "_KEEP_GPU_OWN_MASKS"


def drop_masks() -> dict[str, str]:
    """Let this process see the whole machine, if it has no backend yet. Returns what it unset."""
    os.environ.pop(ENDED_VARIABLE, None)
    return {name: os.environ.pop(name) for name in MASK_VARIABLES if name in os.environ}


def masks_in(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if name in MASK_VARIABLES}


def naming_gpus(variables: Mapping[str, str | None]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if value and name in MASKS}


def as_typed(variables: Mapping[str, str | None]) -> str:
    """The masks among these, as they would stand before a command."""
    return " ".join(f"{name}={value}" for name, value in naming_gpus(variables).items())


def before_any_hold(environment: Mapping[str, str]) -> dict[str, str]:
    """The user's own masks. Empty if a hold's variables came without them, as in a dotenv file."""
    with suppress(KeyError, ValueError, TypeError):
        return dict(json.loads(environment[OWN_MASKS_VARIABLE]))
    return {} if HOLD_VARIABLE in environment else masks_in(environment)


def remembered(environment: Mapping[str, str]) -> dict[str, str | None]:
    """The variable to set along with a hold's mask."""
    return {OWN_MASKS_VARIABLE: json.dumps(before_any_hold(environment))}


def outside_any_hold(environment: Mapping[str, str], masks: Mapping[str, str]) -> dict[str, str]:
    ours = {HOLD_VARIABLE, OWN_MASKS_VARIABLE, *masks_in(environment)}
    return {name: value for name, value in environment.items() if name not in ours} | dict(masks)
