"""One GPU's context and memory: open, reserve, resize, free, close, and say what was missing."""

import time
from contextlib import suppress
from itertools import accumulate

from keep_gpu.controller.policy import Memory
from keep_gpu.errors import NeverFitsError, NotObtainedError, SettingsError
from keep_gpu.gpus.base import (
    CONTEXT_BYTES,
    GPU,
    LARGEST_CONTEXT_BYTES,
    Backend,
    Engine,
    OutOfMemoryError,
    Reading,
)
from keep_gpu.options import HoldSettings
from keep_gpu.units import ALL_MARGIN_BYTES, GIB, MIB, Size, format_bytes

NOT_ALL_OF_THE_SYSTEM = "its memory is the system's own, so 'all' is refused; give a size"

_BLOCK_BYTES = GIB  # so that freeing a part opens hardly more than that part to others
_AMPLE_BYTES = 4 * GIB  # with less free, even our context could make the owner's work fail
_LEAST_STEP_BYTES = 256 * MIB  # beside a job, what is free changes a little all the time


def check_fit(gpu: GPU, wanted: Size, context_bytes: int = 0) -> None:
    """Refuse a size that this card could not hold even if it were empty."""
    size = wanted.on(gpu.total_bytes, free_bytes=0)
    if (shortfall := size + context_bytes - gpu.total_bytes) > 0:
        room = format_bytes(gpu.total_bytes)
        if context_bytes:
            room += f", of which a context takes {format_bytes(context_bytes)}"
        raise NeverFitsError(
            f"{format_bytes(size)} can never fit: the card has {room}\nAsk for less, or for 'all'.",
            shortfall,
        )


