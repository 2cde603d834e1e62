"""Every private name of Ray's that we use.

Any release may rename one, so each is looked up when it is needed, and each function says what
happens without it. Listing and stopping holds must depend on none of them.
"""

import logging
from importlib import import_module
from typing import Any

import ray

from keep_gpu.errors import UnavailableError

log = logging.getLogger(__name__)


NAMESPACE = "keep-gpu"  # of our actors and notes

_KV = "ray.experimental.internal_kv"
_TOKEN_SETUP = "ray._private.authentication.authentication_token_setup"


def _find(module: str, name: str) -> Any | None:
    try:
        return getattr(import_module(module), name)
    except (ImportError, AttributeError):
        log.debug("Ray %s has no %s.%s", ray.__version__, module, name)
        return None


# Joining a cluster


def local_address() -> str | None:
    """The head of this machine's cluster, or `None` if this Ray cannot be asked.

    Raises `ConnectionError` if no cluster runs here.
    """
    canonicalize = _find("ray._private.services", "canonicalize_bootstrap_address")
    if canonicalize is None:
        return None
    return str(canonicalize("auto"))


def hide_failed_imports() -> None:
    """Ray logs a traceback on finding an actor of another version, which we report in one line."""
    logging.getLogger("ray._private.function_manager").setLevel(logging.CRITICAL)


def use_token_if_present() -> None:
    """Switch token authentication on if the user has a token and RAY_AUTH_MODE is not set.

    Ray 2.60's `ray start` does so, but its `ray.init` only when it is given no address, and we
    give one. From 2.61 on it is the default, and this call is gone.
    """
    enable = _find(_TOKEN_SETUP, "maybe_enable_token_auth_if_token_available")
    if enable is not None:
        enable(warn_if_disabled=False)


def node_sockets(address: str, timeout: float) -> list[str] | None:
    """The path of each node's local socket, or `None` if this Ray cannot be asked before joining.

    Raises `AuthenticationError` without the cluster's token, and `RayError` if no head answers.
    """
    ensure_token = _find(_TOKEN_SETUP, "ensure_token_if_auth_enabled")
    gcs_client = _find("ray._raylet", "GcsClient")
    if ensure_token is None or gcs_client is None:
        return None
    ensure_token(create_token_if_missing=False)  # a client that lacks its token aborts the process
    try:
        nodes = gcs_client(address).get_all_node_info(timeout=timeout)
        return [node.raylet_socket_name for node in nodes.values()]
    except AttributeError:  # the method and the field are just as private as the class
        return None


# Resources


def free_resources() -> dict[str, dict[str, float]] | None:
    """The free amounts by node id, or `None` if this Ray does not tell them."""
    per_node = _find("ray._private.state", "available_resources_per_node")
    if per_node is None:
        return None
    return dict(per_node())


# Notes in the cluster's key-value store, which outlive an actor's process


def require_store() -> None:
    """Raises `UnavailableError` unless values can be both written and read."""
    _store_call("_internal_kv_put")
    _store_call("_internal_kv_get")


def write_note(name: str, text: str) -> None:
    _store_call("_internal_kv_put")(name, text, namespace=NAMESPACE)


def read_note(name: str) -> bytes | None:
    text: bytes | None = _store_call("_internal_kv_get")(name, namespace=NAMESPACE)
    return text


def discard_notes(prefix: str) -> None:
    """If this Ray cannot delete them, they stay, and do no harm."""
    delete = _find(_KV, "_internal_kv_del")
    if delete is not None:
        delete(prefix, del_by_prefix=True, namespace=NAMESPACE)


def _store_call(name: str) -> Any:
    call = _find(_KV, name)
    if call is None:
        raise UnavailableError(
            f"Ray {ray.__version__} has no {_KV}.{name}, which a hold needs to record its expiry "
            "and its loan\nUpgrade keep-gpu, or use an earlier Ray."
        )
    return call
