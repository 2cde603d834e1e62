"""Why a request has no GPUs, in a sentence. `keep-gpu status` has the rest. Pure."""

from collections import Counter
from collections.abc import Mapping

from keep_gpu.devices.base import GPU
from keep_gpu.machine.admission.obstacles import Obstacle
from keep_gpu.units import format_duration, parse_time

_MOST_USERS = 3


def why_not(passed_over: Mapping[GPU, Obstacle], free: int) -> str:
    """Such as "all 8 GPUs are taken (bob 6, carol 2)"."""
    taken = {gpu: each for gpu, each in passed_over.items() if each.users}
    others = [(gpu, each) for gpu, each in passed_over.items() if not each.users]
    parts = [_who_has(taken, free + len(passed_over))] if taken else []
    if others:
        gpu, first = others[0]
        alike = [each.number for each, obstacle in others[1:] if obstacle.text == first.text]
        parts.append(f"{','.join([str(gpu), *alike])}: {first.text}")
        if more := len(others) - 1 - len(alike):
            parts.append(f"{more} more {'is' if more == 1 else 'are'} not free either")
    return "; ".join(parts)


def _who_has(taken: Mapping[GPU, Obstacle], total: int) -> str:
    users = Counter(user for each in taken.values() for user in each.users).most_common()
    counts = [f"{user} {count}" for user, count in users[:_MOST_USERS]]
    who = f"({', '.join(counts + ['others'] * bool(users[_MOST_USERS:]))})"
    if total == 1 or len(users) == 1:
        who = f"by {' and '.join(user for user, _ in users)}"
    if total == 1:
        return f"{next(iter(taken))} is taken {who}"
    if len(taken) == total:
        return f"{'both' if total == 2 else f'all {total}'} GPUs are taken {who}"
    return f"{len(taken)} of {total} GPUs {'is' if len(taken) == 1 else 'are'} taken {who}"


def next_end(passed_over: Mapping[GPU, Obstacle], now: float) -> str:
    """The end of that sentence, if any GPU is known to come free."""
    ends = [each.ends_at for each in passed_over.values() if each.ends_at]
    return f"; next free in {format_duration(parse_time(min(ends)) - now)}" if ends else ""
