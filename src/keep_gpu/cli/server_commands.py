"""`serve` and `mcp`"""

import os
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from keep_gpu.cli import output
from keep_gpu.cli.flags import Simulate, simulated_count
from keep_gpu.errors import KeepGPUError, UnavailableError
from keep_gpu.system import files, signals
from keep_gpu.web.serve_settings import DEFAULT_HOST, DEFAULT_PORT, Address, ServeSettings

Host = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help=f"Where the page listens. Default: {DEFAULT_HOST}."),
]
Port = Annotated[
    str | None, typer.Option(metavar="N", help=f"0 picks a free one. Default: {DEFAULT_PORT}.")
]
LedgerFile = Annotated[
    str | None, typer.Option(metavar="FILE", help="Where to record. Default: in the state folder.")
]
AllowHost = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="A further name that the page is reached by. Repeatable."),
]


def serve_command(
    host: Host = None,
    port: Port = None,
    ledger: LedgerFile = None,
    allow_host: AllowHost = None,
    read_only: Annotated[
        bool, typer.Option("--read-only", help="Let nobody start or stop holds from the page.")
    ] = False,
    simulate: Simulate = None,
) -> None:
    """Record who holds and uses the GPUs, and serve a live page and Prometheus metrics."""
    settings = ServeSettings.parse(
        host, port, ledger, allow_host, read_only=read_only, simulate=simulated_count(simulate)
    )

    def announce(address: Address, ledger: Path) -> None:
        output.say(f"Serving {address.public}, and recording to {ledger}.")
        if address.private is None:
            output.show(address.public)
        elif _stdout_is_private():
            output.say("This address also starts and stops your holds, so keep it to yourself:")
            output.show(address.private)
        else:
            output.say(f"The address that also starts and stops your holds is in {_keep(address)}.")
            output.show(address.public)

    with suppress(signals.Interrupted):
        load_server()(settings, announce)


def load_server() -> Callable[[ServeSettings, Callable[[Address, Path], None]], None]:
    """No other command needs its libraries, and the light install lacks them."""
    try:
        from keep_gpu.web.serving import serve
    except ImportError as error:
        raise UnavailableError(
            f"serve cannot load its libraries ({error.msg})\n"
            "Run: pip install prometheus-client starlette uvicorn"
        ) from None
    return serve


def _stdout_is_private() -> bool:
    """A pipe or a socket may lead to `tee` or the journal, and most logs are for all to read."""
    mode = os.fstat(sys.stdout.fileno()).st_mode
    if stat.S_ISREG(mode):
        return not mode & (stat.S_IRGRP | stat.S_IROTH)
    return sys.stdout.isatty()


def _keep(address: Address) -> str:
    path = files.state_folder() / f"serve-{address.port}.url"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_atomically(path, f"{address.private}\n", 0o600)
    except OSError as error:
        raise KeepGPUError(f"cannot write {path}: {error.strerror}; try --read-only") from None
    return str(path)


def mcp_command() -> None:
    """Serve coding agents over MCP, on stdin and stdout. The agent's client starts this."""
    try:
        from keep_gpu.mcp.tool_server import ToolServer
    except ImportError as error:  # not only a missing module: the SDK's 1.x lacks our names
        raise UnavailableError(
            f"the mcp command needs version 2 of the mcp package ({error.msg}); "
            'in a checkout of keep-gpu, run: pip install ".[mcp]"'
        ) from None
    # Interrupted on the main thread, the SDK would first wait for one more line on stdin.
    signals.in_background(ToolServer().run)
