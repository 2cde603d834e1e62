"""Where a hold is in its lifecycle, for the threads that share it."""

import threading
from collections.abc import Callable

from keep_gpu.errors import HoldEndedError
from keep_gpu.hold.lifecycle import Ending, Lifecycle, Trigger
from keep_gpu.status import Phase


class StateMachine:
    def __init__(self, hold_name: str) -> None:
        self.hold_name = hold_name
        self.current = Lifecycle()  # replaced whole, so reading it needs no lock
        self.changed = threading.Condition()  # the one lock for every change to the hold

    def advance(self, trigger: Trigger, ending: Ending | None = None) -> None:
        with self.changed:
            self.current = self.current.after(trigger, ending)
            self.changed.notify_all()

    def is_stopping(self) -> bool:
        return self.current.is_stopping

    def wait_for(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        with self.changed:
            return bool(self.changed.wait_for(condition, timeout))

    def check_not_ending(self) -> None:
        if ending := self.current.ending:
            how = "has ended"
            if self.current.phase is Phase.DRAINING:
                how = "is draining, and ends with its job"
            raise HoldEndedError(f"{self.hold_name} {how}: {ending.reason}")
