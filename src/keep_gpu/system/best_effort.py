"""Nothing that goes wrong around a job, or a measured block, changes its result."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from keep_gpu.system.text import first_line

log = logging.getLogger(__name__)


@contextmanager
def best_effort(what: str, level: int = logging.WARNING) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.log(level, "%s failed: %s", what, first_line(error), exc_info=level == logging.DEBUG)
