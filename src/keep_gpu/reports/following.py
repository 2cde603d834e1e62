"""Follow holds and jobs by their names: wait for them, or read their logs."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from keep_gpu.errors import HoldEndedError, KeepGPUError, SettingsError
from keep_gpu.machine import dispatchers, holds, spool
from keep_gpu.machine.holds import POLL_SECONDS, HoldClient, WaitTimeoutError
from keep_gpu.reports import history
from keep_gpu.reports.history import HistoryRecord
from keep_gpu.status import HoldStatus, how_it_ended
from keep_gpu.system import files
from keep_gpu.system.text import is_pattern, matcher

_RECORD_SECONDS = 1  # a record is written a moment after its hold or job is listed
_REVIVE_SECONDS = 2
_CHUNK_BYTES = 64 * 1024


def follow(names: Sequence[str]) -> list["Followed"]:
    """For each name, and each of one's own that a pattern matches, with one look at everything."""
    live, past = defaultdict(list), defaultdict(list)
    one_name = names[0] if len(names) == 1 and not is_pattern(names[0]) else None
    for hold in holds.find_all(one_name):
        live[hold.status.name].append(hold)
    for record_id in history.ids():
        past[spool.name_in(record_id)].append(record_id)
    in_order = sorted(past, key=lambda name: past[name][0])
    in_order += [
        name
        for name, found in live.items()
        if name not in past and any(each.is_own for each in found)
    ]
    wanted: list[str] = []
    for name in names:
        matched = list(filter(matcher([name]), in_order)) if is_pattern(name) else [name]
        if not matched:
            raise SettingsError(f"none of your holds and jobs matches {name!r}")
        wanted += matched
    return [
        Followed(
            name,
            [each for each in live[name.rpartition("/")[2]] if holds.is_named(each.status, name)],
            past[name],
        )
        for name in dict.fromkeys(wanted)
    ]


