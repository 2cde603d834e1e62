"""`keep-gpu start`"""

from keep_gpu import config
from keep_gpu.cli import output
from keep_gpu.cli.options import Flags, Hosts, Json, hold_options
from keep_gpu.errors import CancelledError
from keep_gpu.hold import background
from keep_gpu.system import signals


@hold_options()
def command(flags: Flags, hosts: Hosts = None, as_json: Json = False) -> None:
    """Hold GPUs in the background.

    It returns once the memory is held or, with --wait, once the request is queued. With --hosts,
    it returns once one of those machines has granted the request.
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
    name = started.status.name
    hint = f"Work in it with `keep-gpu shell {name}`. End it with `keep-gpu stop {name}`."
    if not started.status.held_since:
        hint = f"`keep-gpu wait {name}` returns when it has its GPUs."
    output.announce(started.status, f"{started.summary.rstrip('.')}.\n{hint}", as_json)
