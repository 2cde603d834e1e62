"""How a request can fail, told apart by what is safe to do next."""

from keep_gpu.errors import KeepGPUError, NotPermittedError, SettingsError, UnavailableError


class RequestError(KeepGPUError):
    """A request failed. If `maybe_done`, RunPod may have carried it out all the same."""

    maybe_done = True


class TemporaryError(RequestError, UnavailableError):
    """No usable answer came, but one may come later."""

    def __init__(self, message: str, *, maybe_done: bool) -> None:
        super().__init__(message)
        self.maybe_done = maybe_done


class BadReplyError(RequestError, UnavailableError):
    """RunPod reported success, in a shape that its specification does not allow."""


class RefusedError(RequestError):
    """RunPod said no."""

    maybe_done = False

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status
        if status in (401, 403):
            self.exit_code = NotPermittedError.exit_code
        elif status in (400, 413, 422):
            self.exit_code = SettingsError.exit_code

    @property
    def for_capacity(self) -> bool:
        # An invalid request gets a 400 too, and only this phrase tells the two apart.
        return self.status == 400 and "no longer any instances available" in str(self).lower()