class Followed:
    """The hold or job that has this name now, or else the last that had it."""

    def __init__(self, name: str, named: Sequence[HoldClient], ids: Sequence[str]) -> None:
        """`named` are everybody's that have the name, and `ids` one's own records, newest first."""
        self.name = name
        self.other_host: str | None = None  # the machine that has it, if it is not this one
        self._live = next((hold for hold in named if hold.is_own), None)
        self._id = self._find_record(ids)
        if self._id is None:  # then another user's hold of that name will do
            self._live = self._live or next(iter(named), None)
        if self._id is None and self._live is None:
            raise SettingsError(
                f"there is no hold or job {name!r}; `keep-gpu status` and `keep-gpu history` "
                "list them"
            )
        self._revived_at = time.monotonic()

    def _find_record(self, ids: Sequence[str]) -> str | None:
        """Raises if the latest is damaged, since an older one would answer for it wrongly."""
        if self._live and self._live.status.id:
            return self._live.status.id
        for found in filter(None, map(history.read, ids)):
            if not (found.is_here or found.record.is_over or self._live):
                self.other_host = found.record.host
                return found.id
            if found.is_here:
                return (
                    found.id if not self._live or _is_of(found.record, self._live.status) else None
                )
        return None if self._live else next(iter(ids), None)

    def record(self) -> HistoryRecord | None:
        """The history record. `None` if there is none, as for a hold of the first release."""
        if self._id is None and self._live and self._live.is_own:
            name = self._live.status.name
            self._id = self._find_record(
                [each for each in history.ids() if spool.name_in(each) == name]
            )
        found = history.read(self._id) if self._id else None
        return found and found.record

    def status(self) -> HoldStatus | None:
        """`None` once it has ended. A job passes from the dispatcher to its runner."""
        if self._live is None:
            return None
        with suppress(HoldEndedError):
            return self._live.refresh().status
        with suppress(HoldEndedError):
            if self._live.status.id:
                self._live = holds.find(self._live.status)
                return self._live.status
        return None

    def wait(self, deadline: float = math.inf) -> HoldStatus | HistoryRecord:
        """Until a hold has its memory or a job has ended, or `deadline` on the monotonic clock.

        Raises `NotObtainedError` if time runs out, or the hold has ended without its GPUs.
        """
        while True:
            record = self.record()
            if record and record.kind == "job" and record.outcome != history.LOST:
                if record.is_over:
                    return record
            elif record and self.other_host and not record.is_over:  # only its machine can tell
                raise SettingsError(is_on(self.name, self.other_host))
            elif self.status() and self._live:  # a lost job's processes may still run
                with suppress(HoldEndedError):
                    return self._live.wait_for_all_gpus(deadline)
                continue
            elif (record := self.record()) is None:
                raise HoldEndedError(f"{self.name} has ended, and left no record of how")
            elif record.is_over or (record.kind == "hold" and record.started_at):
                if record.kind == "hold" and not record.started_at:
                    raise HoldEndedError(f"{self.name} {_without_gpus(record)}")
                return record
            if time.monotonic() >= deadline:
                raise WaitTimeoutError(f"time is up, and {self.name} is still {record.outcome}")
            self._pause()

    def _pause(self) -> None:
        time.sleep(POLL_SECONDS)
        if time.monotonic() - self._revived_at > _REVIVE_SECONDS:  # or we might wait for ever
            dispatchers.revive()
            self._revived_at = time.monotonic()

    def log(self, follow: bool = False, last_lines: int | None = None) -> Iterator[bytes]:
        """Its log in pieces. With `follow`, what is added too, until it has ended."""
        path = self.log_path()
        try:
            with path.open("rb") as file:
                if last_lines is not None:
                    yield b"".join(deque(file, maxlen=last_lines))
                while True:
                    last_round = not (follow and self._may_write_more())
                    while chunk := file.read(_CHUNK_BYTES):
                        yield chunk
                    if last_round:
                        break
                    self._pause()
        except OSError as error:
            raise KeepGPUError(f"cannot read {path}: {error.strerror}") from None

    def log_path(self) -> Path:
        deadline = time.monotonic() + _RECORD_SECONDS
        while not (record := self.record()) and self._live and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        if record:
            if record.log is None:
                raise SettingsError(f"{self.name} ran in the foreground, so it has no log")
            return Path(record.log)
        if self._live and not self._live.is_own:
            raise holds.not_yours(self._live.status)
        return files.state_folder() / f"{self.name}.log"  # the first release keeps no records

    def _may_write_more(self) -> bool:
        record = self.record()
        return not record.is_over if record else self.status() is not None


def _without_gpus(record: HistoryRecord) -> str:
    how = how_it_ended(record.outcome, record.reason)
    return how if record.exit_code else f"{how}, and never got its GPUs"


def is_on(name: str, host: str) -> str:
    """Only that machine can tell whether it still runs."""
    return (
        f"{name} is on {host}, unless it was lost there\nCheck with: keep-gpu status --hosts {host}"
    )


def where_it_is(error: KeepGPUError) -> KeepGPUError:
    """In place of "there is no such hold", if other machines of this home have it."""
    used_here_since: set[str] = set()
    newest_on: dict[str, str] = {}
    for found in history.find([error.missing_hold]) if error.missing_hold else ():
        if found.is_here:
            used_here_since.add(found.record.name)
        elif not (found.record.is_over or found.record.name in used_here_since):
            newest_on.setdefault(found.record.host, found.record.name)
    places = [is_on(name, host) for host, name in sorted(newest_on.items())]
    return SettingsError("\n".join(places)) if places else error


def _is_of(record: HistoryRecord, hold: HoldStatus) -> bool:
    """For one that tells no id: whether the record is its own, and not an earlier namesake's."""
    if hold.phase is None:  # it does not answer
        return not record.is_over
    by_its_standby = hold.for_job and record.outcome == history.LOST  # which has another pid
    return record.pid == hold.pid or by_its_standby


def exit_code_of(result: HoldStatus | HistoryRecord) -> int:
    """For what `wait` returns. A job that was lost has no code of its own."""
    if isinstance(result, HoldStatus) or result.kind == "hold":
        return 0
    return 1 if result.exit_code is None else result.exit_code
