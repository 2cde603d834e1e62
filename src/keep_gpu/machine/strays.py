"""Notice work on GPUs that it was not given, as when a script or a launcher replaces its mask."""

import os
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from keep_gpu.gpus import masks
from keep_gpu.gpus.base import GPU, Backend, Detail, Reading
from keep_gpu.gpus.driver_watch import DriverWatch
from keep_gpu.gpus.monitor import Monitor
from keep_gpu.machine import claims, client, sockets
from keep_gpu.system import processes

_READ_SECONDS = 0.05
_LOOK_SECONDS = 1
# A program on a full GPU can fail within 80 ms, so look often once one has started the driver.
_ALERT_LOOK_SECONDS = 0.04
_ALERT_SECONDS = 1


class Stray(NamedTuple):
    gpu: GPU
    pids: frozenset[int]
    used_bytes: int
    other_users: tuple[str, ...]  # those who held or used the GPU when the work came

    def words(self, backend: Backend, given: Sequence[GPU]) -> str:
        """What follows the work's name."""
        whose = f" and which is {' and '.join(self.other_users)}'s" if self.other_users else ""
        mask = masks.as_typed(backend.mask(given))
        return (
            f"went to {self.gpu}, which it was not given{whose}. A script or a launcher has "
            f"replaced its mask; keep {mask}"
        )


def seconds_to_next_look(driver: DriverWatch) -> float:
    return _ALERT_LOOK_SECONDS if driver.quiet_seconds < _ALERT_SECONDS else _LOOK_SECONDS


class StrayWatch:
    def __init__(self, backend: Backend, is_the_work: Callable[[int], bool]) -> None:
        gpus = (*backend.gpus(), *backend.hidden_gpus())
        self._monitors = {gpu: Monitor(backend, gpu) for gpu in gpus if not gpu.error}
        self._is_the_work = is_the_work
        self._other_users: dict[GPU, tuple[str, ...]] = {}

    def look(self, given_uuids: Collection[str]) -> list[Stray]:
        others = {gpu: each for gpu, each in self._monitors.items() if gpu.uuid not in given_uuids}
        for monitor in others.values():
            monitor.ask(Detail.PROCESSES)
        found = []
        for gpu, monitor in others.items():
            if (reading := monitor.read(Detail.PROCESSES, _READ_SECONDS)) is None:
                continue
            if pids := frozenset(filter(self._is_the_work, reading.pids)):
                # Whoever comes to a free GPU after the work has, is not intruded upon.
                if gpu not in self._other_users:
                    self._other_users[gpu] = _other_users(gpu, reading)
                used = sum(reading.bytes_of(pid) or 0 for pid in pids)
                found.append(Stray(gpu, pids, used, self._other_users[gpu]))
            else:
                self._other_users.pop(gpu, None)
        return found

    def close(self) -> None:
        for monitor in self._monitors.values():
            monitor.close()


def _other_users(gpu: GPU, reading: Reading) -> tuple[str, ...]:
    claimants = client.peers(sockets.listening(f"{claims.FOLDER}{gpu.uuid}/")).values()
    uids = {*map(processes.owner, reading.pids), *(peer.uid for peer in claimants if peer)}
    return tuple(
        sorted(processes.user_name(uid) for uid in uids if uid is not None and uid != os.getuid())
    )
