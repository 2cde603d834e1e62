"""`keep-gpu start`"""

from dataclasses import asdict

from keep_gpu import config
from keep_gpu.cli import output
from keep_gpu.cli.options import Flags, Json, hold_options
from keep_gpu.errors import CancelledError, KeepGPUError
from keep_gpu.hold import background
from keep_gpu.hold.background import Started
from keep_gpu.machine import snapshot
from keep_gpu.system import signals
from keep_gpu.system.console import complain


@hold_options()
def command(flags: Flags, as_json: Json = False) -> None:
    """Hold in the background. Returns once the memory is held, or the request is queued."""
    try:
        signals.interrupt()
        started = background.start(config.settings_from(flags.gather()))
    except signals.Interrupted as signal:
        raise CancelledError("cancelled; nothing is held", signal.exit_code) from None
    announce(started, f"It logs to {started.log}. End it with: keep-gpu stop", as_json)


def announce(started: Started, hint: str, as_json: bool) -> None:
    """`hint` ends in a command that takes the name."""
    name = started.status.name
    output.say(f"{started.summary}\n{hint} {name}")
    try:
        if as_json:
            output.print_json(asdict(snapshot.latest(started.status)))
        else:
            output.show(name)
    except KeepGPUError as error:  # it has started anyway, so the command must not fail
        complain(error)
