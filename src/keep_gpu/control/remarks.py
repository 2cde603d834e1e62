"""Things that a hold's owner should hear of one GPU, once."""

import os
import time
from collections.abc import Callable

from keep_gpu.control.policy import Facts, Plan
from keep_gpu.devices.base import GPU, Engine
from keep_gpu.settings import HoldSettings
from keep_gpu.status import State
from keep_gpu.system.text import plural
from keep_gpu.units import format_bytes, format_duration

# Per-process figures take a sample or two to appear, and until then any high target is capped.
_CAP_NOTICE_SECONDS = 3


class Remarks:
    def __init__(
        self, gpu: GPU, settings: HoldSettings, dedicated: bool, say: Callable[[str], None]
    ) -> None:
        self._gpu, self._settings, self._dedicated, self._say = gpu, settings, dedicated, say
        self._cap_seconds = _CAP_NOTICE_SECONDS if dedicated else 0  # a guest's cap never lifts
        self._made: set[str] = set()
        self._uncapped_at = time.monotonic()

    def on_engine(self, engine: Engine | None) -> None:
        if engine and engine.remark:
            self._once("engine", engine.remark)

    def on_plan(self, plan: Plan, facts: Facts, own_job: str | None) -> None:
        if not plan.capped:
            self._uncapped_at = time.monotonic()
        elif time.monotonic() - self._uncapped_at > self._cap_seconds:
            self._once(
                "cap",
                f"{self._gpu}: the target is not met: {plan.reason}; a lower busy threshold "
                "raises the cap",
            )
        if plan.state is State.ALLOCATING and facts.memory.attempts:
            self._once("retries", self._retries())
        if os.getpid() in facts.reading.mps_clients:
            self._once(
                "mps",
                f"{self._gpu}: this hold is a client of an MPS server, which serves one user at a "
                "time, so other users' programs may stall until it ends",
            )
        if own_job and facts.memory.held_bytes:
            name, held = self._settings.name, format_bytes(facts.memory.held_bytes)
            self._once(
                "job",
                f"{self._gpu}: {own_job} has arrived, and {held} is still held; free it with "
                f"`keep-gpu stop {name}`, work in it with `keep-gpu shell {name}`, or lend it to a "
                f"job with `keep-gpu run --hold {name} -- COMMAND`",
            )

    def _retries(self) -> str:
        settings = self._settings
        times, gap = settings.max_allocation_retries, settings.interval
        options = (
            "--interval or --max-retries"
            if self._dedicated
            else "interval or max_allocation_retries"
        )
        return (
            f"it will try {plural(times, 'more time')}, {format_duration(gap)} apart, so for up to "
            f"{format_duration(times * gap)}; a lower {options} shortens that"
        )

    def _once(self, topic: str, remark: str) -> None:
        if topic not in self._made:
            self._made.add(topic)
            self._say(remark)
