"""Start a hold in the background, and tell how that went."""

import logging
import os
import signal
from dataclasses import replace
from pathlib import Path

from keep_gpu import config
from keep_gpu.cli import output
from keep_gpu.cli.attend import SignalledError, in_background
from keep_gpu.cli.flags import Flags
from keep_gpu.cli.hold import hold_to_the_end, summary
from keep_gpu.errors import SettingsError
from keep_gpu.hold.hold import Hold
from keep_gpu.machine.registration import new_name
from keep_gpu.settings import HoldSettings
from keep_gpu.system import detach
from keep_gpu.system.text import printable


def start(flags: Flags) -> None:
    settings = config.settings_from(flags.gather())
    name = settings.name or new_name()
    log = detach.log_path(name)
    new_log = not log.exists()
    other = detach.fork(log)
    if isinstance(other, detach.Parent):
        _be_the_hold(replace(settings, name=name), other)
    else:
        _report(other, name, log, new_log)


class _Warnings(logging.Handler):
    """What the hold warns of as it starts, such as a skipped GPU, is for the terminal too."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(f"warning: {printable(record.getMessage())}\n")


def _be_the_hold(settings: HoldSettings, parent: detach.Parent) -> None:
    logger, warnings = logging.getLogger("keep_gpu"), _Warnings()
    logger.addHandler(warnings)

    def tell(exit_code: int, message: str) -> None:
        logger.removeHandler(warnings)
        parent.tell(exit_code, "".join(warnings.lines) + message)

    def tell_once_started(hold: Hold) -> None:
        if hold.held:
            tell(0, summary(hold))
        elif hold.queued:
            tell(0, f"{hold.name} is waiting: {hold.statuses()[0].reason}")

    try:
        hold_to_the_end(settings, on_change=tell_once_started)
    except Exception as error:
        tell(output.exit_code(error), output.complaint(error))
        raise
    tell(1, "keep-gpu: the hold was stopped before it had started")


def _report(child: detach.Child, name: str, log: Path, new_log: bool) -> None:
    try:
        exit_code, message = in_background(child.hear)
    except SignalledError:
        os.kill(child.pid, signal.SIGTERM)
        os.waitpid(child.pid, 0)
        output.say("Cancelled; nothing is held.")
        return
    output.say(message)
    if exit_code:
        os.waitpid(child.pid, 0)  # so that nothing is left on the card when we return
        if new_log and exit_code != SettingsError.exit_code:  # which may be a namesake's refusal
            log.unlink(missing_ok=True)  # it has all been said, and a retry loop would pile them up
        raise SystemExit(exit_code)
    output.say(f"It logs to {log}. End it with: keep-gpu stop {name}")
    print(name)
