"""Be a hold: the main thread of a process that does nothing else, and so hears every signal."""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from keep_gpu.errors import ReleaseTimeoutError
from keep_gpu.hold import events
from keep_gpu.hold.events import Gate, Recording, Subscriber, no_gate
from keep_gpu.hold.hold import Hold
from keep_gpu.hold.launch import launch_dedicated
from keep_gpu.hold.lifecycle import Ending
from keep_gpu.settings import HoldSettings
from keep_gpu.status import Cause, Phase
from keep_gpu.system import signals

_STARTING_RELEASE_SECONDS = 0.5
_WATCHER_SECONDS = 1


def hold_until_it_ends(
    settings: HoldSettings,
    subscribers: Iterable[Subscriber] = (),
    watcher: Callable[[Hold], None] | None = None,
    drain: bool = True,
    log_file: Path | None = None,
    gate: Gate = no_gate,
) -> None:
    """Return when the hold expires, is stopped or gets a signal. Raise if it fails.

    `watcher` runs beside the hold on a thread of its own. With `drain`, a hold that is lent when a
    signal comes goes on until its jobs have ended, or a second signal comes. `log_file` is where
    this process's stderr goes, for the history to tell.
    """
    with suppress(signals.Interrupted), signals.deferred():
        everyone: list[Subscriber] = [gate(events.to_log), *subscribers, lambda *_: signals.wake()]
        hold = signals.in_background(
            lambda: launch_dedicated(settings, everyone, recording=Recording(log_file), gate=gate)
        )
        watching = threading.Thread(target=watcher or _ignore, args=(hold,), daemon=True)
        watching.start()
        try:
            _release(hold, _wait_for_ending(hold, drain))
        finally:
            watching.join(_WATCHER_SECONDS)  # it may be stuck on a stalled terminal


def _ignore(hold: Hold) -> None:
    pass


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
