"""What `nice`, `taskset` and `ulimit` have set, to pass to a process that is not our child."""

import logging
import os
import resource
from collections.abc import Callable
from dataclasses import dataclass, field

log = logging.getLogger(__name__)

_LIMITS = [name for name in dir(resource) if name.startswith("RLIMIT_")]


def _soft_limits() -> dict[str, int]:
    return {name: resource.getrlimit(getattr(resource, name))[0] for name in _LIMITS}


@dataclass(frozen=True)
class Inheritance:
    """By default, this process's own."""

    nice: int = field(default_factory=lambda: os.getpriority(os.PRIO_PROCESS, 0))
    cpus: tuple[int, ...] = field(default_factory=lambda: tuple(os.sched_getaffinity(0)))
    limits: dict[str, int] = field(default_factory=_soft_limits)

    def apply(self) -> None:
        """Before any thread starts. The kernel may refuse to give back what has been given up."""
        _try("nice value", os.setpriority, os.PRIO_PROCESS, 0, self.nice)
        _try("CPUs", os.sched_setaffinity, 0, self.cpus)
        for name in self.limits.keys() & _LIMITS:
            number = getattr(resource, name)
            hard = resource.getrlimit(number)[1]
            _try(name, resource.setrlimit, number, (self.limits[name], hard))


def _try(what: str, call: Callable[..., None], *arguments: object) -> None:
    try:
        call(*arguments)
    except (OSError, ValueError) as error:
        log.warning("the job cannot have the %s that it was submitted with: %s", what, error)
