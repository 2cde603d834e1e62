"""`keep-gpu start`"""

from keep_gpu.cli.background import start
from keep_gpu.cli.flags import Flags
from keep_gpu.cli.options import hold_options


@hold_options()
def command(flags: Flags) -> None:
    """Hold in the background. Returns once the memory is held, or the request is queued."""
    start(flags)
