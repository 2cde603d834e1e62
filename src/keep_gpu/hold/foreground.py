"""Be a hold: the main thread of a process that does nothing else, and so hears every signal."""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from keep_gpu.errors import HoldEndedError, ReleaseTimeoutError
from keep_gpu.hold.events import Event, Recording, Subscriber
from keep_gpu.hold.hold import Hold
from keep_gpu.hold.launch import launch_dedicated
from keep_gpu.hold.lifecycle import Ending
from keep_gpu.options import HoldSettings
from keep_gpu.status import Cause, HoldStatus, Phase
from keep_gpu.storage.history import hold_log
from keep_gpu.system import signals, spawn
from keep_gpu.system.processes import Process

_STARTING_RELEASE_SECONDS = 0.5
_WATCHER_SECONDS = 1


def hold_until_it_ends(
    settings: HoldSettings,
    subscribers: Iterable[Subscriber] = (),
    watcher: Callable[[Hold], None] | None = None,
    drain: bool = True,
    log_file: Path | None = None,
    lessee: Process | None = None,
) -> None:
    """Return when the hold expires, is stopped or gets a signal. Raise if it fails.

    `watcher` runs beside the hold on a thread of its own. With `drain`, a hold that is lent when a
    signal comes goes on until its jobs have ended, or a second signal comes. `log_file` is where
    this process's stderr goes, for the history to tell.
    """
    with suppress(signals.Interrupted), signals.deferred():
        everyone: list[Subscriber] = [*subscribers, lambda *_: signals.wake()]
        recording = Recording(log_file)
        hold = signals.in_background(
            lambda: launch_dedicated(
                settings,
                subscribers=everyone,
                recording=recording,
                lessee=lessee,
                can_give_way=True,
            )
        )
        watching = threading.Thread(target=watcher, args=(hold,), daemon=True)
        watching.start()
        try:
            _release(hold, _wait_for_ending(hold, drain))
        finally:
            watching.join(_WATCHER_SECONDS)  # it may be stuck on a stalled terminal


def hold_in_background(task: tuple[HoldSettings, Process | None], send: spawn.Send) -> None:
    """The main function of the process that `background` spawns."""

    def tell(event: Event, hold: HoldStatus) -> None:
        send((event, hold))
        if event.is_last:
            send(event.error or HoldEndedError(hold.ending_words))

    settings, lessee = task
    hold_until_it_ends(settings, [tell], log_file=hold_log(str(settings.name)), lessee=lessee)


def _wait_for_ending(hold: Hold, drain: bool) -> Ending:
    try:
        while hold.phase is not Phase.ENDED:
            signals.pause()
    except signals.Interrupted as signal:
        hold.end(Ending(Cause.SIGNAL, str(signal)))
        with suppress(signals.Interrupted):
            while drain and hold.phase is Phase.DRAINING:
                signals.pause()
    assert hold.ending
    return hold.ending


def _release(hold: Hold, ending: Ending) -> None:
    if hold.was_held:
        hold.release(ending)
    else:
        # A thread may be deep in importing torch. Our exit frees whatever it has by then.
        with suppress(ReleaseTimeoutError):
            hold.release(ending, _STARTING_RELEASE_SECONDS)
    hold.wait_for_subscribers()
    if ending.error:
        raise ending.error
