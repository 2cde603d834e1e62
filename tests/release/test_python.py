"""Programs written for a release, and the Ray actors that it left running."""

import dataclasses
import inspect
import pickle
import sys
from pkgutil import resolve_name

import pytest

import keep_gpu
from keep_gpu.settings import HoldSettings
from keep_gpu.units import Size
from tests.inside import inside
from tests.release import names
from tests.release.names import missing
from tests.release.source import RELEASES
from tests.support import GIB, holds_about, until

ERRORS = {
    "KeepGPUError": (1, Exception),
    "SettingsError": (2, keep_gpu.KeepGPUError, ValueError),
    "UnavailableError": (69, keep_gpu.KeepGPUError),
    "NotObtainedError": (75, keep_gpu.KeepGPUError),
    "AllocationError": (75, keep_gpu.NotObtainedError),
    "NeverFitsError": (75, keep_gpu.AllocationError),
    "HoldEndedError": (75, keep_gpu.NotObtainedError),
    "NotPermittedError": (77, keep_gpu.KeepGPUError),
    "DeviceError": (1, keep_gpu.KeepGPUError),
    "ReleaseTimeoutError": (1, keep_gpu.KeepGPUError, TimeoutError),
}
PATHS = {
    "BaseGPUController": "single_gpu_controller.base_gpu_controller",
    "CudaGPUController": "single_gpu_controller.cuda_gpu_controller",
    "RocmGPUController": "single_gpu_controller.rocm_gpu_controller",
    "GlobalGPUController": "global_gpu_controller.global_gpu_controller",
}
MEMBERS = {
    "keep": lambda self, block=True: ...,
    "release": lambda self, timeout=10: ...,
    "extend": lambda self, duration: ...,
    **dict.fromkeys(["released", "status", "allocation_status"], lambda self: ...),
}
SIGNATURES = {
    "BaseGPUController": lambda rank=0: ...,
    "CudaGPUController": lambda rank=0: ...,
    "RocmGPUController": lambda rank=0, *, iterations=None: ...,
    "GlobalGPUController": lambda gpu_ids=None, *, count=None: ...,
    **{f"{kind}.{name}": call for kind in PATHS for name, call in MEMBERS.items()},
    "AllocationError": lambda message, shortfall_bytes=None: ...,
    "measure": lambda *, cleanup=False: ...,
    "JobReport.to_dict": lambda self: ...,
    "start": lambda gpu_ids=None, *, count=None: ...,
    "attach": lambda name: ...,
    "holds": lambda: ...,
    "list_gpus": lambda simulate=None: ...,
    "history": lambda name=None, since=None: ...,
    "HoldHandle.status": lambda self: ...,
    "HoldHandle.wait": lambda self, timeout=None: ...,
    "HoldHandle.extend": lambda self, duration: ...,
    "HoldHandle.stop": lambda self, reason=None: ...,
    "HoldHandle.borrow": lambda self, gpu_ids=None, *, count=None, timeout=None: ...,
    "ray.attach": lambda name, address=None: ...,
    **{f"ray.RayHold.{name}": lambda self: ... for name in ("status", "lend", "stop")},
    # An actor and its caller may be of different versions.
    "remote.ray.keeper.Keeper": lambda request, command_lease: ...,
    "remote.ray.keeper.Keeper.status": lambda self: ...,
    "remote.ray.keeper.Keeper.stop": lambda self: ...,
    "remote.ray.keeper.Keeper.lend": lambda self, lease, borrower: ...,
    "remote.ray.holder.Holder": lambda options: ...,
    "remote.ray.holder.Holder.keep": lambda self, seconds_left: ...,
    "remote.ray.holder.Holder.release": lambda self: ...,
    "remote.ray.post.Post": lambda request, bundle, actors: ...,
}
FIELDS = {
    "GPUStatus": names.GPU_STATUS,
    "HeldGPU": names.HELD_GPU,
    "HoldStatus": names.HOLD,
    "ListedGPU": names.LISTED_GPU,
    "HistoryRecord": names.RECORD,
    "JobReport": names.JOB_REPORT,
    "GPUReport": names.GPU_REPORT,
    "ray.RayGPUStatus": "bundle node uuid state reason held_bytes",
    "ray.RayHoldStatus": "name state reason user note expires_at gpus",
    "ray.Slot": "bundle node gpus cpus options",
}
PHASES = "looking queued allocating holding lent draining stopping ended"
OPTIONS = {  # the default, and another value
    "vram_to_keep": (Size("bytes", GIB), "50%"),
    "interval": (1, 0.5),
    "busy_threshold": (25, -1),
    "target_utilization": (30, 0),
    "max_allocation_retries": (5, 0),
    "relu_iterations": (None, 100),
    "engine": ("auto", "torch"),
    "duration": (None, "2h"),
    "idle_timeout": (None, "1h"),
    "name": (None, "a"),
    "note": (None, "why"),
    "share": (False, True),
    "wait": (False, True),
    "wait_timeout": (None, 60),
    "settle": (5, "1s"),
    "yield_to": ("none", "me"),
    "notify": (None, "true"),
    "simulate": (None, 1),
}


