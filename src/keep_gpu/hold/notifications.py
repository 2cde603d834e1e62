"""A hold's events as `--notify` tells them."""

from dataclasses import asdict, replace

from keep_gpu.hold import log
from keep_gpu.hold.events import (
    Ended,
    Event,
    Expiring,
    Idle,
    Lost,
    Obtained,
    Resized,
    StopIsDue,
    Taken,
)
from keep_gpu.status import HoldStatus, State
from keep_gpu.system.notify import Notifier


def send(command: str, event: Event, hold: HoldStatus) -> None:
    gpus = hold.gpus
    _, message = log.describe(event, hold) or (0, "")
    match event:
        case Obtained():
            name = "obtained"
        case Lost(uuids):
            name, gpus = "lost", tuple(gpu for gpu in gpus if gpu.uuid in uuids)
            message = f"{hold.label} has lost GPU {gpus[0].index}: {gpus[0].reason}"
        case Resized():
            name = "resized"
        case Taken():
            name, gpus = "taken", tuple(gpu for gpu in gpus if gpu.other_users)
        case Expiring():
            name, gpus = "expiring", tuple(gpu for gpu in gpus if gpu.state != State.FAILED)
            message = log.expiry_notice(hold)
        case StopIsDue():
            name = "expiring"
        case Idle():
            name = "idle"
        case Ended(ending):
            name = "gave_up" if ending.error and not hold.held_since else "ended"
            message = hold.ending_words + log.jobs_left(hold)
        case _:
            return
    details = asdict(replace(hold, gpus=gpus)) | {
        "cause": hold.cause if isinstance(event, Ended) else None,
        "message": message,
    }
    del details["state"]  # the event says what has become of the hold
    Notifier(command).send(name, details)
