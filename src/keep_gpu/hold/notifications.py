"""A hold's events as `--notify` tells them."""

from dataclasses import asdict, replace

from keep_gpu.hold.events import Ended, Event, Expiring, Idle, Lost, Obtained
from keep_gpu.status import HoldStatus, State
from keep_gpu.system.notify import Notifier


def send(command: str, event: Event, hold: HoldStatus) -> None:
    gpus, cause = hold.gpus, None
    match event:
        case Obtained():
            name = "obtained"
        case Lost(uuids):
            name, gpus = "lost", tuple(gpu for gpu in gpus if gpu.uuid in uuids)
        case Expiring():
            name, gpus = "expiring", tuple(gpu for gpu in gpus if gpu.state != State.FAILED)
        case Idle():
            name = "idle"
        case Ended(ending):
            name = "gave_up" if ending.error and not hold.held_since else "ended"
            cause = ending.cause.value
        case _:
            return
    details = asdict(replace(hold, gpus=gpus)) | {"cause": cause}
    del details["state"]  # the event says what has become of the hold
    Notifier(command).send(name, details)
