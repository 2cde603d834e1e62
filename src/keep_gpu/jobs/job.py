"""What `run` is asked to do, and how that is written into a record and read back."""

import os
import shlex
import socket
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from keep_gpu import config
from keep_gpu.devices.base import HOLD_VARIABLE
from keep_gpu.errors import SettingsError
from keep_gpu.machine import spool
from keep_gpu.machine.registration import new_name
from keep_gpu.reports import history
from keep_gpu.reports.history import HistoryRecord
from keep_gpu.settings import OPTIONS, JobSettings
from keep_gpu.status import LONGEST_TEXT, Asked, HoldStatus
from keep_gpu.system import processes
from keep_gpu.system.text import printable, shortened
from keep_gpu.units import Size, Timestamp, format_bytes, now_text

# On a hold, these say which of its GPUs the job gets, and what the job is called. They must be
# typed, as a variable or a config file may be there to describe the hold itself.
_FOR_THE_LOAN = {"count", "gpus", "name", "note"}
_WITH_HOLD = _FOR_THE_LOAN | {"wait", "wait-timeout", "target", "notify"}
# A record has the first three apart, and never the command that may contain a secret.
_NOT_RECORDED = ("name", "note", "hold", "notify")


@dataclass(frozen=True, kw_only=True)
class Job:
    id: str  # of its record
    argv: tuple[str, ...]
    folder: str | None  # None: it was deleted before the job was asked for
    settings: JobSettings
    umask: int = 0o022
    queued_at: Timestamp = field(default_factory=now_text)
    began: float = field(default_factory=time.monotonic)

    @property
    def name(self) -> str:
        return str(self.settings.name)

    @property
    def command(self) -> str:
        return shortened(shlex.join(self.argv), LONGEST_TEXT)

    @property
    def mark(self) -> str:
        return spool.mark_of(self.id)

    def describe(self, gpus: HoldStatus, **more: Any) -> HoldStatus:
        """Its status, from that of the GPUs that it has or waits for."""
        asked = asked_for(self.to_record().options, self.settings.hold is not None)
        asked = replace(asked, over_limit=bool(gpus.asked and gpus.asked.over_limit))
        return replace(
            gpus,
            id=self.id,
            name=self.name,
            note=self.settings.note,
            command=printable(self.command),
            started_at=self.queued_at,
            for_job=True,
            borrows_from=self.settings.hold,
            asked=None if gpus.held_since else asked,
            **more,
        )

    def on_machine(self) -> "Job":
        """The job without its hold: it queues for as many GPUs as it would have borrowed."""
        settings = self.settings
        count = settings.count or len(settings.gpu_ids or ()) or settings.hold_gpus or 1
        return replace(self, settings=replace(settings, hold=None, count=count, gpu_ids=None))

    def to_record(self) -> HistoryRecord:
        defaults = JobSettings()
        options = {
            name: _as_typed(value)
            for name, value in vars(self.settings).items()
            if value != getattr(defaults, name) and name not in _NOT_RECORDED
        }
        options["umask"] = self.umask
        return HistoryRecord(
            name=self.name,
            kind="job",
            command=self.command,
            note=self.settings.note,
            host=socket.gethostname(),
            queued_at=self.queued_at,
            outcome=history.QUEUED,
            simulated=bool(self.settings.simulate),
            argv=self.argv,
            folder=self.folder,
            hold=self.settings.hold,
            options=options,
        )

    @classmethod
    def from_record(cls, record_id: str, record: HistoryRecord, notify: str | None = None) -> "Job":
        """Options that only a later release knows are left out."""
        options: Mapping[str, Any] = record.options
        settings = {name: value for name, value in options.items() if name in OPTIONS}
        settings |= {
            "name": record.name,
            "note": record.note,
            "hold": record.hold,
            "notify": notify,
        }
        return cls(
            id=record_id,
            argv=record.argv or (),
            folder=record.folder,
            settings=JobSettings.parse(settings),
            queued_at=record.queued_at,
            umask=options.get("umask", 0o022),
        )


def asked_for(options: Mapping[str, Any], on_hold: bool) -> Asked:
    """From the `options` of a job's record, which is quicker than making the job."""
    size = options.get("need" if on_hold else "vram_to_keep")
    return Asked(
        options.get("count") or len(options.get("gpu_ids") or ()) or None,
        format_bytes(size) if isinstance(size, int) else size,
        options.get("timeout"),
    )


def _as_typed(value: object) -> object:
    if isinstance(value, Size):
        return value.as_typed()
    return list(value) if isinstance(value, tuple) else value


def new_job(argv: tuple[str, ...], settings: JobSettings) -> Job:
    """In this process's folder and with its umask."""
    try:
        folder: str | None = os.getcwd()
    except FileNotFoundError:
        folder = None
    return Job(
        id=history.new_id(str(settings.name)),
        argv=argv,
        folder=folder,
        settings=settings,
        umask=int(processes.status_field(os.getpid(), "Umask") or "22", 8),  # os.umask() sets it
    )


def job_settings(values: config.Values, typed: config.Values, queues: bool) -> JobSettings:
    """By flag. `typed` are those of the `values` that were given for this job alone.

    `queues`: it waits unless it is told not to.
    """
    hold = typed.get("hold", os.environ.get(HOLD_VARIABLE)) or None
    values = {"target": 0} | values | {"hold": hold}
    if queues or values.get("requeue"):
        values.setdefault("wait", True)
    if hold:
        of_holds = {option.key for option in config.HOLD_FLAGS.values()}
        for key in sorted((typed.keys() & of_holds) - _WITH_HOLD):
            raise SettingsError(
                f"--{key} does not go with the hold {hold!r}, which has its own settings"
            )
        values = {
            key: each for key, each in values.items() if key in typed or key not in _FOR_THE_LOAN
        }
    else:
        for key in filter(values.get, ("requeue", "need")):
            raise SettingsError(f"--{key} is for a job on a hold; name one with --hold")
        if "gpus" not in values:
            values.setdefault("count", 1)
    settings = JobSettings.parse(config.by_python_name(values))
    name = settings.name or new_name("job")
    return replace(settings, name=name, duration=None, idle_timeout=None, yield_to="none")
