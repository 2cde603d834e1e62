"""One exception for each response that a failure calls for, with the command's exit code."""

from typing import TypeVar


class KeepGPUError(Exception):
    """Base of everything that keep-gpu raises. The message names the cause and the next step."""

    exit_code = 1
    may_pass = True  # by itself, so it only delays a job that has been accepted
    missing_hold: str | None = None  # the name or pattern, if the cause is that no hold has it
    _for_commands: str | None = None

    def advising(self: "_Error", *, python: str, flags: str) -> "_Error":
        """Add the next step, as a program's author would take it and as a command's user would."""
        self._for_commands = f"{self}\n{flags}"
        self.args = (f"{self}\n{python}",)
        return self

    @property
    def for_commands(self) -> str:
        return self._for_commands or str(self)


_Error = TypeVar("_Error", bound=KeepGPUError)


class SettingsError(KeepGPUError, ValueError):
    """An argument, option or configuration value is wrong."""

    exit_code = 2
    may_pass = False


class UnavailableError(KeepGPUError):
    """There is no usable GPU, driver or service."""

    exit_code = 69


class NotObtainedError(KeepGPUError):
    """The GPUs are occupied, or the wait for them timed out. Later may be different."""

    exit_code = 75
    may_pass = False  # whoever can wait is not refused so


class AllocationError(NotObtainedError):
    """The memory did not fit. `shortfall_bytes` is the part that was missing, if known."""

    def __init__(self, message: str, shortfall_bytes: int | None = None) -> None:
        super().__init__(message)
        self.shortfall_bytes = shortfall_bytes


class NeverFitsError(AllocationError):
    """The request exceeds the hardware, so neither waiting nor retrying can help."""


class HoldEndedError(NotObtainedError):
    """The hold that was asked has ended or is ending, so asking it again cannot help."""


class NotPermittedError(KeepGPUError):
    """The hold, file or account is somebody else's."""

    exit_code = 77
    may_pass = False


class DeviceError(KeepGPUError):
    """A GPU or its driver failed."""


class ReleaseTimeoutError(KeepGPUError, TimeoutError):
    """The driver did not give the memory back in time. It may still be held."""


class CancelledError(KeepGPUError):
    """A signal ended a command before it had done its work."""

    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message)
        self.exit_code = exit_code
