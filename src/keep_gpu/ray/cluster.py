"""The cluster: joining it, and its nodes, named actors and placement groups.

A hold NAME has the keeper `NAME`, other actors and notes under `NAME/`, and the group
`keep-gpu/NAME`. A hold's name has no slash, so they cannot collide.
"""

import functools
import logging
import os
import socket
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import AuthenticationError, RayError, RuntimeEnvSetupError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from keep_gpu.errors import KeepGPUError, NotPermittedError, SettingsError, UnavailableError
from keep_gpu.ray import internals
from keep_gpu.ray.fit import Node, Resources
from keep_gpu.ray.internals import NAMESPACE
from keep_gpu.ray.ray_records import Shape
from keep_gpu.system.text import first_line

Actor = Any  # a handle, whose methods Ray makes at run time

# Ray lists the groups of all namespaces without saying whose they are, so ours carry a prefix.
_GROUP_PREFIX = f"{NAMESPACE}/"
_HEAD = "node:__internal_head__"  # a resource that only the head has

_AUTO = "auto"  # Ray's word for the cluster on this machine
_KNOCK_SECONDS = 4
_ADVICE = "give the head's HOST:PORT as the address, or in RAY_ADDRESS"

# The head speaks gRPC, so it answers HTTP/2's greeting with a frame of type SETTINGS.
_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_SETTINGS_FRAME = b"\x04"


# Joining, or saying within seconds why not. Ray itself would retry for minutes.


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
    if dedicated:
        logging.getLogger("ray").setLevel(logging.ERROR)  # the steps before `ray.init` log too
        internals.hide_failed_imports()
    try:
        internals.use_token_if_present()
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
        return internals.local_address() or _AUTO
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
        sockets = internals.node_sockets(address, _KNOCK_SECONDS)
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


# Nodes


def _living() -> list[tuple[str, dict[str, Any]]]:
    """Each with its name: the `--node-name` given to `ray start`, or else the host's.

    Nodes that have the same name get the start of their id added.
    """
    living = [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    names = [
        node["NodeManagerHostname"]
        if node["NodeName"] == node["NodeManagerAddress"]
        else node["NodeName"]
        for node in living
    ]
    uses = Counter(names)
    return [
        (f"{name}/{node['NodeID'][:6]}" if uses[name] > 1 else name, node)
        for name, node in zip(names, living, strict=True)
    ]


def node_names() -> dict[str, str]:
    """By the node's id."""
    return {node["NodeID"]: name for name, node in _living()}


def nodes() -> list[Node]:
    free = internals.free_resources()
    return [
        Node(
            name=name,
            total=_resources(node["Resources"]),
            free=None if free is None else _resources(free.get(node["NodeID"], {})),
        )
        for name, node in _living()
    ]


def _resources(amounts: dict[str, float]) -> Resources:
    return Resources(amounts.get("GPU", 0), amounts.get("CPU", 0))  # Ray omits an amount of 0


def head_name() -> str:
    return next((name for name, node in _living() if _HEAD in node["Resources"]), "?")


# Actors


@functools.cache
def _actor_class(kind: type) -> Any:
    """Cached, because each `ray.remote` would upload the class to the cluster again."""
    return ray.remote(kind)


def start_actor(kind: type, name: str, *arguments: object, **options: Any) -> Actor:
    """Raises `ValueError` if the name is taken."""
    named = _actor_class(kind).options(name=name, namespace=NAMESPACE, num_cpus=0, **options)
    return named.remote(*arguments)


def on_head() -> dict[str, Any]:
    """Options for an actor that must outlast any worker node.

    Soft node affinity would not do: Ray ignores it for an actor that asks for no resources.
    """
    return {"resources": {_HEAD: 0.001}, "scheduling_strategy": "DEFAULT", "max_restarts": -1}


def in_bundle(group: PlacementGroup, bundle: int) -> dict[str, Any]:
    """Options that pin a task or actor to one bundle.

    Unpinned, a CPU-only actor can take the CPU that a GPU's actor needs.
    """
    return {"scheduling_strategy": PlacementGroupSchedulingStrategy(group, bundle)}


def actor_names() -> set[str]:
    listed: list[Any] = ray.util.list_named_actors(all_namespaces=True)
    return {actor["name"] for actor in listed if actor["namespace"] == NAMESPACE}


def find_actor(name: str) -> Actor | None:
    try:
        return ray.get_actor(name, namespace=NAMESPACE)
    except ValueError:
        return None


def why_dead(error: RayError, role: str) -> KeepGPUError:
    """Ray reports a failed import as pages of text, which end with the cause."""
    lines = str(error).strip().splitlines()
    failed_imports = [line for line in lines if line.startswith(("ModuleNotFound", "ImportError"))]
    if not failed_imports:
        return KeepGPUError(f"the hold's {role} died: {lines[-1].strip()}")
    return UnavailableError(
        f"keep-gpu is not installed there, or is another version ({failed_imports[-1]}); "
        "install it in the Python that runs Ray on that node"
    )


class _Lease:
    """An actor that does nothing. Others see from its name that its owner is still alive."""


@contextmanager
def lease(hold: str) -> Iterator[str]:
    """A name that is in `actor_names()` until the block ends or this process dies.

    Ray ends an actor with its owner, so this needs no heartbeat, which a busy program could miss.
    """
    name = f"{hold}/lease/{os.urandom(4).hex()}"
    actor = start_actor(_Lease, name, **on_head())
    try:
        yield name
    finally:
        if ray.is_initialized():
            ray.kill(actor)


# Placement groups


def create_group(hold: str, shape: Shape) -> PlacementGroup:
    strategy = shape.strategy.upper().replace("-", "_")
    group: PlacementGroup = ray.util.placement_group(
        shape.bundles, strategy, name=_GROUP_PREFIX + hold, lifetime="detached"
    )
    return group


def groups() -> dict[str, PlacementGroup]:
    """By the name of the hold. Unlike Ray's lookup by name, this works from any namespace."""
    return {
        group["name"].removeprefix(_GROUP_PREFIX): PlacementGroup(
            ray.PlacementGroupID(bytes.fromhex(key))
        )
        for key, group in ray.util.placement_group_table().items()
        if group["name"].startswith(_GROUP_PREFIX) and group["state"] != "REMOVED"
    }


def placement(group: PlacementGroup) -> tuple[str, dict[int, str]]:
    """Ray's state of the group, and the node id of each bundle, which is empty if it has none."""
    table = ray.util.placement_group_table(group)
    return table.get("state", "REMOVED"), table.get("bundles_to_node_id", {})


# Whole holds


def hold_names() -> list[str]:
    """Includes holds whose keeper was killed, so that they can be seen and stopped."""
    return sorted({name for name in actor_names() if "/" not in name} | groups().keys())


def clear(hold: str) -> None:
    """Remove a hold's holders, its group with whatever runs in it, and its notes."""
    for name in actor_names():
        if name.startswith(f"{hold}/holder/") and (holder := find_actor(name)):
            ray.kill(holder)
    if group := groups().get(hold):
        ray.util.remove_placement_group(group)
    internals.discard_notes(f"{hold}/")
