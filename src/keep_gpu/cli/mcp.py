"""`keep-gpu mcp`"""

from keep_gpu.errors import UnavailableError
from keep_gpu.system import signals


def command() -> None:
    """Serve coding agents over MCP, on stdin and stdout. The agent's client starts this."""
    try:
        from keep_gpu.mcp.server import ToolServer
    except ImportError as error:  # not only a missing module: the SDK's 1.x lacks our names
        raise UnavailableError(
            f"the mcp command needs version 2 of the mcp package ({error.msg}); "
            'in a checkout of keep-gpu, run: pip install ".[mcp]"'
        ) from None
    # Interrupted on the main thread, the SDK would first wait for one more line on stdin.
    signals.in_background(ToolServer().run)
