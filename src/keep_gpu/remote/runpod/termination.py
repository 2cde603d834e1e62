"""End a pod that the user names."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from keep_gpu.errors import KeepGPUError, SettingsError
from keep_gpu.remote.runpod.errors import RefusedError
from keep_gpu.remote.runpod.pods import Pod

if TYPE_CHECKING:
    from keep_gpu.remote.runpod.client import Client

_WHERE_TO_LOOK = "`keep-gpu runpod pods` lists the ids"


class Termination:
    def __init__(self, client: "Client", pod_id: str) -> None:
        """Raises `SettingsError` if that cannot be a pod's id. Sends nothing."""
        self._client = client
        self._pod_id = pod_id
        self._quoted_id = repr(client.account.redact(pod_id))  # the key may be pasted by mistake
        if not re.fullmatch(r"[\w-]+", pod_id, re.ASCII):
            raise SettingsError(f"{self._quoted_id} is not a pod's id; {_WHERE_TO_LOOK}")

    def run(self, approve: Callable[[Pod], bool]) -> None:
        """End the pod and delete its disk, if `approve` agrees on seeing which pod it is."""
        try:
            pod = self._client.persist(lambda: self._client.pod(self._pod_id))
            if not approve(pod):
                raise KeepGPUError("not confirmed, so the pod was left as it is")
            self._client.terminate(self._pod_id)
        except RefusedError as error:
            if error.status == 404:
                raise KeepGPUError(
                    f"the account has no pod {self._quoted_id}; {_WHERE_TO_LOOK}"
                ) from None
            raise
