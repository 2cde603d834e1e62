"""Work in a hold from this process, for as long as it lives."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from keep_gpu.api import handles
from keep_gpu.api.handles import GPUs, HoldHandle
from keep_gpu.errors import (
    HoldEndedError,
    KeepGPUError,
    NotObtainedError,
    SettingsError,
)
from keep_gpu.gpus import masks, torch_loader
from keep_gpu.gpus.base import GPU, HOLD_VARIABLE, LARGEST_CONTEXT_BYTES, Backend
from keep_gpu.hold.events import log
from keep_gpu.machine import directory, loan_client, requests
from keep_gpu.machine.admission import granted_by
from keep_gpu.machine.handle import Handle
from keep_gpu.options import HoldOptions, HoldSettings, Need, checked, parse_name, parse_option
from keep_gpu.status import HoldStatus, LoanKind, Notice, Phase
from keep_gpu.system import processes
from keep_gpu.system.text import first_line, plural, printable
from keep_gpu.system.threads import best_effort_in_thread
from keep_gpu.units import MIB, Size, format_bytes

if TYPE_CHECKING:
    from typing_extensions import Unpack

_LOOK_SECONDS = 1
_RESTART = "restart the kernel or program to work on other GPUs"


class UsedHold(HoldHandle):
    """A hold from `use`, which is lent to this process."""

    def __init__(self, hold: Handle, settings: HoldSettings, gpus: Sequence[GPU]) -> None:
        super().__init__(hold)
        self._settings, self._gpus = settings, gpus
        self._mark = processes.new_mark()  # a loan replaces an earlier one with the same mark
        self._loan: loan_client.LoanClient | None = None
        self._said: set[tuple[str, object]] = set()  # topics, with their facts

    def give_back(self) -> None:
        """End the loan. The hold goes on, and takes its memory back as soon as that fits."""
        if self._loan:
            self._loan.give_back()
        self._loan = None

    def _borrow(self, settings: HoldSettings, need: Need | None) -> None:
        status, uuids = self._hold.seen, tuple(gpu.uuid for gpu in self._gpus)
        if not {*uuids} <= {gpu.uuid for gpu in status.gpus}:
            raise SettingsError(f"{status.label} no longer has this process's GPUs; {_RESTART}")
        with ExitStack() as undo:
            if not self._loan:  # a hold leaves an earlier loan as it was, if it refuses the next
                undo.callback(self.give_back)
            if not self._loan or self._loan.request != self._loan.request.needing(need):
                request = requests.Lend(
                    LoanKind.BORROW,
                    f"keep_gpu.use() in pid {os.getpid()}",
                    self._mark,
                    uuids=uuids or loan_client.uuids_of(status, settings.gpu_ids),
                    count=settings.count,
                    open_ended=True,
                )
                loan = loan_client.LoanClient(self._hold, request.needing(need))
                self._loan = self._loan or loan
                uuids = tuple(
                    gpu.uuid for gpu in loan.take(settings.wait_seconds, handles.say_wait)
                )
                self._loan = loan
            self._gpus = _make_default(loan_client.backend_of(status), uuids, self.name)
            undo.pop_all()

    def _describe(self, status: HoldStatus) -> list[str]:
        parts = super()._describe(status)
        if self._loan:
            need = self._loan.request.need_bytes
            share = format_bytes(need) if need else "all"
            devices = ", ".join(f"cuda:{gpu.index}" for gpu in self._gpus)
            total = format_bytes(sum(gpu.total_bytes for gpu in self._gpus))
            parts.insert(1, f"this process has {share} of {devices} ({total})")
        return parts

    def _say_news(self, only_urgent: bool = False) -> None:
        """Say, once each, what has made "cuda" less than this process's own, or who wants it."""
        urgent: dict[str, Notice] = {}
        try:
            status = self._numbered(self._hold.status())
        except HoldEndedError as ended:
            text = f'{ended}, so anybody may take this "cuda" until you call use() again'
            notices = {"end": Notice("ended", text)}
        except KeepGPUError:
            return
        else:
            notices = status.notices
            urgent = {
                f"{each.pid}": Notice(each.uuid, printable(each.words)) for each in status.strays
            }
            urgent |= {topic: notices[topic] for topic in notices.keys() & {"wanted"}}
            self._said = {each for each in self._said if each[0] != "wanted" or status.wanted_by}
        for topic, (fact, text) in (urgent if only_urgent else notices | urgent).items():
            if (topic, fact) not in self._said:
                self._said.add((topic, fact))
                log.warning("%s", text)


