"""However a launch ends early, a pod that may be billing does not go unmentioned."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from keep_gpu.errors import KeepGPUError
from keep_gpu.remote.runpod.launch import Launch


@contextmanager
def accounted_for(launch: Launch, tell: Callable[[str], None]) -> Iterator[None]:
    """Wrap everything up to showing the pod to the user, since showing it can fail too.

    The pod's whereabouts are added to a `KeepGPUError`. An interruption or any other error passes
    unchanged, and they go to `tell` instead.
    """
    try:
        yield
    except KeyboardInterrupt:
        try:
            launch.settle()
        except KeepGPUError as error:
            tell(f"keep-gpu: {error}")
        finally:
            tell(f"Interrupted. {launch.whereabouts}")
        raise
    except KeepGPUError as error:
        if launch.may_be_billing:
            # The base class, for exit code 1: the other codes promise that nothing was created.
            raise KeepGPUError(f"{error}\n{launch.whereabouts}") from None
        raise
    except Exception:
        if launch.may_be_billing:
            tell(launch.whereabouts)
        raise
