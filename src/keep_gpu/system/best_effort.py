"""For work on the side, such as reporting on a job, whose failure must change nothing else."""

import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

from keep_gpu.system.text import first_line

T = TypeVar("T")

log = logging.getLogger(__name__)


@contextmanager
def best_effort(what: str, level: int = logging.WARNING) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.log(level, "%s failed: %s", what, first_line(error), exc_info=level == logging.DEBUG)


def best_effort_in_thread(
    what: str, work: Callable[[], None], level: int = logging.WARNING
) -> threading.Thread:
    """On a thread of its own, so that it cannot even delay the caller."""

    def run() -> None:
        with best_effort(what, level):
            work()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread


def in_thread(work: Callable[[], T]) -> Future[T]:
    """Unlike an executor's thread, this one cannot keep the interpreter from exiting."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="keep-gpu-work", daemon=True).start()
    return outcome
