"""Read telemetry on a thread of its own, because a call to a sick GPU may never return."""

import threading
import time
from collections.abc import Callable, Sequence

from keep_gpu.gpus.base import GPU, Backend, Detail, Reader, Reading
from keep_gpu.system.text import first_line
from keep_gpu.system.threads import Mailbox

HUNG_SECONDS = 2.0
_STALE_SECONDS = 0.5
_STEP_SECONDS = 0.05


class Monitor:
    """Reads one GPU with a timeout. At most one call to the driver is under way at a time."""

    def __init__(self, backend: Backend, gpu: GPU) -> None:
        self._questions: Mailbox[Detail | None] = Mailbox()
        self._answers: Mailbox[tuple[float, Reading]] = Mailbox()
        self._asked_at: float | None = None
        self._asked_for = Detail.BASIC
        name = f"keep-gpu-telemetry-{gpu.index}"
        reader = backend.reader(gpu)
        threading.Thread(target=self._serve, args=(reader,), name=name, daemon=True).start()

    def _serve(self, reader: Reader) -> None:
        while (detail := self._questions.get()) is not None:
            try:
                reading = reader(detail)
            except Exception as error:  # vendors' bindings raise more than they document
                reading = Reading(error=f"the telemetry failed: {first_line(error)}")
            self._answers.put((time.monotonic(), reading))

    def ask(self, detail: Detail) -> None:
        if self._asked_at is None:
            self._asked_at, self._asked_for = time.monotonic(), detail
            self._questions.put(detail)

    def read(self, detail: Detail, timeout: float) -> Reading | None:
        """A fresh reading, or `None` if it is late. One that is hung reads as an error."""
        self.ask(detail)
        assert self._asked_at is not None
        waited = time.monotonic() - self._asked_at
        if (answer := self._answers.get(timeout - waited)) is None:
            hung = max(waited, timeout) >= HUNG_SECONDS
            return Reading(error="the telemetry does not answer") if hung else None
        answered_at, reading = answer
        self._asked_at = None
        stale = waited > timeout and time.monotonic() - answered_at > _STALE_SECONDS
        if stale or detail not in self._asked_for:  # it answers an earlier question
            return self.read(detail, timeout)
        return reading

    def close(self) -> None:
        self._questions.put(None)


class Monitors:
    """Monitors for several GPUs, read side by side."""

    def __init__(self, backend: Backend, gpus: Sequence[GPU]) -> None:
        self._monitors = [Monitor(backend, gpu) for gpu in gpus]

    def read(self, detail: Detail, abandoned: Callable[[], bool] = lambda: False) -> list[Reading]:
        """Once `abandoned()`, a GPU that is slow to answer reads as unknown."""
        for monitor in self._monitors:
            monitor.ask(detail)
        readings = []
        for monitor in self._monitors:
            timeout = _STEP_SECONDS
            while (reading := monitor.read(detail, timeout)) is None and not abandoned():
                timeout += _STEP_SECONDS
            readings.append(reading or Reading())
        return readings

    def close(self) -> None:
        for monitor in self._monitors:
            monitor.close()
