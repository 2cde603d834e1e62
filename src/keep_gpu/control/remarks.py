"""Things that a hold's owner should hear, once."""

import logging
import time

from keep_gpu.control.controller import GPUController
from keep_gpu.control.policy import Facts, Plan
from keep_gpu.units import format_bytes

log = logging.getLogger(__name__)

# Per-process figures take a sample or two to appear, and until then any high target is capped.
_CAP_NOTICE_SECONDS = 3


class Remarks:
    def __init__(self, station: GPUController) -> None:
        self._station = station
        self._made: set[str] = set()
        self._uncapped_at = time.monotonic()

    def make(self, plan: Plan, facts: Facts, own_job: str | None) -> None:
        if not plan.capped:
            self._uncapped_at = time.monotonic()
        elif time.monotonic() - self._uncapped_at > _CAP_NOTICE_SECONDS * self._station.dedicated:
            self._once(
                "cap",
                f"the target is not met: {plan.reason}; a lower busy threshold raises the cap",
            )
        if own_job and facts.memory.held_bytes:
            name = self._station.hold_name
            self._once(
                "job",
                f"{own_job} has arrived, and {format_bytes(facts.memory.held_bytes)} is still "
                f"held; free it with `keep-gpu stop {name}`, or hand it to a job with "
                f"`keep-gpu run --hold {name} -- COMMAND`",
            )

    def _once(self, topic: str, remark: str) -> None:
        if topic not in self._made:
            self._made.add(topic)
            log.warning("%s: %s", self._station.gpu, remark)