class Reservation:
    def __init__(self, backend: Backend, gpu: GPU, settings: HoldSettings) -> None:
        self._backend, self._gpu, self._settings = backend, gpu, settings
        self.engine: Engine | None = None
        self.memory = Memory()
        self.stranded = False  # freeing failed, and no context could take the memory along
        self._size, self._lent_bytes = settings.vram_to_keep, 0.0
        self._blocks: list[int] = []  # the engine's, oldest first
        self._all_bytes: int | None = None  # what `all` came to, until it is next freed
        # The least that `all` settles for. It is taken back only once half of it is free again.
        self._least_bytes = MIB
        self.last_all_bytes: int | None = None  # likewise, but known while it is lent
        self._is_unified = False  # with the system's memory
        self.closes_context = True  # as the last engine does
        self.context_bytes = 0  # estimated from what was free before and after it opened

    @property
    def open_context_bytes(self) -> int | None:
        """0 while it is closed, and `None` if it could not be measured."""
        is_open = self.memory.context_open or (self.memory.ever_held and not self.closes_context)
        return min(self.context_bytes, LARGEST_CONTEXT_BYTES) or None if is_open else 0

    def want(self, size: Size, lent_bytes: float) -> None:
        """Set the aim of the next attempts: this size, less what is lent."""
        if size != self._size:
            self._all_bytes, self._least_bytes = None, MIB
        self._size, self._lent_bytes, total = size, lent_bytes, self._gpu.total_bytes
        whole = self._all_bytes or size.on(total, free_bytes=total - self.context_bytes)
        if (wanted := int(max(0, whole - lent_bytes))) != self.memory.wanted_bytes:
            self.memory = self.memory._replace(wanted_bytes=wanted)
            if self.memory.ever_held:  # earlier attempts say nothing about the new amount
                self._note_blocks()

    def attempt(self, reading: Reading, borrowers_bytes: int, no_growth: str | None) -> None:
        """Try once. Only a lack of memory is recorded as worth another try; the rest raises.

        `borrowers_bytes` is what they use of their part. `no_growth` is why to take no more.
        """
        if not (engine := self._engine_for_attempt(reading)):
            return
        wanted, held = self.memory.wanted_bytes, self.memory.held_bytes
        # Whatever else is on the card must come out of our part, and not out of the borrowers'.
        room = int(held + engine.free_bytes() - max(0, self._lent_bytes - borrowers_bytes))
        measures_all = self._size.kind == "all" and self._all_bytes is None
        if measures_all:
            least = int(max(MIB, self._least_bytes - self._lent_bytes))
            wanted = max(least, min(wanted, room - ALL_MARGIN_BYTES))
            room -= ALL_MARGIN_BYTES
        size = min(wanted, held) if no_growth else wanted
        if self._lent_bytes and room < size:
            size = held if abs(room - held) < _LEAST_STEP_BYTES else max(0, room)
        elif measures_all and room < size:
            size = held
        try:
            self._resize(engine, size)
        except OutOfMemoryError:
            if not self.memory.ever_held:
                check_fit(self._gpu, self._size, min(self.context_bytes, LARGEST_CONTEXT_BYTES))
            room = engine.free_bytes() + self.memory.held_bytes
        if self.memory.held_bytes == wanted:
            self.memory = Memory(True, wanted, wanted, ever_held=True, has_tried=True)
            if measures_all:
                self.last_all_bytes = self._all_bytes = int(wanted + self._lent_bytes)
                self._least_bytes = max(self._least_bytes, self._all_bytes // 2)
        elif no_growth:
            self._fail(f"it could make {no_growth} fail")
        else:
            self._fall_short(wanted, max(0, room))

    def _engine_for_attempt(self, reading: Reading) -> Engine | None:
        """`None` if the attempt has failed already."""
        gpu, memory, takes_all = self._gpu, self.memory, self._size.kind == "all"
        if not memory.ever_held:  # later readings may leave the memory out
            self._is_unified = gpu.integrated or (reading.free_bytes is None and not reading.error)
        try:
            if takes_all and self._is_unified and memory.wanted_bytes > memory.held_bytes:
                raise SettingsError(NOT_ALL_OF_THE_SYSTEM)
            return self.engine or self._open(reading)
        except OutOfMemoryError:
            # Not even the context fits, so it is missing too.
            size = MIB if takes_all else memory.wanted_bytes
            self._fall_short(size, reading.free_bytes, CONTEXT_BYTES)
        except (NotObtainedError, SettingsError) as error:
            if not memory.ever_held:
                raise
            self._fail(str(error))
        return None

    def _resize(self, engine: Engine, size: int) -> None:
        """Grow by all that is missing or by nothing. Shrinking frees the newest blocks."""
        self._keep(engine, len([total for total in accumulate(self._blocks) if total <= size]))
        before = len(self._blocks)
        try:
            while missing := size - sum(self._blocks):
                block = missing % _BLOCK_BYTES or _BLOCK_BYTES  # the odd one first, to go last
                engine.reserve(block)
                self._blocks.append(block)
        except OutOfMemoryError:
            self._keep(engine, before)
            raise
        self.memory = self.memory._replace(held_bytes=size)

    def _keep(self, engine: Engine, blocks: int) -> None:
        engine.free(blocks)
        del self._blocks[blocks:]
        self.memory = self.memory._replace(held_bytes=sum(self._blocks))

    def _note_blocks(self) -> None:
        memory, held = self.memory, sum(self._blocks)
        self.memory = Memory(self.engine is not None, held, memory.wanted_bytes, memory.ever_held)

    def begin_lent(self, reading: Reading) -> None:
        if (reading.free_bytes or 0) >= _AMPLE_BYTES and not self.engine:
            self.show_presence(reading)
        self.memory = self.memory._replace(ever_held=True)
        self._note_blocks()

    def show_presence(self, reading: Reading) -> None:
        """Open only the context, unless somebody has come meanwhile and left no room for it."""
        with suppress(OutOfMemoryError, NotObtainedError):
            self._open(reading)

    def _open(self, reading: Reading) -> Engine:
        self.engine = self._backend.open_engine(self._gpu, self._settings)
        self.closes_context = self.engine.closes_context
        self.memory = self.memory._replace(context_open=True)
        if reading.free_bytes is not None:
            taken = reading.free_bytes - self.engine.free_bytes()
            if self.engine.name == "driver":  # any more is somebody else's, who came meanwhile
                taken = min(taken, 2 * CONTEXT_BYTES)
            self.context_bytes = max(self.context_bytes, taken)
        return self.engine

    def _fall_short(self, size: int, free: int | None, context: int = 0) -> None:
        shortfall = None
        if free is None:
            problem = f"not even a context fits, let alone {format_bytes(size)}"
        elif size + context <= free:
            problem = f"{format_bytes(size)} was refused although {format_bytes(free)} is free"
        else:
            shortfall = size + context - free
            asked = f"{format_bytes(size)} and a context" if context else format_bytes(size)
            problem = f"{format_bytes(shortfall)} short ({asked} wanted, {format_bytes(free)} free)"
        self._fail(problem, shortfall)

    def _fail(self, problem: str, shortfall: int | None = None) -> None:
        self.memory = self.memory._replace(
            attempts=self.memory.attempts + 1,
            attempted_at=time.monotonic(),
            shortfall_bytes=shortfall,
            problem=problem,
            has_tried=True,
        )

    def free(self) -> None:
        if self.engine:
            self.engine.free()
        self._blocks, self._all_bytes = [], None
        self._note_blocks()

    def close(self) -> None:
        engine, self.engine = self.engine, None
        if engine:
            self.stranded = not engine.closes_context  # stays so if closing raises
            engine.close()
            self.stranded = False
        self.free()
