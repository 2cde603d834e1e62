"""The mask that a user had before a hold's took its place, to which their jobs can go back."""

import json
from collections.abc import Mapping
from contextlib import suppress

from keep_gpu.devices.base import HOLD_VARIABLE

VARIABLE = "_KEEP_GPU_OWN_MASKS"

_SUFFIXES = ("_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "CUDA_DEVICE_ORDER")


def masks_in(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if name.endswith(_SUFFIXES)}


def find(environment: Mapping[str, str]) -> dict[str, str]:
    """None, if a hold's variables came without them, as from a dotenv file."""
    with suppress(KeyError, ValueError, TypeError):
        return dict(json.loads(environment[VARIABLE]))
    return {} if HOLD_VARIABLE in environment else masks_in(environment)


def to_keep(environment: Mapping[str, str]) -> dict[str, str | None]:
    """The variable to set along with a hold's mask."""
    return {VARIABLE: json.dumps(find(environment))}


def restored(environment: Mapping[str, str], masks: Mapping[str, str]) -> dict[str, str]:
    """The environment outside any hold."""
    ours = {HOLD_VARIABLE, VARIABLE, *masks_in(environment)}
    return {name: value for name, value in environment.items() if name not in ours} | dict(masks)
