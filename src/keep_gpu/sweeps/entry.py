"""A job's two files: its entry in the spool, and its environment. Only the owner can read them.

The dispatcher and the runners may be of different releases, so keys are only ever added.
"""

import json
import os
import sys
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace

from keep_gpu.devices.base import HOLD_VARIABLE
from keep_gpu.jobs.job import Job
from keep_gpu.machine import spool
from keep_gpu.machine.spool import Stage
from keep_gpu.reports.history import HistoryRecord
from keep_gpu.status import HoldStatus
from keep_gpu.system import files
from keep_gpu.system.inheritance import Inheritance
from keep_gpu.system.notify import Listener
from keep_gpu.system.records import read_record

VERSION = 1

_MASK_SUFFIXES = ("_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")


@dataclass(frozen=True, kw_only=True)
class Entry:
    version: int = VERSION
    id: str
    record: HistoryRecord  # as it is while the job waits
    began: float  # on the monotonic clock, which lasts as long as the spool's scope
    line: str  # jobs in one line start in order
    hold_pid: int | None = None  # so that no later hold of that name gets the job
    listener: Listener | None = None  # its own --notify
    holds_listener: Listener | None = None  # both without their environments
    inheritance: Inheritance = field(default_factory=Inheritance)
    # The install that it was submitted with, which is also to run it.
    python: str = field(default_factory=lambda: sys.executable)
    python_path: tuple[str, ...] = field(
        default_factory=lambda: tuple(os.path.abspath(each) for each in sys.path)
    )

    @property
    def job(self) -> Job:
        return replace(Job.from_record(self.id, self.record, self.notify), began=self.began)

    @property
    def notify(self) -> str | None:
        return self.listener.command if self.listener else None

    @property
    def hold(self) -> HoldStatus | None:
        """Enough to find that very hold again."""
        name = self.record.hold
        return HoldStatus(name=name, pid=self.hold_pid, uid=os.geteuid()) if name else None

    @property
    def listeners(self) -> list[Listener]:
        return list(filter(None, [self.holds_listener, self.listener]))

    def read_listeners(self) -> list[Listener]:
        """With their environments, which go when the job completes."""
        kept = read_surroundings(self.id) or Surroundings({})
        pairs = [(self.holds_listener, kept.holds_environment), (self.listener, kept.environment)]
        return [replace(each, environment=variables) for each, variables in pairs if each]

    def write(self, stage: Stage) -> None:
        """Not flushed to the disk, as an entry means nothing after a reboot."""
        spool.folder().mkdir(0o700, parents=True, exist_ok=True)
        files.write_atomically(
            spool.path(self.id, stage), json.dumps(asdict(self)), 0o600, flush=False
        )


def read_entry(job_id: str, stage: Stage) -> Entry:
    """Raises `OSError`, or `ValueError` if it is damaged."""
    return read_record(Entry, json.loads(spool.path(job_id, stage).read_bytes()))


def line_of(job: Job, hold_pid: int | None, environment: Mapping[str, str]) -> str:
    """A hold has one line. For the machine, each different request has its own."""
    if job.settings.hold:
        return f"{job.settings.hold}/{hold_pid}"
    request = replace(job.settings, name=None, note=None, notify=None, wait_timeout=None)
    masks = sorted(item for item in environment.items() if item[0].endswith(_MASK_SUFFIXES))
    return f"/{zlib.crc32(ascii((request, masks)).encode()):08x}"


@dataclass(frozen=True)
class Surroundings:
    """What is kept apart from a job's record, as it may contain secrets."""

    environment: dict[str, str]
    notify: str | None = None
    holds_environment: dict[str, str] | None = None  # for its hold's --notify
    version: int = VERSION

    def write(self, job_id: str) -> None:
        path = spool.environment_path(job_id)
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        files.write_atomically(path, json.dumps(vars(self)), 0o600)

    def outside_its_hold(self) -> "Surroundings":
        """A job from a hold's shell has that hold's mask, which must not follow it elsewhere."""
        if HOLD_VARIABLE not in self.environment:
            return self
        kept = {
            name: value
            for name, value in self.environment.items()
            if name != HOLD_VARIABLE and not name.endswith(_MASK_SUFFIXES)
        }
        return replace(self, environment=kept)


def read_surroundings(job_id: str) -> Surroundings | None:
    """`None` if the file is gone or damaged."""
    try:
        return read_record(Surroundings, json.loads(spool.environment_path(job_id).read_bytes()))
    except (OSError, ValueError):
        return None
