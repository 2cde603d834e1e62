"""The torch engine, for ROCm and as NVIDIA's fallback."""

import ctypes
import math
import os
import time
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from keep_gpu.errors import DeviceError, NotObtainedError
from keep_gpu.gpus.base import GPU, SEED_VALUES, Engine, Library, OutOfMemoryError
from keep_gpu.gpus.torch_loader import release_of
from keep_gpu.system.text import first_line
from keep_gpu.units import MIB

torch, _cuda = Library("torch"), Library("torch.cuda")

# A launch must be long, or launching would take a core. Rather than sweep the reservation, it
# sweeps rows that overlap within 1 MiB: ReLU twice is ReLU once, so overlaps do no harm.
_ROW = 2**16
_ROW_STRIDE = 8
_MOST_ROWS = 2**14
_LAUNCH_SECONDS = 0.0025
_MOST_LAUNCHES = 8  # so that a batch stays short even if a timing was wrong

_POLL_SECONDS = 0.001
_SMALLEST_EXACT_BYTES = 10 * MIB  # torch serves anything from 1 MiB up to this with 20 MiB


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        message = first_line(error)
        if isinstance(error, _cuda.OutOfMemoryError) or "out of memory" in message:
            raise OutOfMemoryError(message) from None
        if "busy or unavailable" in message:
            raise NotObtainedError(
                f"its compute mode admits no further context: {message}"
            ) from None
        raise DeviceError(message) from error


def _pools_work() -> bool:
    options = [os.environ.get(f"PYTORCH_{each}ALLOC_CONF", "") for each in ("", "CUDA_", "HIP_")]
    return (
        release_of(torch.__version__) >= (2, 8)
        and _cuda.get_allocator_backend() == "native"
        and "expandable_segments:True" not in "".join(options).replace(" ", "")
    )


class _Memory:
    """Tensors that go back to the driver together, where possible without the host's cache."""

    def __init__(self, gpu: GPU, sizes: list[int]) -> None:
        self._pool = _cuda.MemPool() if _pools_work() else None
        self.tensors: list[Any] = []
        try:
            with _cuda.use_mem_pool(self._pool) if self._pool else nullcontext():
                for size in sizes:
                    self.tensors.append(
                        torch.empty(size, dtype=torch.uint8, device=f"cuda:{gpu.index}")
                    )
        except BaseException:
            self.free()
            raise

    def free(self) -> None:
        self.tensors.clear()
        if self._pool:
            self._pool = None  # its destructor returns its segments
        else:
            _cuda.empty_cache()


class TorchEngine(Engine):
    name = "torch"
    closes_context = False

    def __init__(
        self, gpu: GPU, most_launches: int | None, private_stream: AbstractContextManager[int]
    ) -> None:
        """`private_stream` makes a stream in the current context, and later destroys it.

        Torch's own streams come from a small pool. The host would sooner or later get the same
        one, and capture our batches into its graph.
        """
        self._gpu = gpu
        self._most_launches = min(most_launches or _MOST_LAUNCHES, _MOST_LAUNCHES)
        self._blocks: list[_Memory] = []
        self._rows_in_flight = 0
        self._row_seconds: deque[float] = deque(maxlen=32)
        with _translated(), ExitStack() as undo:
            _cuda.set_device(gpu.index)  # the device and the stream are this thread's alone
            self.free_bytes()  # older runtimes open the context only now
            _cuda.set_stream(_cuda.ExternalStream(undo.enter_context(private_stream)))
            undo.callback(_cuda.set_stream, _cuda.default_stream())
            self._began, self._done = (_cuda.Event(enable_timing=True) for _ in range(2))
            self._scratch = _Memory(gpu, [MIB])
            self._floats().zero_()
            self._floats()[: len(SEED_VALUES)] = torch.tensor(SEED_VALUES, device="cpu")
            self._undo = undo.pop_all()

    def _floats(self) -> Any:
        return self._scratch.tensors[0].view(torch.float32)

    def free_bytes(self) -> int:
        with _translated():
            return int(_cuda.mem_get_info(self._gpu.index)[0])

    def reserve(self, size_bytes: int) -> None:
        small = size_bytes < _SMALLEST_EXACT_BYTES
        sizes = [MIB] * math.ceil(size_bytes / MIB) if small else [size_bytes]
        with _translated():
            self._blocks.append(_Memory(self._gpu, sizes))

    def free(self, keep_blocks: int = 0) -> None:
        while self._blocks[keep_blocks:]:
            self._give_back(self._blocks[-1])
            self._blocks.pop()

    def _give_back(self, memory: _Memory) -> None:
        try:
            self.free_bytes()
            with _translated():
                self._finish()  # sleeps, where the free itself would spin
                memory.free()
        except DeviceError:
            # On a lost GPU, a pool's destructor aborts the whole process. So it must never run.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
            raise

    def work(self, seconds: float) -> float:
        with _translated():
            self._finish()
            while len(self._row_seconds) < 3:  # the first launches are slow: they load the kernel
                self._launch(launches=1, rows=256)
                self._finish()
            # Other processes' time slices stretch a batch, so the fast ones show our own cost.
            row_seconds = sorted(self._row_seconds)[len(self._row_seconds) // 8]
            rows_wanted = seconds / row_seconds
            longest = min(_MOST_ROWS, _LAUNCH_SECONDS / row_seconds)
            launches = math.ceil(rows_wanted / longest)
            rows = math.ceil(rows_wanted / launches)
            launches = min(launches, self._most_launches)
            self._launch(launches, rows)
            return launches * rows * row_seconds

    def _launch(self, launches: int, rows: int) -> None:
        window = self._floats().as_strided((rows, _ROW), (_ROW_STRIDE, 1))
        self._began.record()
        for _ in range(launches):
            window.relu_()
        self._done.record()
        self._rows_in_flight = launches * rows

    def _finish(self) -> None:
        if self._rows_in_flight:
            while not self._done.query():  # HIP spins even in a wait that is meant to block
                time.sleep(_POLL_SECONDS)
            milliseconds = max(self._began.elapsed_time(self._done), 0.001)
            self._row_seconds.append(milliseconds / 1000 / self._rows_in_flight)
            self._rows_in_flight = 0

    def values(self) -> list[float]:
        with _translated():
            self._finish()
            return list(self._floats()[: len(SEED_VALUES)].tolist())

    def close(self) -> None:
        self.free()
        self._give_back(self._scratch)
        self._undo.close()
