"""Programs written for a release."""

import dataclasses
import inspect
from pkgutil import resolve_name

import pytest

import keep_gpu
from tests.inside import inside
from tests.release import names
from tests.release.names import missing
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


def _submit(
    argv,
    *,
    hold=None,
    gpu_ids=None,
    count=None,
    need=None,
    timeout=None,
    kill_after=10,
    mask="numbers",
    report=None,
    requeue=None,
): ...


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
    "HoldHandle.borrow": lambda self, gpu_ids=None, *, count=None, need=None, timeout=None: ...,
    "HoldHandle.resize": lambda self, gpu_ids=None, *, count=None, vram_to_keep=None, wait=False: (
        ...
    ),
    "use": lambda name, *, gpu_ids=None, count=None, need=None: ...,
    "UsedHold.give_back": lambda self: ...,
    "submit": _submit,
    "JobHandle.wait": lambda self, timeout=None: ...,
    "JobHandle.stop": lambda self, reason=None: ...,
    "ray.attach": lambda name, address=None: ...,
    **{f"ray.RayHold.{name}": lambda self: ... for name in ("status", "lend", "stop")},
}
FIELDS = {
    "GPUStatus": names.GPU_STATUS,
    "HeldGPU": names.HELD_GPU,
    "HoldStatus": names.HOLD,
    "ListedGPU": names.LISTED_GPU,
    "HistoryRecord": names.JOB_RECORD,
    "JobReport": names.JOB_REPORT,
    "GPUReport": names.GPU_REPORT,
    "ray.RayGPUStatus": "bundle node uuid state reason held_bytes",
    "ray.RayHoldStatus": "name state reason user note expires_at gpus",
    "ray.Slot": "bundle node gpus cpus options",
}
PHASES = "looking queued allocating holding lent draining stopping ended"
OPTIONS = {
    "vram_to_keep": "50%",
    "interval": 0.5,
    "busy_threshold": -1,
    "target_utilization": 0,
    "max_allocation_retries": 0,
    "relu_iterations": 100,
    "engine": "torch",
    "duration": "2h",
    "idle_timeout": "1h",
    "name": "a",
    "note": "why",
    "share": True,
    "wait": True,
    "wait_timeout": 60,
    "settle": "1s",
    "yield_to": "me",
    "notify": "true",
    "simulate": 1,
}


def find(name):
    if "ray" in name.split("."):
        pytest.importorskip("ray")
    return resolve_name(f"keep_gpu.{name}")


def test_names_and_paths():
    exported = {name for name in [*ERRORS, *SIGNATURES, *FIELDS] if "." not in name}
    assert {*exported, "HoldHandle", "JobHandle", "UsedHold", "Phase", "State"} <= set(
        keep_gpu.__all__
    )
    for name, path in PATHS.items():
        assert find(f"{path}:{name}") is find(name)
    assert issubclass(keep_gpu.UsedHold, keep_gpu.HoldHandle)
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
    for kind in ("CudaGPUController", "RocmGPUController", "GlobalGPUController"):
        assert find(kind)(**OPTIONS).name == "a"
        plain = find(kind)(simulate=1)
        assert (plain.vram_to_keep, plain.interval, plain.busy_threshold) == (GIB, 1, 25)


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
            assert (status.name, bool(status.expires_at)) == (handle.name, True)
            assert status.phase is keep_gpu.Phase.HOLDING
        gpu = keep_gpu.list_gpus()[1]
        assert isinstance(gpu, keep_gpu.ListedGPU)
        assert not missing(names.PROCESS, dir(gpu.processes[0]))
        assert not missing(names.CLAIM, dir(gpu.claims[0]))
        assert (gpu.claims[0].hold, gpu.claims[0].held_bytes) == ("a", 2 * GIB)
    until(lambda: keep_gpu.history("a")[0].ended_at)
    (record,) = keep_gpu.history(since="1d")
    assert (isinstance(record, keep_gpu.HistoryRecord), record.outcome) == (True, "stopped")
    with pytest.raises(keep_gpu.HoldEndedError):
        handle.status()


@inside
def test_a_job_from_python(box):
    job = keep_gpu.submit(["sh", "-c", "exit 7"], gpu_ids=[1], name="j", note="why")
    record = job.wait()
    assert (type(job), type(record)) == (keep_gpu.JobHandle, keep_gpu.HistoryRecord)
    assert (job.name, record.note, record.exit_code) == ("j", "why", 7)
