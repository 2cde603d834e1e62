"""A Ray program that runs the code sent to its stdin, and saves each test seconds of start-up."""

import ast
import contextlib
import ctypes
import json
import os
import sys
import textwrap
import time
import traceback
from dataclasses import asdict

import ray
from ray.experimental import internal_kv

import keep_gpu
from keep_gpu.ray.ray_commands import ray_command as command

others = []
loan = contextlib.ExitStack()  # keeps a `with` block open from one call to the next


@ray.remote
def train(gib=0):
    """Take GPU memory as a job would, and tell CUDA's status and the GPUs that it was shown."""
    size, status = ctypes.c_size_t(gib * 2**30), 0
    if gib:
        status = ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), size)
    return status, os.environ["CUDA_VISIBLE_DEVICES"]


@ray.remote
class Worker:
    def place(self):
        return node_names()[ray.get_runtime_context().get_node_id()], len(ray.get_gpu_ids())


def node_names():
    return {node["NodeID"]: node["NodeName"] for node in ray.nodes() if node["Alive"]}


def living_nodes():
    return list(node_names().values())


def hold(*options):
    command(["hold", *options], standalone_mode=False)


def status(name):
    try:
        return asdict(keep_gpu.ray.attach(name).status())
    except keep_gpu.KeepGPUError:
        return None


def error_of(call):
    try:
        call()
    except Exception as error:
        return [base.__name__ for base in type(error).__mro__], str(error)


def actor_names():
    return sorted(actor["name"] for actor in ray.util.list_named_actors(all_namespaces=True))


def borrow(name):
    return loan.enter_context(keep_gpu.ray.attach(name).lend())


def pid_of(name):
    actor = ray.get_actor(name, namespace="keep-gpu")
    return ray.get(actor.__ray_call__.remote(lambda _: os.getpid()))


def step_clock(name, seconds):
    """Set the wall clock of an actor's process, until that ends, this far from the machine's."""

    def step(_):
        time.time = lambda: time.time_ns() / 1e9 + seconds

    ray.get(ray.get_actor(name, namespace="keep-gpu").__ray_call__.remote(step))


def let_pass(name, seconds):
    """Move on the uptime of an actor's process. Nobody waits, as that may end the actor."""

    def step(_):
        read = time.clock_gettime
        time.clock_gettime = lambda clock: read(clock) + seconds

    ray.get_actor(name, namespace="keep-gpu").__ray_call__.remote(step)


def node_of(name):
    actor = ray.get_actor(name, namespace="keep-gpu")
    where = actor.__ray_call__.remote(lambda _: ray.get_runtime_context().get_node_id())
    return node_names()[ray.get(where)]


def leftovers():
    """Whatever Ray itself still knows of, asked without keep-gpu."""
    groups = ray.util.placement_group_table().values()
    total, free = ray.cluster_resources(), ray.available_resources()
    return [
        *(f"group {group['name']}" for group in groups if group["state"] != "REMOVED"),
        *(f"actor {name}" for name in actor_names()),
        *(f"note {key}" for key in internal_kv._internal_kv_list("", namespace="keep-gpu")),
        *(f"a {kind} in use" for kind in ("CPU", "GPU") if total.get(kind) != free.get(kind)),
    ]


def occupy(node, gpus=0, cpus=0):
    """Be somebody else's Ray job on that node, until `leave`."""
    (key,) = [key for key, name in node_names().items() if name == node]
    bundle = {kind: amount for kind, amount in [("GPU", gpus), ("CPU", cpus)] if amount}
    group = ray.util.placement_group([bundle], bundle_label_selector=[{"ray.io/node-id": key}])
    assert group.wait(60)
    others.append(group)


def leave():
    while others:
        ray.util.remove_placement_group(others.pop())


def tidy_up():
    leave()
    for name in actor_names():
        if "/" not in name:
            with contextlib.suppress(keep_gpu.SettingsError):  # it has just ended
                keep_gpu.ray.attach(name).stop()
    loan.close()


def run(code):
    *statements, last = ast.parse(textwrap.dedent(code)).body
    if not isinstance(last, ast.Expr):
        statements, last = [*statements, last], ast.parse("None").body[0]
    exec(compile(ast.Module(statements, []), "<test>", "exec"), globals())
    return eval(compile(ast.Expression(last.value), "<test>", "eval"), globals())


if __name__ == "__main__":
    ray.init(os.environ["RAY_ADDRESS"], log_to_driver=False)
    for line in sys.stdin:
        mark, code = json.loads(line)
        try:
            answer = json.dumps([run(code), None])
        except Exception:
            answer = json.dumps([None, traceback.format_exc()])
        os.write(1, f"{mark}{answer}\n".encode())
