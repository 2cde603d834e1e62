"""What `run` is asked to do."""

import shlex
from dataclasses import dataclass, field, replace

from keep_gpu import config
from keep_gpu.errors import SettingsError
from keep_gpu.machine.registration import new_name
from keep_gpu.settings import HoldSettings
from keep_gpu.system import marks
from keep_gpu.system.records import LONGEST_TEXT

HOLD_VARIABLE = "KEEP_GPU_HOLD"

# On a hold, these say which of its GPUs the job gets, and what the job is called. They must be
# typed, as a variable or a config file may be there to describe the hold itself.
_FOR_THE_LOAN = {"count", "gpus", "name", "note"}
_WITH_HOLD = _FOR_THE_LOAN | {"wait", "wait-timeout", "target"}


@dataclass(frozen=True, kw_only=True)
class Job:
    argv: tuple[str, ...]
    settings: HoldSettings  # a target above 0 keeps the lender filling idle phases
    hold: str | None = None  # the name of one to borrow from
    timeout: float | None = None
    kill_after: float = 10
    mask_by_uuid: bool = False
    mark: str = field(default_factory=marks.new_mark)

    @property
    def name(self) -> str:
        return str(self.settings.name)

    @property
    def command(self) -> str:
        return shlex.join(self.argv)[:LONGEST_TEXT]


def job_settings(
    values: config.Values, typed: config.Values, hold: str | None, queues: bool
) -> HoldSettings:
    """The job's settings. `typed` are the `values` from flags. `queues`: wait by default."""
    values = {"target": 0} | values
    if queues:
        values.setdefault("wait", True)
    if hold:
        if surplus := sorted(typed.keys() - _WITH_HOLD):
            raise SettingsError(
                f"--{surplus[0]} does not go with the hold {hold!r}, which has its own settings"
            )
        values = {
            key: each for key, each in values.items() if key in typed or key not in _FOR_THE_LOAN
        }
    elif "gpus" not in values:
        values.setdefault("count", 1)
    settings = config.settings_from(values)
    name = settings.name or new_name("job")
    return replace(settings, name=name, duration=None, idle_timeout=None, yield_to="none")
