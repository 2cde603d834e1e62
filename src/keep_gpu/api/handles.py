"""Holds and jobs in processes of their own: start one, find one, and look at the machine."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from keep_gpu import config
from keep_gpu.errors import HoldEndedError, KeepGPUError, SettingsError
from keep_gpu.gpus.base import GPU
from keep_gpu.gpus.detect import find_backend
from keep_gpu.gpus.torch_loader import in_users_program
from keep_gpu.hold import background
from keep_gpu.hold.events import log
from keep_gpu.jobs.intake import job_settings, new_job
from keep_gpu.machine import (
    directory,
    loan_client,
    protocol,
    requests,
    resize_client,
    snapshot,
    spool_access,
)
from keep_gpu.machine.handle import Handle, not_yours
from keep_gpu.machine.listing import ListedGPU
from keep_gpu.options import (
    GPUSelector,
    HoldOptions,
    HoldSettings,
    JobSettings,
    MaskStyle,
    checked,
    parse_option,
)
from keep_gpu.status import HoldStatus, LoanKind, Phase, State
from keep_gpu.storage import history as records
from keep_gpu.storage.history import HistoryRecord
from keep_gpu.storage.report import ReportFile
from keep_gpu.sweeps import submission
from keep_gpu.system.text import plural
from keep_gpu.units import format_bytes, format_duration, parse_duration, parse_seconds, parse_time

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

GPUs = Iterable[GPUSelector] | str | None

before_mask: dict[str, str | None] = {}  # what `use` has replaced in the environment; None: unset

_NOT_FOR_JOBS = ("duration", "idle_timeout", "give_way", "yield_to", "relu_iterations", "hold_gpus")


class HoldHandle:
    """Controls one hold that runs in another process, and never a later hold of the same name.

    Once the hold has ended, calls raise `HoldEndedError`.
    """

    def __init__(self, hold: Handle) -> None:
        self._hold = hold
        self._gpus: Sequence[GPU] = ()  # those whose numbers in this program are known
        self.name = hold.seen.name

    def __repr__(self) -> str:
        """It asks only the hold, briefly. Numbering the GPUs could take seconds."""
        try:
            status = self._hold.status()
        except HoldEndedError:
            parts = ["ended"]
        except KeepGPUError:
            parts = ["no answer"]
        else:
            parts = self._describe(status) if status.phase else ["no answer"]
        return f"<hold {self._hold.seen.label}: {'; '.join(parts)}>"

    def _describe(self, status: HoldStatus) -> list[str]:
        if not status.has_gpus:
            return [str(status.phase)]
        held = sum(gpu.held_bytes or 0 for gpu in status.gpus)
        facts = [plural(len(status.usable_gpus), "GPU")]
        if held:
            facts.append(f"{format_bytes(held)} held")
        if status.phase is not Phase.HOLDING:
            facts.append(str(status.phase))
        elif status.loans or not held:
            facts.append(str(Phase.LENT if status.loans else State.YIELDED))
        if status.expires_at:
            facts.append(f"{format_duration(parse_time(status.expires_at) - time.time())} left")
        visits = (gpu.taken_notice for gpu in self._numbered(status).gpus)
        return [", ".join(facts), *filter(None, visits)]

    def _numbered(self, status: HoldStatus) -> HoldStatus:
        """The hold's own numbers need not be this program's."""
        return status.numbered({gpu.uuid: gpu.index for gpu in self._gpus})

    def status(self) -> HoldStatus:
        """As `keep-gpu status` lists it, with the GPUs numbered as this program counts them."""
        in_users_program.set()
        return snapshot.latest(self._hold.status())

    def wait(self, timeout: str | float | None = None) -> HoldStatus:
        """Return once the memory is held. Raises `NotObtainedError` if time runs out first."""
        hold, deadline = self._hold, time.monotonic() + _seconds(timeout)
        (hold.wait_until_held if hold.seen.for_job else hold.wait_for_all_gpus)(deadline)
        return self.status()

    def extend(self, duration: str | float) -> None:
        """Add to the time left. A hold without an expiry gets one, this far from now."""
        self._hold.extend(checked("duration", parse_duration, duration))

    def resize(
        self,
        gpu_ids: GPUs = None,
        *,
        count: int | None = None,
        vram_to_keep: str | int | None = None,
        wait: bool = False,
    ) -> HoldStatus:
        """Hold these GPUs, this many, or this size. With `wait`, return once it is queued."""
        in_users_program.set()
        result = resize_client.resize(self._hold, gpu_ids, count, vram_to_keep, wait)
        for warning in result.warnings:
            log.warning("%s", warning)
        return result.hold

    def stop(self, reason: str | None = None) -> bool:
        """End the hold. True once it is free; False if it is lent, and ends with that work."""
        return self._hold.stop(requests.Stop(reason)).result is requests.StopResult.STOPPED

    @contextmanager
    def borrow(
        self,
        gpu_ids: GPUs = None,
        *,
        count: int | None = None,
        need: str | int | None = None,
        timeout: str | float | None = None,
    ) -> Iterator[list[int]]:
        """Free GPUs for a block, waiting in line for them, and give their numbers in this program.

        Without `gpu_ids` or `count`, it borrows all that the hold has. With `need`, it borrows
        that much of each GPU, and the hold keeps the rest.
        """
        if not self._hold.is_own:
            raise not_yours(self._hold.seen)
        hold = self._hold.answering()
        wanted = HoldSettings.parse({"gpu_ids": gpu_ids, "count": count})
        uuids = loan_client.uuids_of(hold.seen, wanted.gpu_ids)
        request = requests.Lend(
            LoanKind.BORROW, f"a block of pid {os.getpid()}", uuids=uuids, count=wanted.count
        ).needing(parse_option("need", need) or "all")
        loan = loan_client.LoanClient(hold, request)
        try:
            lent = [gpu.uuid for gpu in loan.take(_seconds(timeout), say_wait)]
            backend = loan_client.backend_of(hold.seen)
            backend.start_driver()
            yield [gpu.index for gpu in loan_client.as_seen_here(backend, lent)]
        finally:
            loan.give_back()


class StartedHold(HoldHandle):
    """A hold from `start`. In a `with`, it ends with the block, or when the program dies."""

    def __enter__(self) -> Self:
        try:
            self._hold.ask(requests.Lease(), protocol.Done)
            self._hold.wait_until_held()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop("its block has ended")


def _seconds(timeout: str | float | None) -> float:
    return math.inf if timeout is None else float(checked("timeout", parse_seconds, timeout))


def say_wait(reason: str) -> None:
    log.warning("waiting: %s", reason)  # a lower level would not show in a notebook


def set_variables(changes: Mapping[str, str | None]) -> dict[str, str | None]:
    """`None` unsets one. Returns the changes that undo these."""
    before = {name: os.environ.get(name) for name in changes}
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    return before


def start_unmasked(settings: HoldSettings, variables: Mapping[str, str] = {}) -> Handle:
    """The new hold sees the GPUs that this program saw before `use` confined it."""
    mask = set_variables(before_mask)
    try:
        return Handle(background.start(settings, variables).status)
    finally:
        set_variables(mask)


def start(
    gpu_ids: GPUs = None, *, count: int | None = None, **options: Unpack[HoldOptions]
) -> StartedHold:
    """Start a hold in a process of its own, and return once it is held or queued.

    It takes the arguments of `GlobalGPUController`, but one GPU unless told otherwise, and outlives
    this program.
    """
    count = 1 if gpu_ids is None and count is None else count
    settings = HoldSettings.parse({**options, "gpu_ids": gpu_ids, "count": count})
    return StartedHold(start_unmasked(settings))


def attach(name: str) -> HoldHandle:
    """Your hold of this name, or else the only one. Raises `SettingsError` if there is none."""
    return HoldHandle(directory.find(name))


def holds() -> list[HoldStatus]:
    """Everybody's holds and jobs on this machine, oldest first."""
    in_users_program.set()
    spool_access.revive()
    return list(snapshot.take().holds)


