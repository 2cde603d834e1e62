"""`keep-gpu start`"""

from keep_gpu import config
from keep_gpu.cli import output
from keep_gpu.cli.options import Flags, hold_options
from keep_gpu.hold import background
from keep_gpu.system import signals


@hold_options()
def command(flags: Flags) -> None:
    """Hold in the background. Returns once the memory is held, or the request is queued."""
    try:
        signals.interrupt()
        started = background.start(config.settings_from(flags.gather()))
    except signals.Interrupted as signal:
        output.say("Cancelled; nothing is held.")
        raise SystemExit(signal.exit_code) from None
    name = started.status.name
    output.say(f"{started.summary}\nIt logs to {started.log}. End it with: keep-gpu stop {name}")
    output.show(name)
