"""What every tool takes: its arguments, the hold settings that they add up to, and its time."""

import re
from collections.abc import Callable, Mapping
from concurrent import futures
from dataclasses import replace
from typing import Annotated, Any, TypeVar

from pydantic import Field, StrictInt

from keep_gpu import config
from keep_gpu.errors import KeepGPUError
from keep_gpu.machine import limits
from keep_gpu.options import OPTIONS, HoldSettings, checked
from keep_gpu.system.threads import in_thread
from keep_gpu.units import format_duration

DEFAULT_DURATION_SECONDS = 3600

# Arguments are named as the flags are, since errors advise flags. `for` cannot be a parameter.
_OPTION_OF = {option.key.replace("-", "_"): option for option in config.HOLD_FLAGS.values()}
_OPTION_OF["duration"] = OPTIONS["duration"]

T = TypeVar("T")

ORDER_SECONDS = 10  # for a start or a stop. The default retries fit, so their failure is seen
LONGEST_WAIT_SECONDS = 30
CALL_SECONDS = 45  # for any call, even if the driver hangs


def option(argument: str, remark: str = "") -> Any:
    """Describes a hold option with the command's own help."""
    help = re.sub(r"--(\w+)", r"`\1`", _OPTION_OF[argument].help)
    return Field(description=f"{help} {remark}".strip())


Name = Annotated[str, Field(description="The name of a hold or a job, as `status` lists it.")]
GPUs = Annotated[
    str | list[StrictInt | str] | None, option("gpus", "Without this or `count`: one free GPU.")
]


def check(arguments: Mapping[str, object]) -> dict[str, object]:
    """Those that are given. An error names the argument."""
    given = {name: value for name, value in arguments.items() if value is not None}
    for name, value in given.items():
        checked(name, _OPTION_OF[name].parse, value)
    return given


def hold_settings(arguments: Mapping[str, object]) -> HoldSettings:
    """A tool's hold settings. Arguments beat KEEP_GPU_* variables, which beat the config file."""
    given = check(arguments)
    values = config.gather({_OPTION_OF[name].key: value for name, value in given.items()})
    settings = config.settings_from(config.one_gpu_unless_told(values))
    # No call may lead to a command, not even to one that the config file names.
    return replace(settings, notify=None, duration=settings.duration or _default_duration())


def _default_duration() -> float:
    limit = limits.current().duration
    return min(DEFAULT_DURATION_SECONDS, limit.value) if limit else DEFAULT_DURATION_SECONDS


def simulated_count() -> int | None:
    return config.settings_from(config.gather({})).simulate


class StillRunningError(KeepGPUError):
    """The work goes on, with nobody waiting for it."""


def within(seconds: float, work: Callable[[], T]) -> T:
    """What `work` returns or raises, if it does so in time. If not, it is left running."""
    outcome = in_thread(work)
    if not futures.wait([outcome], seconds).done:
        raise StillRunningError(
            f"no answer in {format_duration(seconds)}: the driver, a hold or the disk may be "
            "stuck. The call may still take effect, so check `status` before repeating it"
        )
    return outcome.result()
