"""The featherweight engine: a context of its own on an NVIDIA GPU, without torch."""

import ctypes
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from ctypes import c_float, c_size_t, c_uint64, c_void_p
from pathlib import Path

from keep_gpu.errors import NotObtainedError
from keep_gpu.gpus.base import GPU, SEED_VALUES, Engine, OutOfMemoryError
from keep_gpu.gpus.nvidia import cuda_driver as cu

PTX_PATH = Path(__file__).with_name("relu.ptx")
PTX = PTX_PATH.read_bytes()  # now, as the install may have changed by a waiter's turn

_Values = c_float * len(SEED_VALUES)


@contextmanager
def _refusals() -> Iterator[None]:
    """Tell the driver's refusals from its failures."""
    try:
        yield
    except cu.DriverError as error:
        if error.status == cu.Status.OUT_OF_MEMORY:
            raise OutOfMemoryError(str(error)) from None
        if error.status == cu.Status.DEVICE_UNAVAILABLE:
            raise NotObtainedError(f"its compute mode admits no further context: {error}") from None
        raise


class DriverEngine(Engine):
    name = "driver"
    times_its_batches = True

    def __init__(self, gpu: GPU) -> None:
        self._blocks: list[int] = []
        self._undo = ExitStack()
        cu.relax_capture_mode()
        try:
            with _refusals():
                self._open_context(gpu)
                self._prepare_kernel()
        except BaseException:
            self.close()
            raise

    def _open_context(self, gpu: GPU) -> None:
        device = cu.get("cuDeviceGet", gpu.index)
        if gpu.exclusive:  # the one context that the card allows must also serve the host's torch
            context = cu.get("cuDevicePrimaryCtxRetain", device)
            self._undo.callback(cu.call, "cuDevicePrimaryCtxRelease_v2", device)
            cu.call("cuCtxSetCurrent", context)
            self._at_close("cuCtxSetCurrent", None)
        else:
            context = cu.get("cuCtxCreate_v2", cu.CONTEXT_BLOCKING_SYNC, device)
            self._undo.callback(cu.call, "cuCtxDestroy_v2", context)
            # Half of a context is room for what our kernel never uses.
            for limit in (cu.LIMIT_STACK, cu.LIMIT_PRINTF_FIFO, cu.LIMIT_MALLOC_HEAP):
                with suppress(cu.DriverError):
                    cu.call("cuCtxSetLimit", limit, 0)

    def _prepare_kernel(self) -> None:
        module = cu.get("cuModuleLoadData", PTX)
        self._at_close("cuModuleUnload", module)
        self._kernel = cu.get("cuModuleGetFunction", module, b"keep_gpu_relu")
        self._values = c_uint64(cu.get("cuMemAlloc_v2", ctypes.sizeof(_Values)))
        self._at_close("cuMemFree_v2", self._values)
        self._stream = cu.get("cuStreamCreate", cu.STREAM_NON_BLOCKING)
        self._at_close("cuStreamDestroy_v2", self._stream)
        self._done = cu.get("cuEventCreate", cu.EVENT_BLOCKING_SYNC | cu.EVENT_DISABLE_TIMING)
        self._at_close("cuEventDestroy_v2", self._done)
        cu.call("cuMemcpyHtoD_v2", self._values, _Values(*SEED_VALUES), ctypes.sizeof(_Values))
        self._nanoseconds = c_uint64()
        self._parameters = (c_void_p * 2)(*map(ctypes.addressof, (self._values, self._nanoseconds)))

    def _at_close(self, name: str, handle: object) -> None:
        """Undo a step at `close`. If the context is broken this fails, but closing it frees all."""

        def undo() -> None:
            with suppress(cu.DriverError):
                cu.call(name, handle)

        self._undo.callback(undo)

    def free_bytes(self) -> int:
        return cu.get("cuMemGetInfo_v2", c_size_t())

    def reserve(self, size_bytes: int) -> None:
        with _refusals():
            self._blocks.append(cu.get("cuMemAlloc_v2", size_bytes))

    def free(self, keep_blocks: int = 0) -> None:
        if self._blocks[keep_blocks:]:
            cu.call("cuEventSynchronize", self._done)  # sleeps, where the free itself might spin
        while self._blocks[keep_blocks:]:
            cu.call("cuMemFree_v2", self._blocks[-1])
            self._blocks.pop()

    def work(self, seconds: float) -> float:
        cu.call("cuEventSynchronize", self._done)
        self._nanoseconds.value = int(seconds * 1e9)
        shape = (1, 1, 1, len(SEED_VALUES), 1, 1)
        cu.call("cuLaunchKernel", self._kernel, *shape, 0, self._stream, self._parameters, None)
        cu.call("cuEventRecord", self._done, self._stream)
        return seconds

    def values(self) -> list[float]:
        cu.call("cuEventSynchronize", self._done)
        copy = _Values()
        cu.call("cuMemcpyDtoH_v2", copy, self._values, ctypes.sizeof(copy))
        return list(copy)

    def close(self) -> None:
        with self._undo:
            self.free()