def find(name):
    if "ray" in name.split("."):
        pytest.importorskip("ray")
    return resolve_name(f"keep_gpu.{name}")


def test_names_and_paths():
    exported = {name for name in [*ERRORS, *SIGNATURES, *FIELDS] if "." not in name}
    assert {*exported, "HoldHandle", "Phase", "State"} <= set(keep_gpu.__all__)
    for name, path in PATHS.items():
        assert find(f"{path}:{name}") is find(name)
    for state in ("waiting", "allocating", "working", "resting", "yielded", "failed", "released"):
        assert keep_gpu.State[state.upper()] == str(keep_gpu.State(state)) == state
    for phase in PHASES.split():
        assert keep_gpu.Phase[phase.upper()] == str(keep_gpu.Phase(phase)) == phase


@pytest.mark.parametrize("name", ERRORS)
def test_errors(name):
    code, *bases = ERRORS[name]
    assert find(name).exit_code == code
    assert all(issubclass(find(name), base) for base in bases)


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    now = inspect.signature(find(name))
    then = inspect.signature(SIGNATURES[name]).parameters
    for position, each in enumerate(then.values()):
        assert each.default in (each.empty, now.parameters[each.name].default)
        assert each.kind is each.KEYWORD_ONLY or list(now.parameters)[position] == each.name
        assert now.parameters[each.name].kind in (each.kind, each.POSITIONAL_OR_KEYWORD)
    now.bind(**{key: None for key, each in then.items() if each.default is each.empty})


@pytest.mark.parametrize("name", FIELDS)
def test_fields(name):
    assert not missing(FIELDS[name], [each.name for each in dataclasses.fields(find(name))])


def test_options():
    for name, (default, _) in OPTIONS.items():
        assert getattr(HoldSettings.parse({}), name) == default, name
    for kind in ("CudaGPUController", "RocmGPUController", "GlobalGPUController"):
        assert find(kind)(**{name: value for name, (_, value) in OPTIONS.items()}).name == "a"


@inside
def test_a_subclass_supplies_the_backend(box):
    asked = []

    class Mine(keep_gpu.BaseGPUController):
        @staticmethod
        def find_backend():
            asked.append(True)
            return keep_gpu.CudaGPUController.find_backend()

    with Mine(1) as hold:
        assert (bool(asked), hold.rank, hold.status().held_bytes) == (True, 1, GIB)
        assert holds_about(box.used()[1], GIB)
    assert box.used() == [0, 0]


@inside
def test_a_controller_tells_its_settings(box):
    options = {"vram_to_keep": "2GiB", "interval": 2, "busy_threshold": 40}
    with keep_gpu.GlobalGPUController([1], **options) as whole:
        (part,), single = whole.controllers, keep_gpu.CudaGPUController(1, **options)
        for each in (whole, part, single):
            assert [getattr(each, name) for name in options] == [2 * GIB, 2, 40]
        assert (whole.gpu_ids, single.gpu_ids, part.rank) == ([1], [1], 1)
        assert (part.status().held_bytes, part.allocation_status()) == (2 * GIB, None)


