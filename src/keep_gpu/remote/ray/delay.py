"""Why a hold that was asked for is not held yet, and when that is worth telling. Pure."""

from collections.abc import Callable
from dataclasses import dataclass, field

from keep_gpu.remote.ray.fit import Fit, Verdict
from keep_gpu.remote.ray.records import HoldState, RayHoldStatus
from keep_gpu.status import State

# How long each state on the way to a hold normally lasts. Ray's view of what is free lags, so even
# a refusal takes a moment.
_USUAL_SECONDS = {"pending": 2, "allocating": 10, "unresponsive": 0}
_PLACING_SECONDS = 15  # for a pending group that may well fit


@dataclass(frozen=True)
class Delay:
    """Delays are equal if their cause is.

    The reason is left out of that: it has amounts, which change all the time on a busy cluster.
    """

    state: HoldState
    reason: str = field(compare=False)
    verdict: Verdict | None = None  # while pending
    late_bundles: tuple[int, ...] = ()  # while allocating

    @classmethod
    def of(cls, status: RayHoldStatus, check_fit: Callable[[], Fit]) -> "Delay | None":
        """`None` once the hold has been obtained.

        A status has no verdict, so a pending hold's verdict and reason both come from `check_fit`.
        """
        if status.state not in _USUAL_SECONDS:
            return None
        if status.state == "pending":
            outlook = check_fit()
            return cls(status.state, outlook.reason, verdict=outlook.verdict)
        late = tuple(gpu.bundle for gpu in status.gpus if gpu.state == State.ALLOCATING)
        return cls(status.state, status.reason, late_bundles=late)

    @property
    def usual_seconds(self) -> float:
        """For this long in its state, the delay is neither news nor a reason to give up."""
        if self.verdict in (Verdict.FITS, Verdict.UNKNOWN):
            return _PLACING_SECONDS
        return _USUAL_SECONDS[self.state]
