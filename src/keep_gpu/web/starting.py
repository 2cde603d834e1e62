"""A request for GPUs from the page's form: its defaults, its start, and what became of it."""

from collections.abc import Mapping
from dataclasses import replace

from keep_gpu import config
from keep_gpu.devices.base import Backend
from keep_gpu.devices.detect import select
from keep_gpu.errors import AllocationError, NotObtainedError, NotPermittedError
from keep_gpu.hold import background
from keep_gpu.machine import registration
from keep_gpu.machine.admission import limits
from keep_gpu.reports import history
from keep_gpu.settings import HoldSettings
from keep_gpu.web.replies import FieldError, about

# Not `notify`: the token is for holding GPUs, and must not let anybody run commands.
FIELDS = ("gpus", "count", "vram", "for", "name", "note", "wait")


def defaults() -> dict[str, object]:
    """What a field that is left out comes to, by the user's configuration and the limits."""
    settings, bounds = config.settings_from(config.gather({})), limits.current()
    most_seconds = bounds.duration and bounds.duration.value
    most_idle_seconds = bounds.idle_timeout and bounds.idle_timeout.value
    return {
        "gpus": settings.gpu_ids,
        "count": settings.count,
        "vram": str(settings.vram_to_keep),
        "for_seconds": settings.duration or most_seconds,
        "idle_timeout_seconds": settings.idle_timeout or most_idle_seconds,
        "name": settings.name,
        "note": settings.note,
        "most_gpus": bounds.gpus and bounds.gpus.value,
        "most_seconds": most_seconds,
    }


def start(
    fields: Mapping[str, object], simulate: int | None, backend: Backend, masks: Mapping[str, str]
) -> background.Started:
    """`masks` are for the hold; `backend` has none."""
    for field, value in fields.items():
        with about(field):
            config.check_flags({field: value})
    settings = config.settings_from(config.gather({**fields, "simulate": simulate}))
    if "gpus" in fields and settings.gpu_ids:
        with about("gpus"):
            named = select(backend.gpus(), settings.gpu_ids)
        if masks:  # as the page numbers them
            settings = replace(settings, gpu_ids=tuple(gpu.uuid for gpu in named))
    _check(settings)
    try:
        return background.start(settings, masks)
    except AllocationError as error:
        raise FieldError("vram" if error.shortfall_bytes else "count", error) from None
    except (NotObtainedError, NotPermittedError) as error:
        if "--wait" in error.for_commands:
            raise FieldError("wait", error) from None
        raise


def _check(settings: HoldSettings) -> None:
    """The hold checks these too, but its errors name no field."""
    bounds = limits.current()
    with about("for"):
        limits.within(bounds.duration, settings.duration, "a hold")
    with about("count" if settings.count else "gpus"):
        limits.check_count(bounds.gpus, settings.count or len(settings.gpu_ids or ()) or 1)
    if settings.name and registration.is_registered(settings.name):
        raise FieldError("name", registration.name_is_taken(settings.name))


def ending(key: str) -> dict[str, object] | None:
    """How the hold with this id has ended. `None` while its record is yet to say."""
    if not (record := history.load(key) if key in history.ids() else None):
        return {"served": None, "reason": "it has left no record"}
    how = {"served": bool(record.started_at), "reason": record.reason or record.outcome}
    return dict(how) if record.is_over else None
