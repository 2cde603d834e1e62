"""`keep-gpu run`"""

from typing import Annotated

import typer

from keep_gpu.cli.flags import Flags
from keep_gpu.cli.job import KILL_AFTER, NOT_FOR_JOBS, run_job
from keep_gpu.cli.options import hold_options


@hold_options(without=NOT_FOR_JOBS)
def command(
    flags: Flags,
    argv: Annotated[
        list[str], typer.Argument(metavar="COMMAND", help="The job and its arguments, after --.")
    ],
    hold: Annotated[
        str | None, typer.Option(metavar="NAME", help="Borrow the GPUs of one of your holds.")
    ] = None,
    timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="End the job after this long (exit 124).")
    ] = None,
    kill_after: Annotated[
        str, typer.Option(metavar="TIME", help="From TERM to KILL, when ending the job.")
    ] = KILL_AFTER,
    report: Annotated[
        str | None, typer.Option(metavar="FILE", help="Also write the report here, as JSON.")
    ] = None,
) -> None:
    """Get GPUs, hand them to a command, and report what it used.

    It takes one GPU unless told otherwise, and runs no batches unless --target is given.
    """
    run_job(flags, argv, hold, timeout, kill_after, report)
