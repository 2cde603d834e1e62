"""For work on the side, such as reporting on a job, whose failure must change nothing else."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from keep_gpu.system.text import first_line

log = logging.getLogger(__name__)


@contextmanager
def best_effort(what: str, level: int = logging.WARNING) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.log(level, "%s failed: %s", what, first_line(error), exc_info=level == logging.DEBUG)


def in_passing(
    what: str, work: Callable[[], None], level: int = logging.WARNING
) -> threading.Thread:
    """On a thread of its own, so that it cannot even delay the caller."""

    def run() -> None:
        with best_effort(what, level):
            work()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread
