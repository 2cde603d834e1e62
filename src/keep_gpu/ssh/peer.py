"""Be the far end of `--hosts`: answer one client on stdin and stdout, until it hangs up."""

import itertools
import json
import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

from keep_gpu import config
from keep_gpu.errors import HoldEndedError, KeepGPUError, SettingsError
from keep_gpu.gpus import detect
from keep_gpu.gpus.base import HOLD_VARIABLE
from keep_gpu.gpus.masks import drop_masks
from keep_gpu.machine import registration
from keep_gpu.machine.handle import Handle
from keep_gpu.machine.protocol import Message, Refusal
from keep_gpu.machine.requests import Confirm
from keep_gpu.ssh.connection import LEASE_SECONDS, MARK, Hello, StartProgress
from keep_gpu.status import Cause, HoldStatus
from keep_gpu.system import files, processes, spawn
from keep_gpu.system.console import as_our_error
from keep_gpu.system.text import first_line
from keep_gpu.system.threads import Mailbox, in_thread

_SILENCE_SECONDS = 60  # after which a client that only looks counts as gone

_sending = threading.Lock()


def send(record: object) -> None:
    with _sending, suppress(OSError):  # the client's end shows on stdin
        print(f"\n{MARK}{json.dumps(record, default=vars)}", flush=True)


def send_error(error: Exception) -> None:
    ours = as_our_error(error)
    send(Refusal.of(type(ours)(first_line(ours))))  # the advice would be for this machine


class _Requests:
    """The client's, for as long as they come in time. A cut link never closes stdin."""

    def __init__(self) -> None:
        self.timeout: float = _SILENCE_SECONDS
        self._lines: Mailbox[bytes] = Mailbox()
        in_thread(self._read)

    def _read(self) -> None:
        try:
            for line in sys.stdin.buffer:
                self._lines.put(line)
        finally:
            self._lines.put(b"")

    def __iter__(self) -> Iterator[Message]:
        while (line := self._lines.get(self.timeout)) and line.endswith(b"\n"):
            yield json.loads(line)


def serve() -> None:
    send(Hello(os.getuid(), processes.machine_id()))
    requests = _Requests()
    try:
        for request in requests:
            match request.get("op"):
                case "status":
                    _answer_status(requests)
                case "usage":
                    _answer_usage(request)
                case "start":
                    _hold_provisionally(request["options"], requests)
                case op:
                    raise SettingsError(f"its keep-gpu does not know the request {op!r}")
            return
    except Exception as error:
        send_error(error)


def _answer_status(requests: _Requests) -> None:
    """Now, and again for each further request."""
    from keep_gpu.machine.snapshot import Sampler

    drop_masks()  # that a login has set. The question is about the machine
    simulate = config.settings_from(config.gather({}, use_default_file=False)).simulate
    with closing(Sampler(detect.find_backend(simulate))) as sampler:
        for _ in itertools.chain([None], requests):
            machine = sampler.take()
            send({"gpus": machine.gpus, "holds": machine.holds})


def _answer_usage(request: Message) -> None:
    from keep_gpu.ledger import queries

    since, until, by = request.get("since"), request.get("until"), request.get("by", "user")
    send(queries.report(since, until, by).to_json())


def _hold_provisionally(options: dict[str, Any], requests: _Requests) -> None:
    from keep_gpu.hold import background
    from keep_gpu.storage.history import hold_log

    if os.environ.pop(HOLD_VARIABLE, None):  # asked directly from a hold's shell
        drop_masks()
    requests.timeout, values = LEASE_SECONDS, config.gather(options)
    values.pop("wait-timeout", None)  # the client keeps the time
    if registration.is_registered(str(values.get("name"))):
        send(StartProgress("exists"))
        return

    settings = config.settings_from(values)
    log = hold_log(str(settings.name))
    new_log = not files.exists(log)
    child = background.spawn_hold(settings, lessee=processes.find(os.getpid()))
    granted: list[HoldStatus] = []
    relaying = in_thread(lambda: _relay(child, granted))
    for request in requests:
        if request.get("op") == "confirm" and granted:
            with suppress(HoldEndedError):  # then the relay tells how it has ended
                send(StartProgress("confirmed", Handle(granted[0]).ask(Confirm(), HoldStatus)))
                return
            break
        send(StartProgress())
    else:
        send(StartProgress("lapsed"))
    child.terminate()
    relaying.result()
    if new_log:
        log.unlink(missing_ok=True)


def _relay(child: spawn.Child, granted: list[HoldStatus]) -> None:
    """Pass the provisional hold's events on, until it has ended."""
    try:
        while True:
            event, hold = child.receive()
            if event.is_last and hold.cause == Cause.STOPPED:
                send(StartProgress("stopped", text=hold.ending_words))
            elif event.kind in ("queued", "obtained"):
                granted += [hold] * hold.has_gpus
                send(StartProgress("granted" if hold.has_gpus else "queued", hold, event.text))
            elif event.level >= logging.WARNING:
                send(StartProgress(text=event.text))
    except KeepGPUError as error:
        send_error(error)