# A process starts CUDA once, and its tensors stay where they are. So it keeps its first GPUs.
_current: UsedHold | None = None
_mask: dict[str, str | None] = {}  # the variables that lead to them


def use(  # type: ignore[misc]  # `name` is among the options too
    name: str,
    *,
    gpu_ids: GPUs = None,
    count: int | None = None,
    need: str | int | None = None,
    **options: Unpack[HoldOptions],
) -> UsedHold:
    """Find your hold of this name or start it, wait for it, and make plain "cuda" its GPU.

    This process borrows `need` of each GPU, or all, until it ends or calls `give_back`. `options`
    are those of `start`, for a hold that does not exist yet. It is safe to call again.
    """
    global _current
    name, parsed_need = checked("name", parse_name, name), parse_option("need", need)
    asked = {"wait": True, **options, "name": name, "gpu_ids": gpu_ids, "count": count}
    settings, earlier = HoldSettings.parse(asked), _current
    torch_loader.in_users_program.set()
    if earlier:
        settings = _on_the_same_gpus(settings, earlier)
    gpus = earlier._gpus if earlier else []
    found = _find(name, settings)
    if found and options and not (earlier and settings == earlier._settings):
        log.warning("%s exists already, and keeps its own size and expiry", found.seen.label)
    handle = UsedHold(found or _start(settings, gpus), settings, gpus)
    if earlier and handle._hold.id == earlier._hold.id:
        earlier._hold, earlier._settings, handle = handle._hold, settings, earlier
    handle._borrow(settings, parsed_need)
    _current = handle
    ipython = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if not earlier:
        best_effort_in_thread("following the hold", _tell_urgent_news)
        if ipython:
            ipython.events.register("pre_run_cell", _before_cell)
    return handle


def _tell_urgent_news() -> None:
    """At once, since the next cell may be hours away."""
    while True:
        time.sleep(_LOOK_SECONDS)
        with suppress(OSError):
            if _current and _current._loan:
                _current._say_news(only_urgent=True)


def _before_cell(*cell: object) -> None:
    _keep_the_mask()
    if _current:
        _current._say_news()


def _keep_the_mask() -> None:
    """Until the driver starts, a cell can lead "cuda" elsewhere. It may narrow the mask."""
    if torch_loader.torch_has_started():
        return
    for name, ours in masks.naming_gpus(_mask).items():
        if not {*os.environ.get(name, "all").split(",")} <= {*ours.split(","), "", "-1"}:
            log.warning("%s led out of the hold, and is %s again", name, ours)
            _set_variables({name: ours})


def _on_the_same_gpus(settings: HoldSettings, earlier: UsedHold) -> HoldSettings:
    first, count = earlier._settings, len(earlier._gpus)
    if (
        (settings.name, settings.simulate) != (first.name, first.simulate)
        or settings.gpu_ids not in (None, first.gpu_ids)
        or settings.count not in (None, count)
    ):
        raise SettingsError(
            f"this process works on {plural(count, 'GPU')} of {first.name} already; {_RESTART}"
        )
    return replace(settings, gpu_ids=first.gpu_ids, count=first.count)


def _find(name: str, settings: HoldSettings) -> Handle | None:
    """The caller's hold of this name, once it has its GPUs. One that is ending is waited out."""
    if hold := directory.own(name):
        if hold.seen.for_job:
            raise SettingsError(f"{name} is a job of yours, and not a hold; choose another name")
        with suppress(HoldEndedError):
            return _once_held(hold, settings)
    return None


