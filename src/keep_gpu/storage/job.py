"""A job's description, which goes from the command line to the disk and back unchanged.

Its history record has the part that may be shown. The part that may hold secrets has a file of its
own, which only its owner can read, and which goes when the job completes.
"""

import functools
import json
import os
import shlex
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from keep_gpu import __version__
from keep_gpu.options import OPTIONS, HoldSettings, JobSettings
from keep_gpu.status import LONGEST_TEXT, Asked, HoldStatus, Phase, is_deliberate, mark_of
from keep_gpu.storage import history, spool
from keep_gpu.storage.history import HistoryRecord
from keep_gpu.storage.report import ReportFile
from keep_gpu.system import files
from keep_gpu.system.notify import Listener
from keep_gpu.system.processes import user_name
from keep_gpu.system.records import read_record
from keep_gpu.system.spawn import Inheritance, Install
from keep_gpu.system.text import printable, shortened
from keep_gpu.system.threads import best_effort
from keep_gpu.units import Size, Timestamp, format_bytes, now_text

_PRIVATE_VERSION = 1
_PRIVATE = ("environment", "notify", "holds_listener", "install")
_NOT_AMONG_OPTIONS = ("name", "note", "hold", "notify")


@dataclass(frozen=True, kw_only=True)
class Job:
    id: str
    name: str
    argv: tuple[str, ...] = ()
    folder: str | None = None  # None: it was deleted before the job was asked for
    note: str | None = None
    hold: str | None = None
    hold_id: str | None = None  # so that no later hold of that name gets the job
    options: dict[str, Any] = field(default_factory=dict)  # the other settings, and its umask
    inheritance: Inheritance | None = None
    own_masks: dict[str, str] | None = None  # those that its user had before any hold's
    login: str = ""  # of its submission
    fingerprints: dict[str, str] = field(default_factory=dict)  # of the files that it names, then
    queued_at: Timestamp = field(default_factory=now_text)
    began: float = field(default_factory=time.monotonic)
    # The private part
    environment: dict[str, str] | None = None  # None: it is not kept
    notify: str | None = None
    holds_listener: Listener | None = None
    install: Install | None = None  # the one that it was submitted with is also to run it

    @functools.cached_property
    def settings(self) -> JobSettings:
        known = {name: value for name, value in self.options.items() if name in OPTIONS}
        return JobSettings.parse(known | {name: getattr(self, name) for name in _NOT_AMONG_OPTIONS})

    def asking_for(self, settings: JobSettings) -> "Job":
        """The job with these settings. Of a hold's options, only those that are set are stored."""
        unset, chosen = vars(HoldSettings()), dict(vars(settings))
        apart = {name: chosen.pop(name) for name in _NOT_AMONG_OPTIONS}
        options = {name: _as_typed(it) for name, it in chosen.items() if it != unset.get(name)}
        return replace(self, **apart, options=options | {"umask": self.umask})

    def changed(self, **settings: Any) -> "Job":
        return self.asking_for(replace(self.settings, **settings))

    def on_machine(self) -> "Job":
        """The job without its hold: it queues for as many GPUs as it would have borrowed."""
        settings = self.settings
        count = settings.asked_count or settings.hold_gpus or 1
        return replace(self, hold_id=None).changed(hold=None, count=count, gpu_ids=None)

    def outlives(self, cause: str | None) -> bool:
        """Whether it goes on to wait for the machine, once its hold has ended of this cause."""
        return not is_deliberate(cause) if self.settings.requeue is None else self.settings.requeue

    @property
    def umask(self) -> int:
        return int(self.options.get("umask", 0o022))

    @property
    def command(self) -> str:
        return shortened(shlex.join(self.argv), LONGEST_TEXT)

    @property
    def mark(self) -> str:
        return mark_of(self.id)

    @property
    def listeners(self) -> list[Listener]:
        own = self.notify and Listener(self.notify, self.folder, self.environment)
        return list(filter(None, [self.holds_listener, own or None]))

    def describe(self, gpus: HoldStatus, **more: Any) -> HoldStatus:
        """Its status, from that of the GPUs that it has or waits for."""
        options = self.options  # and not `settings`, which is slow for a thousand jobs
        need = options.get("need")
        size = need or (None if self.hold else options.get("vram_to_keep"))
        asked = Asked(
            options.get("count") or len(options.get("gpu_ids") or ()) or None,
            format_bytes(size) if isinstance(size, int) else size,
            options.get("timeout"),
            is_choosy=bool(self.hold and options.get("gpu_ids")),
            over_limit=bool(gpus.asked and gpus.asked.over_limit),
        )
        return replace(
            gpus,
            id=self.id,
            name=self.name,
            note=self.note,
            command=printable(self.command),
            started_at=self.queued_at,
            for_job=True,
            borrows_from=self.hold,
            need_bytes=need if isinstance(need, int) else None,
            simulated="simulate" in options,
            asked=None if gpus.held_since else asked,
            **more,
        )

    def waiting_status(self) -> HoldStatus:
        """While it has no process yet."""
        uid, turn = os.getuid(), f"waiting for its turn on {self.hold}"
        reason = turn if self.hold else "behind its owner's other jobs"
        nobody = HoldStatus(uid=uid, user=user_name(uid), phase=Phase.QUEUED, version=__version__)
        return self.describe(nobody, reason=reason)

    # Storage

    def record(self, detached: bool) -> HistoryRecord:
        """As it is while the job waits."""
        return HistoryRecord(
            id=self.id,
            name=self.name,
            kind="job",
            command=self.command,
            note=self.note,
            host=socket.gethostname(),
            queued_at=self.queued_at,
            outcome=history.QUEUED,
            log=str(history.job_log(self.id)) if detached else None,
            simulated="simulate" in self.options,
            argv=self.argv,
            folder=self.folder,
            hold=self.hold,
            options=self.options,
        )

    @property
    def public(self) -> Mapping[str, object]:
        """What is stored with its record."""
        return {key: getattr(self, key) for key in self.__dataclass_fields__ if key not in _PRIVATE}

    def store_private(self) -> None:
        """For a detached job, which also gets its log."""
        private = {"version": _PRIVATE_VERSION} | {key: getattr(self, key) for key in _PRIVATE}
        (path := history.environment_path(self.id)).parent.mkdir(0o700, True, exist_ok=True)
        files.write_atomically(path, json.dumps(private, default=vars), 0o600)
        (log := history.job_log(self.id)).parent.mkdir(exist_ok=True)
        log.touch(0o600)

    def say(self, text: str | None) -> None:
        """In the log of a detached job that has no runner."""
        with best_effort(f"the log of {self.name}"), history.job_log(self.id).open("a") as log:
            print(f"keep-gpu: {text}", file=log)

    def record_end(self, record: HistoryRecord) -> None:
        """For a detached job that has no runner to do so. Raises `OSError`."""
        self.say(record.reason)
        with best_effort(f"the report of {self.name}"):
            if record.report and (path := self.options.get("report", "-")) != "-":
                ReportFile(path).deliver_unless_a_stream(record.report)
        history.store(record, self.public)


def _as_typed(value: object) -> object:
    if isinstance(value, Size):
        return value.as_typed()
    return list(value) if isinstance(value, tuple) else value


def read_job(job_id: str) -> Job:
    """Whole, as far as it is still stored. Raises `OSError`, or `DamagedRecordError`."""
    _, public = history.read_as(Job, job_id)
    # Format 1 of the spool's entries had the process limits, which the record has now.
    entries = [spool.path(job_id, stage, public.get("scope")) for stage in spool.Stage]
    stored: dict[str, Any] = {}
    for path in [*entries * ("inheritance" not in public), history.environment_path(job_id)]:
        with suppress(FileNotFoundError, ValueError, TypeError):
            stored |= json.loads(path.read_bytes())
    return read_record(Job, stored | public)