def list_gpus(simulate: int | None = None) -> list[ListedGPU]:
    """This program's GPUs, and who is on them. It opens no context."""
    in_users_program.set()
    count = parse_option("simulate", simulate)
    return list(snapshot.take(find_backend(count)).gpus)


def history(name: str | None = None, since: str | float | None = None) -> list[HistoryRecord]:
    """Your own holds and jobs, newest first. `since` is how far to look back, such as `2d`."""
    seconds = None if since is None else checked("since", parse_duration, since)
    return list(records.records([name] if name else (), seconds))


class JobHandle:
    """One submitted job, never a later one of that name."""

    def __init__(self, status: HoldStatus) -> None:
        self._job, self.name = Handle(status), status.name

    def __repr__(self) -> str:
        return f"<job {self.name}>"

    def wait(self, timeout: str | float | None = None) -> HistoryRecord:
        """Its record, once it has ended. Raises `NotObtainedError` if time runs out first."""
        record = self._job.wait(time.monotonic() + _seconds(timeout))
        assert isinstance(record, HistoryRecord)
        return record

    def stop(self, reason: str | None = None) -> None:
        """Cancel it, whether it waits or runs."""
        self._job.stop(requests.Stop(reason))


def submit(
    argv: Sequence[str | os.PathLike[str]],
    *,
    hold: str | None = None,
    gpu_ids: GPUs = None,
    count: int | None = None,
    need: str | int | None = None,
    timeout: str | float | None = None,
    kill_after: str | float = 10,
    mask: MaskStyle = "numbers",
    report: str | os.PathLike[str] | None = None,
    requeue: bool | None = None,
    next: bool | None = None,
    **options: Unpack[HoldOptions],
) -> JobHandle:
    """Queue a command as `keep-gpu run --detach` does, with this folder, umask and environment."""
    if (
        isinstance(argv, str)
        or not argv
        or not all(isinstance(each, str | os.PathLike) for each in argv)
    ):
        raise SettingsError('argv: give the program and its arguments as text: ["python", "x.py"]')
    in_users_program.set()
    words = tuple(os.fspath(each) for each in argv)
    if any("\0" in word for word in words):
        raise SettingsError("argv: no argument can contain a NUL")
    arguments: dict[str, object] = {"gpu_ids": gpu_ids, "count": count, "hold": hold or None}
    arguments |= {"need": need, "timeout": timeout, "kill_after": kill_after}
    arguments |= {"mask": mask, "requeue": requeue, "next": next}
    if report is not None:
        arguments["report"] = ReportFile(os.fspath(report)).check()
    given = {name: value for name, value in {**options, **arguments}.items() if value is not None}
    parsed = JobSettings.parse(given)  # so that an error names the argument
    for name in given.keys() & _NOT_FOR_JOBS:
        raise SettingsError(f"{name} is for holds, and not for jobs")
    values: config.Values = {config.FLAGS[name].key: getattr(parsed, name) for name in given}
    job = new_job(words, job_settings(values, values, queues=True))
    return JobHandle(submission.submit(job).status)