def _once_held(hold: Handle, settings: HoldSettings) -> Handle:
    hold = hold.answering()
    if hold.seen.phase in (Phase.QUEUED, Phase.DRAINING):
        status = hold.seen
        handles.say_wait(f"{status.label} is {status.phase}: {printable(status.reason or '')}")
    status = hold.wait_until(
        lambda status: status.phase in (Phase.HOLDING, Phase.LENT),
        time.monotonic() + settings.wait_seconds,
    )
    return Handle(status, hold.socket)


def _start(settings: HoldSettings, gpus: Sequence[GPU]) -> Handle:
    """On the GPUs that this process has had, if any."""
    if gpus:
        size = _size_that_fits(settings.vram_to_keep, gpus)
        uuids = tuple(gpu.uuid for gpu in gpus)
        # It must not queue: where processes are hidden, it would wait for this one's memory.
        settings = replace(settings, gpu_ids=uuids, count=None, vram_to_keep=size, wait=False)
    elif settings.gpu_ids is None:
        settings = replace(settings, count=settings.count or 1)
    try:
        hold = handles.start_unmasked(settings, granted_by(os.getpid()))  # it is not in the way
    except NotObtainedError as error:
        if gpus:
            error.args = (f"{first_line(error)}\nTry again later, or {_RESTART}.",)
        raise
    try:
        return _once_held(hold, settings)
    except HoldEndedError:
        hold.wait()  # it raises the reason, from the history
        raise
    except BaseException:
        # Otherwise it would take GPUs that nobody expects.
        hold.stop(requests.Stop("keep_gpu.use() gave up waiting"))
        raise


def _size_that_fits(size: Size, gpus: Sequence[GPU]) -> Size:
    """Beside this process's tensors. A larger hold would fail for as long as they live."""
    for gpu in gpus:
        own = torch_loader.torch_footprint(gpu)
        room = max(MIB, gpu.total_bytes - (own or 0) - 2 * LARGEST_CONTEXT_BYTES)
        if own is not None and size.on(gpu.total_bytes, free_bytes=0) > room:
            size = Size("bytes", room)
            log.warning(
                "holding only %s, as this process has %s of %s", size, format_bytes(own), gpu
            )
    return size


def _make_default(backend: Backend, uuids: Sequence[str], name: str) -> list[GPU]:
    """Lead plain "cuda" to these GPUs, and return them as this process then numbers them."""
    if not torch_loader.torch_has_started():
        _set_variables(_mask)  # a cell may have changed them since an earlier call
    gpus = loan_client.as_seen_here(backend, uuids)
    if gpus[0].simulated:
        log.warning('the GPUs of %s are simulated, so "cuda" is left as it was', name)
        return gpus
    if not (_mask or torch_loader.torch_has_started()):
        # The driver is left unstarted, or the program's forked workers could not use it. If
        # something else has started it, the mask does not take.
        variables = backend.mask(gpus) | masks.remembered(os.environ) | {HOLD_VARIABLE: name}
        before = _set_variables(variables)
        try:
            if _sees_only(backend, uuids):
                _mask.update(variables)
                handles.before_mask.update(before)
        finally:
            if not _mask:
                _set_variables(before)
        gpus = loan_client.as_seen_here(backend, uuids)
    if not _sees_only(backend, uuids):
        log.warning(
            'CUDA had started before keep_gpu.use(), so %s is cuda:%d. Plain "cuda" now means that '
            "in this thread, but other numbers, threads and child processes can reach other "
            "people's GPUs. Restart the kernel or program, and call use() first.",
            name,
            gpus[0].index,
        )
        torch_loader.load_torch("ROCm" if backend.vendor == "amd" else "CUDA").cuda.set_device(
            gpus[0].index
        )
    return gpus


def _set_variables(changes: Mapping[str, str | None]) -> dict[str, str | None]:
    torch_loader.forget_device_count()
    return handles.set_variables(changes)


def _sees_only(backend: Backend, uuids: Sequence[str]) -> bool:
    return {gpu.uuid for gpu in backend.gpus()} == {*uuids}
