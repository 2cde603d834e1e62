"""How long a call may take. Clients commonly give up after a minute, and then learn nothing."""

from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

from keep_gpu.errors import KeepGPUError
from keep_gpu.system.best_effort import in_thread
from keep_gpu.units import format_duration

T = TypeVar("T")

ORDER_SECONDS = 10  # for a start or a stop. The default retries fit, so their failure is seen
LONGEST_WAIT_SECONDS = 30
CALL_SECONDS = 45  # for any call, even if the driver hangs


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
