"""The `keep-gpu` command."""

from keep_gpu.system import signals, streams


def main() -> None:
    streams.fill_closed()  # before anything is opened
    signals.defer()  # early, so that Ctrl-C during the imports below is not a traceback
    from keep_gpu.cli.app import run
    from keep_gpu.system.console import run_as_main

    run_as_main(run)


if __name__ == "__main__":
    main()
