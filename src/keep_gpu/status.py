"""What a hold and its GPUs are doing, as the records that the CLI, page and API all show."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import NamedTuple

from keep_gpu.system.text import ordinal, plural, printable, program_of
from keep_gpu.units import Timestamp, format_bytes, format_duration, parse_time

_LONGEST_NOTICE_SECONDS = 300
LONGEST_TEXT = 1000  # of a command or a reason in a status. A longer one ends in "..."
UNRESPONSIVE = "unresponsive"  # in place of a state, when there is no word from a hold or a GPU
OTHER_VERSION = "other version"  # likewise, when its word cannot be read


def name_in(any_id: str) -> str:
    """Every hold and job has an id from birth: a time, a random part, and its name."""
    return any_id.split("-", 2)[-1]


def mark_of(any_id: str) -> str:
    """The part of an id before the name, which is unique and short."""
    return any_id.removesuffix(f"-{name_in(any_id)}")


class Phase(str, Enum):
    """Where a hold is in its life. `hold.lifecycle` has the transitions."""

    LOOKING = "looking"
    QUEUED = "queued"
    ALLOCATING = "allocating"
    HOLDING = "holding"
    LENT = "lent"
    DRAINING = "draining"  # ended while lent: it lends no more, and stops when its jobs have
    STOPPING = "stopping"
    ENDED = "ended"

    def __str__(self) -> str:
        return self.value


class Cause(str, Enum):
    """Why a hold ends."""

    EXPIRED = "expired"
    IDLE = "idle"
    STOPPED = "stopped"  # by `keep-gpu stop`
    SIGNAL = "signal"
    RELEASED = "released"  # by the program or the job that it was for
    NOT_OBTAINED = "not_obtained"
    FAILED = "failed"


_SIGNALS = {"SIGINT": "Ctrl-C", "SIGHUP": "a closed terminal"}


def how_it_ended(cause: str | None, reason: str | None) -> str:
    """What follows a hold's name in a sentence. `reason` is the detail that goes with the cause."""
    match cause:
        case Cause.EXPIRED:
            return "has expired"
        case Cause.IDLE:
            return "has ended for lack of use"
        case Cause.STOPPED:
            return f"was {reason or 'stopped'}"
        case Cause.SIGNAL:
            name = (reason or "a signal").removeprefix("received ")
            return f"was ended by {_SIGNALS.get(name, name)}"
        case Cause.NOT_OBTAINED:
            return reason if reason and reason.startswith("gave up") else f"got no GPUs: {reason}"
        case Cause.FAILED:
            return f"has failed: {reason}"
    return "has ended"


def is_deliberate(cause: str | None) -> bool:
    """Whether somebody has ended the hold, and so has no wish that its waiting jobs run."""
    return cause in (Cause.STOPPED, Cause.SIGNAL, "lost")  # as its record reads after a KILL


class LoanKind(str, Enum):
    """What a hold's memory is lent to. `hold.loans` has the rules for each."""

    JOB = "job"
    BORROW = "borrow"  # a `borrow()` block in another program
    BLOCK = "block"  # a `released()` block in the hold's own program
    SHELL = "shell"  # `shell` or `env`, with a need or where arrivals cannot be seen


class LoanPhase(str, Enum):
    """Where a loan is in its life. `hold.loans` has the transitions."""

    WAITING = "waiting"
    FREEING = "freeing"
    CHECKING = "checking"  # the memory is free; is the borrower still there to take it?
    GRANTED = "granted"
    RUNNING = "running"
    LINGERING = "lingering"  # the job's runner has finished or gone, but processes may remain
    OVER = "over"


class State(str, Enum):
    """What one GPU of a hold is doing."""

    WAITING = "waiting"
    ALLOCATING = "allocating"
    WORKING = "working"
    RESTING = "resting"
    YIELDED = "yielded"
    FAILED = "failed"
    RELEASED = "released"

    def __str__(self) -> str:
        return self.value

    @property
    def holds_memory(self) -> bool:
        return self in (State.WORKING, State.RESTING)

    @property
    def ended(self) -> bool:
        return self in (State.FAILED, State.RELEASED)


