"""Resize a hold, and say what that means for the work that is in it or waits for it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from keep_gpu.errors import NotObtainedError, SettingsError
from keep_gpu.gpus.detect import select
from keep_gpu.machine import claims, loan_client, requests, snapshot
from keep_gpu.machine.handle import Handle
from keep_gpu.options import GPUSelector, HoldSettings
from keep_gpu.status import HeldGPU, HoldStatus
from keep_gpu.storage import history
from keep_gpu.storage.history import HistoryRecord
from keep_gpu.system.text import plural
from keep_gpu.units import Size, format_bytes

_MOST_NAMES = 3


@dataclass(frozen=True)
class ResizeResult:
    hold: HoldStatus
    warnings: tuple[str, ...]

    @property
    def summary(self) -> str:
        hold = self.hold
        text = f"{hold.label} holds {_numbers(hold.usable_gpus)}"
        sizes = {gpu.held_bytes for gpu in hold.usable_gpus}
        if len(sizes) == 1 and (size := sizes.pop()) and not hold.loans:
            text += f", with {format_bytes(size)}" + " each" * (len(hold.usable_gpus) > 1)
        if leaving := [gpu for gpu in hold.gpus if gpu.leaving]:
            text += f". It gives {_numbers(leaving)} back when the work there has ended"
        if hold.growing_since:
            text += f". It has queued for more; `keep-gpu wait {hold.name}` waits for that"
        return f"{text}."


def resize(hold: Handle, gpu_ids: object, count: object, vram: object, wait: bool) -> ResizeResult:
    """Return once it is done, or queued. The options are as a hold takes them, or `None`."""
    wanted = HoldSettings.parse({"gpu_ids": gpu_ids, "count": count, "vram_to_keep": vram})
    count, selectors, size = wanted.count, wanted.gpu_ids, wanted.vram_to_keep
    if not (count or selectors or vram is not None):
        raise SettingsError("nothing is to change").advising(
            python="Give a count, a size, or a list of GPUs.",
            flags="Give --count, --vram, or a list for --gpus.",
        )
    before = hold.answering().seen
    named = select(loan_client.backend_of(before).gpus(), selectors) if selectors else []
    if count and named and count > len(named):
        raise SettingsError(f"{plural(count, 'GPU')} cannot be chosen from {len(named)}")
    if vram is not None:
        _check_not_promised(before, size)
    request = requests.Resize(
        count or len(named) or None, tuple(gpu.uuid for gpu in named), size if vram else None, wait
    )
    waiting = _waiting_jobs(before) if hold.is_own else []  # one that does not fit ends at once
    try:
        reply = hold.order(request, requests.Resized, timeout=math.inf)
    except NotObtainedError as error:
        if type(error) is NotObtainedError and before.has_gpus and not wait:
            error.advising(python="Pass wait=True to queue.", flags="Add --wait to queue.")
        raise
    after = snapshot.latest(before)
    return ResizeResult(after, tuple(_warnings(before, after, waiting, reply.has_given_masks)))


def _check_not_promised(hold: HoldStatus, size: Size) -> None:
    if not (promised := claims.promised_besides(hold.pid)):
        return
    own = {gpu.uuid: gpu.promised_bytes or 0 for gpu in hold.gpus}
    for gpu in loan_client.as_seen_here(loan_client.backend_of(hold), list(promised)):
        wanted = size.on(gpu.total_bytes, gpu.total_bytes)
        if wanted > max(own.get(gpu.uuid, 0), gpu.total_bytes - promised[gpu.uuid]):
            raise NotObtainedError(f"{gpu}: that memory is promised to another hold; ask for less")


def _waiting_jobs(hold: HoldStatus) -> list[HistoryRecord]:
    names = [job.name for job in snapshot.take().holds if job.borrows_from == hold.name]
    found = history.find(names) if names else ()
    return [each.record for each in found if each.record.outcome == history.QUEUED and each.is_here]


def _warnings(
    before: HoldStatus, after: HoldStatus, waiting: Sequence[HistoryRecord], has_given_masks: bool
) -> Iterator[str]:
    has = after.usable_gpus
    if misfits := [job.name for job in reversed(waiting) if not _fits(job, has)]:
        more = f" and {len(misfits) - _MOST_NAMES} more" if misfits[_MOST_NAMES:] else ""
        yield (
            f"{', '.join(misfits[:_MOST_NAMES])}{more} will not run on so few GPUs; "
            f"`keep-gpu rerun --unfinished --count {len(has)}` queues a job again"
        )
    gone = {gpu.uuid for gpu in before.usable_gpus} - {gpu.uuid for gpu in has}
    if gone and has_given_masks:
        yield (
            f"a shell that is open on {after.label} has the old GPUs in its mask. One from "
            "`keep-gpu shell` follows at its next prompt; after `keep-gpu env`, run that again"
        )
    for listed in snapshot.take(loan_client.backend_of(after)).gpus if gone else ():
        programs = [each for each in listed.workers if each.uid == after.uid and not each.job]
        if programs and listed.uuid in gone:
            yield f"pid {programs[0].pid} goes on working on GPU {listed.index}, without the hold"
    for gpu in has:
        if gpu.attempts:
            yield f"{_numbers([gpu])} has only {format_bytes(gpu.held_bytes or 0)}: {gpu.reason}"


def _fits(job: HistoryRecord, gpus: Sequence[HeldGPU]) -> bool:
    def is_there(selector: GPUSelector) -> bool:
        if isinstance(selector, str):
            return any(selector.lower() in gpu.uuid.lower() for gpu in gpus)
        return any(gpu.index == selector for gpu in gpus)

    count, named = job.options.get("count") or 0, job.options.get("gpu_ids") or ()
    return count <= len(gpus) and all(map(is_there, named))


def _numbers(gpus: Sequence[HeldGPU]) -> str:
    numbers = sorted(gpu.uuid[:12] if gpu.index is None else str(gpu.index) for gpu in gpus)
    return f"GPU {','.join(numbers)}" if numbers else "no GPU"
