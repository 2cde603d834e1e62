"""Join a running cluster, or say within seconds why not. Ray itself would retry for minutes."""

import logging
import os
import socket
from typing import Any

import ray
from ray.exceptions import AuthenticationError, RayError, RuntimeEnvSetupError

from keep_gpu.errors import NotPermittedError, SettingsError, UnavailableError
from keep_gpu.remote.ray import compat
from keep_gpu.remote.ray.compat import NAMESPACE
from keep_gpu.system.text import first_line

_AUTO = "auto"  # Ray's word for the cluster on this machine
_KNOCK_SECONDS = 4
_ADVICE = "give the head's HOST:PORT as the address, or in RAY_ADDRESS"

# The head speaks gRPC, so it answers HTTP/2's greeting with a frame of type SETTINGS.
_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_SETTINGS_FRAME = b"\x04"


def connect(address: str | None, *, dedicated: bool = False) -> None:
    """Never starts a cluster. `dedicated`: this process runs no Ray work of its own."""
    if ray.is_initialized():
        return
    address = _resolve(address)
    if address != _AUTO:
        _knock(address)
    quiet: dict[str, Any] = {
        "namespace": NAMESPACE,
        "log_to_driver": False,
        "logging_level": logging.ERROR,
    }
    if dedicated:  # `ray.init` does this too, but the steps before it also log
        logging.getLogger("ray").setLevel(logging.ERROR)
    try:
        compat.use_token_if_present()
        if address != _AUTO:
            _check_membership(address)
        ray.init(address, **(quiet if dedicated else {}))
    except AuthenticationError:
        raise NotPermittedError(
            f"the Ray cluster at {address} does not let you in; put its token in ~/.ray/auth_token "
            "or RAY_AUTH_TOKEN, or if it has none, set RAY_AUTH_MODE=disabled"
        ) from None
    except (OSError, RayError, RuntimeError, ValueError) as error:
        raise UnavailableError(
            f"cannot join the Ray cluster at {address}: {_cause(error)}"
        ) from error


def _cause(error: Exception) -> str:
    if isinstance(error, RuntimeEnvSetupError) and error.error_message:
        return error.error_message.partition("\n")[0]  # its own first line names no cause
    return first_line(error)


def _resolve(address: str | None) -> str:
    """The head's HOST:PORT, or `auto` if only `ray.init` can find it."""
    for given in (address, os.environ.get("RAY_ADDRESS")):
        if given and given != _AUTO:
            return given
    try:
        return compat.local_address() or _AUTO
    except ConnectionError:
        raise UnavailableError(f"no Ray cluster is running on this machine; {_ADVICE}") from None


def _knock(address: str) -> None:
    """Raise unless a gRPC server answers there. Behind TLS, an open port has to do."""
    try:
        with socket.create_connection(_split(address), _KNOCK_SECONDS) as head:
            if os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true"):
                return
            head.sendall(_GREETING)
            with head.makefile("rb") as reply:
                if reply.read(4)[3:] == _SETTINGS_FRAME:
                    return
        cause = "something else listens there"
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or str(error)
    raise UnavailableError(f"no Ray cluster answers at {address}: {cause}; {_ADVICE}")


def _check_membership(address: str) -> None:
    """Ray joins through a node's local socket, and aborts the process if that is not there."""
    try:
        sockets = compat.node_sockets(address, _KNOCK_SECONDS)
    except AuthenticationError:
        raise
    except RayError as error:
        raise UnavailableError(f"{address} does not answer as Ray's head; {_ADVICE}") from error
    if sockets is not None and not any(map(os.path.exists, sockets)):
        raise UnavailableError(
            f"this machine is not a node of the Ray cluster at {address}; run keep-gpu on one, or "
            f"join with: ray start --address {address} --num-cpus 0 --num-gpus 0"
        )


def _split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise SettingsError(
            f"{address!r} is not the address of a Ray head; write it like head-node:6379, and "
            "run keep-gpu on one of the cluster's nodes"
        )
    return host.strip("[]"), int(port)