@dataclass(frozen=True, kw_only=True)
class GPUStatus:
    """A snapshot of one GPU of a hold. Utilizations are in percent, and unknown is `None`."""

    index: int
    uuid: str
    state: State
    reason: str
    held_bytes: int = 0
    engine: str | None = None
    attempts: int = 0  # allocations that have failed in a row
    shortfall_bytes: int | None = None
    own_utilization: float = 0.0
    other_utilization: float | None = None
    simulated: bool = False


@dataclass(frozen=True, kw_only=True)
class OtherUser:
    """Somebody else, whose processes have come to a GPU since the hold got it."""

    uid: int
    user: str | None = None
    used_bytes: int | None = None


@dataclass(frozen=True, kw_only=True)
class HeldGPU:
    """A `GPUStatus` as any process on the machine sees it, and so with more that may be unknown."""

    index: int | None = None  # as the viewer counts; None if their mask hides it
    uuid: str = "unknown"
    state: str = "unknown"  # a `State`, or unresponsive
    reason: str | None = None
    held_bytes: int | None = None
    engine: str | None = None
    attempts: int | None = None
    shortfall_bytes: int | None = None
    own_utilization: float | None = None
    other_utilization: float | None = None
    promised_bytes: int | None = None  # its size, or the needs that it has lent, allocated or not
    context_bytes: int | None = None  # what the hold takes besides its reservation; 0 if closed
    used_by_program: bool | None = None  # by the program that the hold lives in
    simulated: bool = False
    other_users: tuple[OtherUser, ...] = ()
    taken: bool = False  # by them: neither the hold's memory nor its owner's work is there
    leaving: bool = False  # a resize gives it back once its jobs have ended
    idle_since: Timestamp | None = None  # without its owner's work or a job's loan
    expects_owner: bool = False  # it has a shell, or is lent whole: a container is its owner's
    gives_way: bool = False  # it has been so for long enough to pass to a waiter

    @property
    def taken_notice(self) -> str | None:
        """What to tell the owner, if another user has come to it."""
        if not self.other_users:
            return None
        users = " and ".join(
            printable(each.user or f"uid {each.uid}")
            + (f" ({format_bytes(each.used_bytes)})" if each.used_bytes else "")
            for each in self.other_users
        )
        how = "is taken by" if self.taken else "is shared with"
        return f"GPU {self.uuid if self.index is None else self.index} {how} {users}"


@dataclass(frozen=True, kw_only=True)
class LoanStatus:
    """A loan that has its GPUs."""

    id: int
    kind: LoanKind
    phase: LoanPhase
    pid: int | None = None  # the borrower's
    command: str | None = None
    uuids: tuple[str, ...] = ()
    need_bytes: int | None = None  # of each GPU. None: all of it


@dataclass(frozen=True)
class StrayProgram:
    """One from a hold's shell or notebook, on a GPU that is not the hold's."""

    pid: int
    uuid: str
    words: str = field(compare=False)


@dataclass(frozen=True)
class Asked:
    """What a waiter has asked for."""

    count: int | None = None  # of GPUs. None: all that it can have
    size: str | None = None  # of each, as it was typed
    seconds: float | None = None  # the hold's duration, or the job's timeout
    is_choosy: bool = False  # a job that has named some of its hold's GPUs
    over_limit: bool = False  # it waits for its user's other holds to end

    def words(self, among: Sequence[str] = ()) -> str:
        """`among` has the numbers of the GPUs that would do, unless any would."""
        gpus = plural(self.count, "GPU") if self.count else "all GPUs"
        if among:
            some = f"{self.count} of " if self.count and self.count < len(among) else ""
            gpus = f"{some}GPU {','.join(among)}"
        time = format_duration(self.seconds) if self.seconds else None
        return ", ".join(filter(None, [gpus, self.size, time, "over its limit" * self.over_limit]))


class Notice(NamedTuple):
    fact: object  # it is news again when this changes, and not when only its words do
    text: str


