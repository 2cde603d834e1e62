"""`keep-gpu start`"""

from keep_gpu import config
from keep_gpu.cli import output
from keep_gpu.cli.options import Flags, Hosts, Json, hold_options
from keep_gpu.errors import CancelledError
from keep_gpu.hold import background
from keep_gpu.system import signals


@hold_options()
def command(flags: Flags, hosts: Hosts = None, as_json: Json = False) -> None:
    """Hold in the background. Returns once the memory is held, or the request is queued.

    With --hosts, the first of those machines that has room keeps it, and --wait stays until then.
    """
    if hosts is not None:
        from keep_gpu.cli import lab

        lab.start(hosts, flags.gather(), as_json)
        return
    try:
        signals.interrupt()
        started = background.start(config.settings_from(flags.gather()))
    except signals.Interrupted as signal:
        raise CancelledError("cancelled; nothing is held", signal.exit_code) from None
    hint = f"It logs to {started.log}. End it with: keep-gpu stop"
    output.announce(started.status, f"{started.summary}\n{hint}", as_json)
