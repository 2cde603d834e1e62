"""Whether a request could have a GPU, and if not, what stands in its way. Pure."""

from typing import NamedTuple

from keep_gpu.devices.base import CONTEXT_BYTES
from keep_gpu.occupancy import ListedClaim, ListedProcess, View
from keep_gpu.units import MIB, Size, Timestamp, format_bytes

_EMPTY_SLACK_BYTES = 64 * MIB


class Rules(NamedTuple):
    """What stands in one request's way. Another user always does, unless it shares."""

    uid: int
    pid: int
    granted_by: frozenset[int] = frozenset()  # the holds that were handed to the job we are in
    share: bool = False
    own_holds: bool = True
    own_jobs: bool = True
    unknown_use: bool = True
    needs_telemetry: bool = True
    size: Size | None = None  # None: a lack of memory is left to the retries

    def claim_blocks(self, pid: int | None, uid: int | None) -> bool:
        if self.share:
            return False
        return uid != self.uid or (self.own_holds and pid not in self.granted_by)

    def process_blocks(self, process: ListedProcess) -> bool:
        """Whether a process is in the way. A hold's own is judged by `claim_blocks` instead."""
        only_a_hold = process.hold or not process.is_work
        if self.share or only_a_hold or process.uid is None or process.pid == self.pid:
            return False
        return process.uid != self.uid or (self.own_jobs and process.pid not in self.granted_by)


class Obstacle(NamedTuple):
    text: str
    users: tuple[str, ...] = ()  # whose holds and processes it is
    ends_at: Timestamp | None = None  # when they will all have gone


class Assessment(NamedTuple):
    obstacle: Obstacle | None = None
    warning: str | None = None
    is_temporary: bool = True  # false: it would not help even if everybody left


def assess(view: View, rules: Rules) -> Assessment:
    if view.broken:
        return Assessment(Obstacle(view.broken), is_temporary=False)
    if obstacle := _holds_and_processes(view, rules):
        return Assessment(obstacle)
    if view.reading.error:
        doubt = f"cannot tell whether it is free: {view.reading.error}"
        if rules.needs_telemetry:
            return Assessment(Obstacle(doubt), is_temporary=False)
        return Assessment(warning=doubt)
    unknown = next((each for each in view.processes if each.uid is None), None)
    use = f"{view.describe(unknown)}, and its owner cannot be known" if unknown else view.hidden_use
    if use and rules.unknown_use and not rules.share:
        return Assessment(Obstacle(use))
    if lack := _lack_of_room(view, rules):
        return Assessment(Obstacle(lack), is_temporary=not view.vacant)
    return Assessment(warning=None if rules.share else use)


def _holds_and_processes(view: View, rules: Rules) -> Obstacle | None:
    """The holds and processes in the way, largest first. A hold and its jobs count once."""
    claims = [each for each in view.claims if rules.claim_blocks(each.pid, each.uid)]
    claims.sort(key=view.used_bytes)
    by_hold = {(each.uid, each.borrows_from or each.hold): each for each in claims}
    found: list[ListedClaim | ListedProcess] = [*by_hold.values()]
    found += [each for each in view.processes if rules.process_blocks(each)]
    if not found:
        return None
    named = ", ".join(map(view.describe, sorted(found, key=view.used_bytes, reverse=True)[:2]))
    users = ("you" if each.uid == rules.uid else each.user or "somebody" for each in found)
    programs = [each for each in view.processes if each.is_work and not each.job]
    ends = [each.ends_at or "" for each in claims]
    return Obstacle(
        f"{named} and {len(found) - 2} more" if found[2:] else named,
        tuple(dict.fromkeys(users)),
        Timestamp(max(ends)) if ends and all(ends) and not programs else None,
    )


def _lack_of_room(view: View, rules: Rules) -> str | None:
    total, free = view.gpu.total_bytes, view.reading.free_bytes
    if rules.size is None or free is None:
        return None
    unpromised = total
    # A job may be among processes whose owners are hidden, and its memory must not count twice.
    owners_known = bool(view.processes) and all(each.name for each in view.processes)
    for claim in view.claims:
        if claim.pid in (rules.pid, *rules.granted_by):
            continue
        if claim.held_bytes is None:
            return f"{claim.user}'s pid {claim.pid} does not say how much it was promised"
        if claim.promised_bytes and claim.promised_bytes > 0:
            promised = claim.promised_bytes + CONTEXT_BYTES
            its = [each for each in view.processes if claim.hold in (each.job, each.hold)]
            allocated = sum(view.used_bytes(each) for each in its if each.uid == claim.uid)
            unpromised -= promised
            free -= max(0, promised - allocated) if owners_known else 0
    free = min(free, unpromised)
    needed = rules.size.on(total, free - CONTEXT_BYTES) + CONTEXT_BYTES
    # A context's size is a guess, so an empty card is always worth a try.
    short = min(needed, total - _EMPTY_SLACK_BYTES) - free
    return f"{format_bytes(short)} short" if short > 0 else None