def notice_after(seconds: float) -> float:
    """How far into this much time its owner is warned of its end."""
    return seconds - min(_LONGEST_NOTICE_SECONDS, seconds / 2)


@dataclass(frozen=True, kw_only=True)
class HoldStatus:
    """A snapshot of a hold. A waiting one lists every GPU that it could take."""

    name: str = ""
    pid: int | None = None
    uid: int | None = None
    user: str | None = None
    state: str = UNRESPONSIVE  # derived from the phase, for scripts
    phase: Phase | None = None  # None: it did not answer, or is of another version
    reason: str | None = None  # why it waits or is ending. It numbers no GPU, as viewers differ
    note: str | None = None
    command: str | None = None
    started_at: Timestamp | None = None
    held_since: Timestamp | None = None
    expires_at: Timestamp | None = None
    queue_position: int | None = None  # from 1, among those who wait for the same GPUs
    for_job: bool = False  # made by `run`, and ends with its job
    borrows_from: str | None = None  # for a job on a hold, that hold's name
    need_bytes: int | None = None  # of each GPU, for a job that takes only a part
    waiting_pids: tuple[int, ...] = ()  # of the jobs that wait to borrow from it, in order
    simulated: bool = False
    gpus: tuple[HeldGPU, ...] = ()
    version: str | None = None  # of its keep-gpu
    loans: tuple[LoanStatus, ...] = ()
    id: str | None = None  # None: it did not answer
    waiting_jobs: int = 0  # on a hold, or left by it once it ends; or behind a job in its line
    why_jobs_wait: str | None = None  # on a hold
    ends_when_done: bool = False
    growing_since: Timestamp | None = None  # it has GPUs, and has queued for more
    cause: str | None = None  # a `Cause`, once it is ending
    growth_error: str | None = None  # why that has failed, until the next resize
    due_stop: str | None = None  # who will have stopped it at `expires_at`, and why
    asked: Asked | None = None  # while it waits
    timeout_at: Timestamp | None = None  # of a job that runs
    idle_at: Timestamp | None = None  # when its idle timeout ends it, while it is unused
    strays: tuple[StrayProgram, ...] = ()  # of the last few seconds
    wanted_by: tuple[str, ...] = ()  # other users, who wait for a GPU that it keeps idle

    def __post_init__(self) -> None:
        object.__setattr__(self, "state", self._state())

    def _state(self) -> str:
        if self.phase is None:
            return UNRESPONSIVE
        if self.phase is Phase.ENDED:
            return "ended"
        if self.has_gpus or (self.held_since and self.phase is not Phase.QUEUED):
            return "running" if self.command and self.phase is not Phase.HOLDING else "holding"
        return "allocating" if self.phase in (Phase.LOOKING, Phase.ALLOCATING) else "waiting"

    @property
    def key(self) -> str:
        """Tells this use of the name from any other."""
        return self.id or f"{self.name}@{self.pid}"

    @property
    def is_of_other_version(self) -> bool:
        """Then nothing that it says is read, except its version."""
        return self.phase is None and self.version is not None

    @property
    def has_gpus(self) -> bool:
        """Whether the hold has got its GPUs, even if they are lent just now."""
        return self.phase in (Phase.HOLDING, Phase.LENT, Phase.DRAINING)

    @property
    def is_lent(self) -> bool:
        """Whether the hold's memory is lent or, for a job, whether it is running."""
        return self.phase in (Phase.LENT, Phase.DRAINING)

    @property
    def is_ending(self) -> bool:
        return self.phase in (Phase.DRAINING, Phase.STOPPING, Phase.ENDED)

    @property
    def latest_end(self) -> Timestamp | None:
        """A hold outlasts its expiry for a block, or for a job that starts just before it."""
        if self.for_job:
            return self.timeout_at
        blocks = self.is_lent and any(loan.kind is not LoanKind.JOB for loan in self.loans)
        return None if blocks or self.waiting_jobs else self.expires_at

    @property
    def is_waiting(self) -> bool:
        return self.phase is Phase.QUEUED or self.growing_since is not None

    @property
    def has_given_way(self) -> bool:
        """Whether some of its GPUs are with a waiter, until it has them back."""
        away = (gpu.state == State.WAITING or (gpu.leaving and gpu.gives_way) for gpu in self.gpus)
        return bool(self.held_since) and any(away)

    @property
    def usable_gpus(self) -> tuple[HeldGPU, ...]:
        """Those that new work may go to."""
        out = (State.WAITING, State.ALLOCATING, State.FAILED, State.RELEASED)
        return tuple(gpu for gpu in self.gpus if gpu.state not in out and not gpu.leaving)

    @property
    def trouble(self) -> str | None:
        """Why its GPUs are less than its owner has asked for, as a clause."""
        taken = "; ".join(filter(None, (gpu.taken_notice for gpu in self.gpus)))
        return taken or (self.growth_error and f"it cannot grow: {self.growth_error}")

    @property
    def notices(self) -> dict[str, Notice]:
        """What whoever works in the hold should know now, by a GPU's UUID, `wanted` or `end`."""
        notices = {
            gpu.uuid: Notice(
                frozenset(each.uid for each in gpu.other_users), f"{self.label}: {gpu.taken_notice}"
            )
            for gpu in self.gpus
            if gpu.other_users
        }
        if self.wanted_by:
            notices["wanted"] = Notice(self.wanted_by, self.wanted_words)
        if self.phase is Phase.DRAINING:
            notices["end"] = Notice("draining", self.draining_words)
        elif self.held_since and self.expires_at:
            began, ends, now = parse_time(self.held_since), parse_time(self.expires_at), time.time()
            if (soon := now >= began + notice_after(ends - began)) or self.due_stop:
                notices["end"] = Notice((soon, self.due_stop), self.expiry_words(ends - now))
        return notices

    @property
    def wanted_words(self) -> str:
        who = printable(" and ".join(self.wanted_by)) + (
            " wait" if self.wanted_by[1:] else " waits"
        )
        fewer = len(self.usable_gpus) - 1
        command = f"resize {self.name} --count {fewer}" if fewer else f"stop {self.name}"
        return (
            f"{who} for a GPU that {self.label} keeps idle; give one back with `keep-gpu {command}`"
        )

    def expiry_words(self, seconds_left: float) -> str:
        left, jobs = format_duration(seconds_left), plural(self.waiting_jobs, "job")
        waiting = f", with {jobs} still waiting" if self.waiting_jobs else ""
        if self.due_stop:
            return f"in {left}, {self.label} will be {self.due_stop}{waiting}"
        advice = f"add time with `keep-gpu extend {self.name} 2h`"
        return f"{self.label} ends in {left}{waiting}; {advice}"

    @property
    def ending_words(self) -> str:
        return f"{self.label} {how_it_ended(self.cause, self.reason)}"

    @property
    def draining_words(self) -> str:
        return f"{self.ending_words}, and ends when the work on it does"

    def queued_words(self, place: int | None, reason: str = "") -> str:
        where = f" on {self.borrows_from}" if self.borrows_from else ""
        text = f"{self.name} is queued{where}" + (f", in {ordinal(place)} place" if place else "")
        return f"{text}: {reason}." if reason else f"{text}."

    def numbered(self, numbers: Mapping[str, int]) -> "HoldStatus":
        """With its GPUs as some program counts them. `numbers` are by UUID."""
        gpus = tuple(replace(gpu, index=numbers.get(gpu.uuid)) for gpu in self.gpus)
        return replace(self, gpus=gpus)

    def public(self) -> "HoldStatus":
        """For anybody but its owner and root: of a job's command, only the program's name."""
        if not self.command:
            return self
        loans = tuple(
            replace(loan, command=program_of(loan.command or ""))
            if loan.kind is LoanKind.JOB
            else loan
            for loan in self.loans
        )
        command = next(filter(None, (loan.command for loan in loans)), None)
        return replace(self, command=command or program_of(self.command), loans=loans)

    @property
    def label(self) -> str:
        name = printable(self.name)
        return f"{name} (simulated)" if self.simulated else name
