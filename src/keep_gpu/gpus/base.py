"""What every vendor and engine provides. Their libraries' errors and sentinels never get out."""

import functools
import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Flag, auto
from typing import Any, ClassVar, NamedTuple

from keep_gpu.errors import DeviceError
from keep_gpu.options import HoldSettings, MaskStyle
from keep_gpu.units import MIB

# The memory that a process's context takes. The driver engine's opens at the usual size and shrinks
# to 254 MiB on an H100, which is more than an idle card shows. Torch's has 616 MiB.
SMALLEST_CONTEXT_BYTES = 200 * MIB
CONTEXT_BYTES = 520 * MIB
LARGEST_CONTEXT_BYTES = 1536 * MIB

HOLD_VARIABLE = "KEEP_GPU_HOLD"  # goes with a mask, and names the hold that it leads to


@dataclass(frozen=True)
class GPU:
    """One visible GPU. `index` is PyTorch's ordinal in this process's environment."""

    index: int
    uuid: str
    name: str
    total_bytes: int  # what processes can allocate: the driver's own reserve is left out
    pci_address: str | None = None
    integrated: bool = False
    exclusive: bool = False  # it takes one context only
    simulated: bool = False
    error: str | None = None  # why the driver could not describe it
    shown_as: str | None = None  # its number in messages, if their reader counts otherwise

    @property
    def number(self) -> str:
        return self.shown_as or str(self.index)

    def __str__(self) -> str:
        return f"simulated GPU {self.number}" if self.simulated else f"GPU {self.number}"


class GPUProcess(NamedTuple):
    pid: int
    used_bytes: int | None


class Detail(Flag):
    """What a reading must include. Each costs CPU time, so a reader may leave the rest out."""

    UTILIZATION = auto()
    MEMORY = auto()
    PROCESSES = auto()
    SHARES = auto()  # utilization by process
    GRAPHICS = auto()
    POWER = auto()  # and energy
    SAMPLE_PERIOD = auto()

    BASIC = UTILIZATION | MEMORY | PROCESSES
    FULL = BASIC | GRAPHICS | POWER
    ALL = FULL | SHARES


class Reading(NamedTuple):
    """What the telemetry says of one GPU. Unknown is `None`, never 0."""

    utilization: float | None = None
    free_bytes: int | None = None
    processes: tuple[GPUProcess, ...] | None = None
    machine_pids: tuple[int, ...] | None = None  # on any GPU, where there is no list for each
    shares: Mapping[int, float] | None = None
    graphics: tuple[GPUProcess, ...] = ()  # also desktops and MPS servers; none occupies the GPU
    mps_clients: frozenset[int] = frozenset()
    watts: float | None = None
    joules: float | None = None  # a counter, since the driver was loaded
    sample_seconds: float | None = None  # how often the card samples its utilization
    error: str | None = None
    lost: bool = False

    @property
    def pids(self) -> set[int]:
        return {process.pid for process in self.processes or ()}

    @property
    def is_blind(self) -> bool:
        """Whether it has neither of the two figures that could show a process."""
        return self.processes is None and self.free_bytes is None

    @property
    def shows_one_process(self) -> bool:
        """For a reader with a context on the GPU, whether it is alone. Pids need not match."""
        return len(self.pids or set(self.machine_pids or ())) == 1

    def bytes_of(self, pid: int) -> int | None:
        sizes = [each.used_bytes or 0 for each in self.processes or () if each.pid == pid]
        return sum(sizes) or None  # some drivers list 0 for what they cannot tell


Reader = Callable[[Detail], Reading]


class Library:
    """A vendor's Python module, imported at first use, so that ours can be loaded without it."""

    def __init__(self, name: str) -> None:
        self._module = functools.cache(lambda: importlib.import_module(name))

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._module(), attribute)


class OutOfMemoryError(DeviceError):
    """An engine's allocation, or its context, did not fit."""


class Engine(ABC):
    """A context on one GPU. The thread that makes an engine is the only one to call it."""

    name: ClassVar[str]
    closes_context: ClassVar[bool] = True
    times_its_batches: ClassVar[bool] = False  # a batch lasts as long as `work` was asked for
    remark: str | None = None  # what the hold's owner should know of how it was opened

    @abstractmethod
    def free_bytes(self) -> int:
        """Free memory as the driver sees it. Raises `DeviceError` if the GPU is lost."""

    @abstractmethod
    def reserve(self, size_bytes: int) -> None:
        """Take one more block of this size, or take none and raise `OutOfMemoryError`."""

    @abstractmethod
    def free(self, keep_blocks: int = 0) -> None:
        """Give back the blocks, except for this many of the oldest. Batches can still run."""

    @abstractmethod
    def work(self, seconds: float) -> float:
        """Once the last batch is done, start one of about this length, and return its length."""

    @abstractmethod
    def values(self) -> list[float]:
        """The first values that batches work on. They start as `SEED_VALUES`."""

    @abstractmethod
    def close(self) -> None:
        """Give back everything that can be given back."""


SEED_VALUES = [float(number) for number in range(-16, 16)]  # one for each thread of a warp


class Backend(ABC):
    """One vendor's GPUs. Nothing but `open_engine` opens a context."""

    vendor: ClassVar[str]
    engines: ClassVar[tuple[str, ...]]
    device: ClassVar[str | None] = None  # what a process opens when it starts the driver

    @abstractmethod
    def gpus(self) -> list[GPU]:
        """The visible GPUs, of which there is at least one."""

    @abstractmethod
    def reader(self, gpu: GPU) -> Reader:
        """A function that reads this GPU. It may hang, so a `Monitor` calls it."""

    @abstractmethod
    def open_engine(self, gpu: GPU, settings: HoldSettings) -> Engine: ...

    @abstractmethod
    def mask(self, gpus: Sequence[GPU], style: MaskStyle = "numbers") -> dict[str, str | None]:
        """The variables under which a child process sees exactly these GPUs, in this order.

        `None` unsets one. Numbers are the default, as some launchers take nothing else.
        """

    @abstractmethod
    def versions(self) -> dict[str, str | None]: ...

    def start_driver(self) -> None:
        """Call this before a user's program works on the GPUs, or holds them itself.

        Until then it has joined no MPS server, which may number the GPUs otherwise for it.
        """
        return

    def hidden_gpus(self) -> list[GPU]:
        """The known GPUs that this process's mask hides. They can be read, but not held."""
        return []

    def advice(self) -> list[str]:
        """What the machine's admin could do to make holds cheaper."""
        return []
