"""Follow whose processes have run nothing on a GPU, and since when. Pure."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from keep_gpu.ledger.tally import LONGEST_STEP_SECONDS, load_of
from keep_gpu.machine.listing import Asleep, ListedGPU
from keep_gpu.occupancy import ListedProcess
from keep_gpu.units import format_time

ASLEEP_AFTER_SECONDS = 300
_LONGEST_ABSENCE_SECONDS = 3600  # enough for an upgrade of `serve`. More is too long to vouch for
_FILLER_ERROR_POINTS = 5  # what may be left of a hold's batches once they are taken out


class Spell(NamedTuple):
    """A stretch in which one user's processes have run nothing on one GPU."""

    since: float
    seen: float  # when that was last known
    pids: frozenset[int]
    in_doubt: bool = False  # the card has been busy since, and it is not known with whose work

    @property
    def is_asleep(self) -> bool:
        return not self.in_doubt and self.seen - self.since >= ASLEEP_AFTER_SECONDS


Spells = Mapping[tuple[str, str], Spell]  # by UUID and user


def follow(before: Spells, gpus: Sequence[ListedGPU], now: float) -> Spells:
    spells = {}
    for gpu in gpus:
        is_still = _is_still(gpu)
        for user in {each.user or "" for each in gpu.workers}:
            own = [each for each in gpu.workers if (each.user or "") == user]
            load, spell = 0 if is_still else load_of(user, gpu), before.get((gpu.uuid, user))
            if spell and not _is_of(spell, own, now):
                spell = None
            if load == 0 and any(each.used_bytes != 0 for each in own):
                # Only a neighbour who is now seen at work explains the load that left a doubt.
                since = spell.since if spell and not (spell.in_doubt and is_still) else now
                spells[gpu.uuid, user] = Spell(since, now, frozenset(each.pid for each in own))
            elif load is None and spell and now - spell.seen <= LONGEST_STEP_SECONDS:
                # On a shared card, the load is split by process only from the next sample on.
                spells[gpu.uuid, user] = spell._replace(in_doubt=True)
    return spells


def _is_still(gpu: ListedGPU) -> bool:
    load = gpu.real_utilization
    return load is not None and (
        load == 0 or load < min(_FILLER_ERROR_POINTS, gpu.utilization or 0)
    )


def _is_of(spell: Spell, processes: Sequence[ListedProcess], now: float) -> bool:
    """Whether it still tells of these processes. A pid may have gone to a younger one."""
    began = format_time(spell.since + 1)  # a process's start is known only to the second
    return 0 <= now - spell.seen <= _LONGEST_ABSENCE_SECONDS and all(
        each.pid in spell.pids and (each.since or began) <= began for each in processes
    )


def asleep_in(spells: Spells) -> Asleep:
    return {key: format_time(spell.since) for key, spell in spells.items() if spell.is_asleep}
