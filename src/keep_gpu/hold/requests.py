"""What a hold tells other processes, and what it does on its owner's orders."""

from __future__ import annotations

import time
from dataclasses import asdict
from typing import TYPE_CHECKING

from keep_gpu.control.policy import Loan
from keep_gpu.errors import KeepGPUError, NotObtainedError, ReleaseTimeoutError, SettingsError
from keep_gpu.hold.loans import Borrower
from keep_gpu.machine.ipc.protocol import Message
from keep_gpu.machine.ipc.records import UNRESPONSIVE
from keep_gpu.machine.ipc.sockets import Peer
from keep_gpu.settings import PARSERS
from keep_gpu.status import GPUStatus, State
from keep_gpu.system import processes
from keep_gpu.system.text import printable
from keep_gpu.units import format_time, parse_duration

if TYPE_CHECKING:
    from keep_gpu.hold.hold import Hold

_LONGEST_TEXT = 1000
_STOP_SECONDS = 25
_STUCK_SECONDS = 30


class Reception:
    def __init__(self, hold: Hold) -> None:
        self.name = hold.name
        self._hold = hold
        self._started_at = format_time(time.time())

    def describe(self) -> Message:
        hold, statuses = self._hold, self._hold.statuses()
        state = "waiting" if statuses[0].state is State.WAITING else "allocating"
        if hold.held:
            state = "running" if hold.lending.command else "holding"
        command = hold.lending.command or hold.command
        return {
            "name": hold.name,
            "state": state,
            "note": hold.settings.note,
            "command": command and printable(command, _LONGEST_TEXT),
            "started_at": self._started_at,
            "expires_at": hold.expiry.timestamp and format_time(hold.expiry.timestamp),
            "for_job": hold.command is not None,
            "simulated": statuses[0].simulated,
            "gpus": self._describe_gpus(statuses),
        }

    def _describe_gpus(self, statuses: list[GPUStatus]) -> list[Message]:
        overdue = time.monotonic() - _STUCK_SECONDS
        stuck = {each.gpu.uuid for each in self._hold.stations if each.due < overdue}
        gpus = []
        for status in statuses:
            described = asdict(status) | {"reason": printable(status.reason, _LONGEST_TEXT)}
            if status.state.holds_memory and status.uuid in stuck:
                described |= {"state": UNRESPONSIVE, "reason": "its thread is stuck in the driver"}
            gpus.append(described)
        return gpus

    def wants(self) -> list[str]:
        return self._hold.wants

    def obey(self, peer: Peer, request: Message) -> Message:
        """Carry out an order from the owner or root."""
        match request["op"]:
            case "stop":
                return self._stop(peer)
            case "extend":
                return self._extend(parse_duration(request["seconds"]))
            case "lend":
                return self._lend(peer, request)
            case "vacate":
                self._borrower(peer)
                self._hold.lending.vacate(str(request["uuid"]))
            case "return":
                self._borrower(peer).finished = True
                self._hold.lending.check_borrower()
            case other:
                raise SettingsError(f"{self.name} does not know the order {other!r}")
        return {}

    def _stop(self, peer: Peer) -> Message:
        hold, reason = self._hold, f"stopped by {processes.user_name(peer.uid)}"
        if hold.lending.has_borrower():  # its memory is free, and its claim protects the job
            hold.stop_after_loan(reason)
            return {"after_job": True}
        if hold.cancel_job:
            hold.cancel_job()
        else:
            hold.request_stop(reason)
        try:
            hold.wait_until_freed(_STOP_SECONDS)
        except ReleaseTimeoutError:
            if hold.lending.command:
                raise KeepGPUError(f"{self.name}'s job has had TERM, and is still ending") from None
            raise
        return {"exiting": hold.dedicated}

    def _extend(self, seconds: float) -> Message:
        if self._hold.command:
            raise SettingsError(f"{self.name} lasts as long as its job, and has no expiry to move")
        self._hold.extend(seconds)
        return self.describe()

    def _lend(self, peer: Peer, request: Message) -> Message:
        if not self._hold.held or self._hold.command:
            why = "belongs to another job" if self._hold.command else "has no GPUs yet"
            raise NotObtainedError(f"{self.name} {why}")
        for station in self._hold.stations:
            if station.stranger and not (station.status.held_bytes or self._hold.settings.share):
                raise NotObtainedError(
                    f"{self.name} has yielded {station.gpu} to {station.stranger}"
                )
        runner = processes.find(peer.pid) if peer.pid else None
        if runner is None:
            raise SettingsError(f"{self.name} cannot see this process, so cannot lend to it")
        command = str(request["command"])
        loan = Loan.to_job(command, PARSERS["target_utilization"](request["target"]))
        lent = self._hold.lending.lend(loan, command, Borrower(runner, str(request["mark"])))
        return {"gpus": [each._asdict() for each in lent]}

    def _borrower(self, peer: Peer) -> Borrower:
        borrower = self._hold.lending.borrower
        if borrower is None or borrower.runner.pid != peer.pid:
            raise SettingsError(f"{self.name} is not lent to this process")
        return borrower