@inside
def test_a_hold_in_a_process_of_its_own(box):
    with keep_gpu.start([1], name="a", vram_to_keep="2GiB", target_utilization=0) as started:
        handle = keep_gpu.attach("a")
        assert isinstance(started, keep_gpu.HoldHandle)
        handle.extend("1h")
        for status in (handle.wait(), handle.status(), *keep_gpu.holds()):
            assert isinstance(status, keep_gpu.HoldStatus)
            assert isinstance(status.gpus[0], keep_gpu.HeldGPU)
            assert (status.label, bool(status.expires_at)) == (handle.name, True)
            assert status.phase is keep_gpu.Phase.HOLDING
        gpu = keep_gpu.list_gpus()[1]
        assert isinstance(gpu, keep_gpu.ListedGPU)
        assert not missing(names.PROCESS, dir(gpu.processes[0]))
        assert not missing(names.CLAIM, dir(gpu.claims[0]))
        assert (gpu.claims[0].hold, gpu.claims[0].held_bytes, gpu.workers) == ("a", 2 * GIB, [])
    until(lambda: keep_gpu.history("a")[0].is_over)
    (record,) = keep_gpu.history(since="1d")
    assert (isinstance(record, keep_gpu.HistoryRecord), record.outcome) == (True, "stopped")
    with pytest.raises(keep_gpu.HoldEndedError):
        handle.status()


# Both versions run this, so what is loaded can be compared with what would be made today.
OBJECTS = """
from keep_gpu import GPUStatus, State, errors
from keep_gpu.ray import RayGPUStatus, RayHoldStatus, Slot
from keep_gpu.remote.ray.keeper import EndedError
from keep_gpu.remote.ray.request import Request, Shape
from keep_gpu.settings import HoldSettings

gpu = RayGPUStatus(bundle=1, node="n", uuid="u", state="working", reason="r", held_bytes=5)
settings = HoldSettings.parse(dict(vram_to_keep="50%", duration="2h", note="why", **options))
records = [
    Request("a", "alice", Shape(2, 3, 1, "spread"), settings, "token"),
    RayHoldStatus(name="a", state="holding", reason="r", user="alice", gpus=(gpu,)),
    Slot(bundle=1, node="n", gpus=1, cpus=3, options=dict(num_gpus=1)),
    GPUStatus(index=0, uuid="u", state=State.WORKING, reason="r", held_bytes=5),
]
failures = [getattr(errors, name)("why") for name in kinds]
failures += [EndedError("why"), errors.AllocationError("why", 5)]
"""
KNOWN_TO = {
    "first": {"options": {}, "kinds": [name for name in ERRORS if name != "HoldEndedError"]},
    "second": {"options": {"idle_timeout": "1h"}, "kinds": list(ERRORS)},
}


@pytest.mark.box(gpus=0)
@pytest.mark.parametrize("release", RELEASES)
def test_a_releases_pickles_load(box, release, installed):
    pytest.importorskip("ray")
    program = f"globals().update({KNOWN_TO[release]}){OBJECTS}"
    dump = "import pickle, sys; sys.stdout.write(pickle.dumps([records, failures]).hex())"
    made = box.spawn(sys.executable, "-c", program + dump, env=installed)
    assert made.code == 0, made.err
    records, failures = pickle.loads(bytes.fromhex(made.out))
    exec(program, today := {})
    assert records == today["records"]  # reads every field, so a new one needs a plain default
    assert [(type(each), str(each)) for each in failures] == [
        (type(each), "why") for each in today["failures"]
    ]
    assert isinstance(failures[-2], keep_gpu.NotObtainedError)
    assert failures[-1].shortfall_bytes == 5
    options = records[0].controller_options(1)  # what a restarted keeper gives its holders
    assert keep_gpu.GlobalGPUController([0], simulate=1, **options).name == "a@ray-token-1"
