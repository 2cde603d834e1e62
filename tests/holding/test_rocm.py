"""What differs on ROCm: masks, installs, partitions, and AMD SMI's figures."""

import ctypes
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from keep_gpu.gpus.amd import smi
from keep_gpu.gpus.amd.rocm_masks import CUDA, HIP, OPENCL, ROCR
from keep_gpu.gpus.base import Detail
from keep_gpu.gpus.detect import find_backend
from keep_gpu.gpus.torch_loader import release_of
from tests.inside import inside
from tests.support import CONTEXT, GIB, MIB

pytestmark = pytest.mark.box(amd=True)

UUIDS = [f"GPU-{start}5c0ffee15600d1" for start in ("a1", "c6", "eb", "10")]
# One worker for each GPU, pinned with the variable that is named first.
WORKERS = 'pin=$0; env "$pin=0" "$@" & first=$!; env "$pin=1" "$@" && wait $first'
SHOW_ADDRESSES = """
import ctypes, json
runtime, text, addresses = ctypes.CDLL(None), ctypes.create_string_buffer(32), []
while not runtime.cudaDeviceGetPCIBusId(text, 32, len(addresses)):
    addresses.append(text.value.decode().lower())
print(json.dumps(addresses))
"""


def job_environment(indices, style="numbers"):
    """The masks for a job on these GPUs, and the addresses that it should see."""
    backend = find_backend()
    gpus = [backend.gpus()[index] for index in indices]
    changed = os.environ | backend.mask(gpus, style)
    masks = {name: changed[name] for name in (ROCR, HIP, CUDA, OPENCL) if changed.get(name)}
    return masks, [gpu.pci_address for gpu in gpus]


def seen_under(box, masks):
    shown = box.spawn(sys.executable, "-c", SHOW_ADDRESSES, env=masks)
    assert shown.code == 0, shown.err
    return shown.json


def read(index, detail=Detail.FULL):
    backend = find_backend()
    return backend.reader(backend.gpus()[index])(detail)


def report_of(box, *arguments, **options):
    box.run("run", "--report", "report.json", *arguments, **options)
    return json.loads((box.folder / "report.json").read_text())


@pytest.mark.parametrize(
    ("asked", "pin", "env"),
    [
        pytest.param(["--count", "2"], CUDA, {}, id="the whole machine"),
        pytest.param(["--gpus", "3,1"], CUDA, {}, marks=pytest.mark.box(gpus=4), id="some"),
        pytest.param(
            ["--gpus", "2,1"],
            HIP,
            {ROCR: "3,0,1", HIP: "1,2,0"},
            marks=pytest.mark.box(gpus=4, faults=["reversed-order"]),
            id="under masks",
        ),
    ],
)
def test_workers_that_pin_themselves_get_one_of_the_jobs_gpus_each(box, asked, pin, env):
    worker = box.job_argv(gib=45, seconds=1.5)
    report = report_of(box, *asked, "--", "sh", "-c", WORKERS, pin, *worker, env=env)
    assert report["outcome"] == "completed"
    assert [gpu["peak_bytes"] >= 45 * GIB for gpu in report["gpus"].values()] == [True, True]


@pytest.mark.box(gpus=4)
def test_a_job_can_have_hips_mask_alone_as_verl_needs(box):
    show = f'echo "${HIP} ${{{ROCR}-unset}} ${{{CUDA}-unset}}"'
    env = {ROCR: "3,0,2", CUDA: "1,2,0"}
    shown = box.run("run", "--gpus", "2,1", "--mask", "hip", "sh", "-c", show, env=env)
    assert shown.out == "3,2 unset unset\n"


def test_an_inherited_device_ordinal_does_not_contradict_the_mask(box):
    show = f'echo "${HIP}/${{{OPENCL}-unset}}"'
    shown = box.run("run", "--gpus", "1", "--", "sh", "-c", show, env={OPENCL: "0,1"})
    assert shown.out == "0/unset\n"


@pytest.mark.box(gpus=4, faults=["reversed-order"])
@pytest.mark.parametrize("style", ["numbers", "uuid", "hip"])
@pytest.mark.parametrize(
    "env",
    [
        {},
        {ROCR: "2,0,3"},
        {ROCR: f"{UUIDS[1][:7]},0,1,0,3"},
        {CUDA: "3,3,1,0,-1,2"},
        {CUDA: f"{UUIDS[2]},{UUIDS[0][:6]},0"},
        {HIP: "1,3,2", CUDA: "0"},
        {ROCR: "3,1,0", CUDA: "2,0,1", OPENCL: "2,0,1"},
    ],
    ids=str,
)
@inside
def test_a_job_and_its_workers_see_their_gpus_under_any_masks(box, env, style):
    os.environ.update(env)
    masks, addresses = job_environment([2, 0], style)
    assert seen_under(box, masks) == addresses
    if style == "hip":  # Ray gives each worker one entry of it
        assert list(masks) == [HIP]
        assert seen_under(box, {HIP: masks[HIP].split(",")[1]}) == addresses[1:]
        return
    assert seen_under(box, masks | {HIP: "1"}) == addresses[1:]
    if HIP not in env:  # which overrides this pin without us too
        assert seen_under(box, masks | {CUDA: "1"}) == addresses[1:]
    assert (masks[CUDA], masks.get(HIP, "0,1"), OPENCL in masks) == ("0,1", "0,1", False)


@pytest.mark.box(gpus=3)
@inside
def test_rocrs_mask_comes_without_hips_only_where_workers_need_that(box):
    assert job_environment([0, 1, 2])[0] == {CUDA: "0,1,2"}
    assert job_environment([1])[0] == {ROCR: "1", HIP: "0", CUDA: "0"}
    assert job_environment([1, 2])[0] == {ROCR: "1,2", CUDA: "0,1"}
    os.environ[HIP] = "0,1,2"
    assert job_environment([1, 2])[0] == {ROCR: "1,2", HIP: "0,1", CUDA: "0,1"}


@inside
def test_a_mask_by_uuid_has_a_number_for_a_card_without_one(box):
    box.machine.fault("no-uuid", gpu=0)
    masks, addresses = job_environment([1, 0], "uuid")
    assert (masks[ROCR], seen_under(box, masks)) == (f"{UUIDS[1]},0", addresses)


@pytest.mark.box(gpus=4, faults=["partitioned"])
@pytest.mark.parametrize("env", [{}, {ROCR: "2"}, {HIP: "3"}, {HIP: UUIDS[1]}], ids=str)
@inside
def test_a_uuid_that_partitions_share_stays_out_of_rocrs_mask(box, env):
    os.environ.update(env)
    masks, addresses = job_environment([0], "uuid")
    assert seen_under(box, masks) == addresses


@pytest.mark.box(rocm="wheels")
def test_rocm_from_wheels_is_enough_to_work_and_to_run(box):
    box.hold("--gpus", "0").has_gpu("working")
    assert list(report_of(box, "--count", "1", "--", "true")["gpus"]) == ["1"]


@pytest.mark.box(rocm="wheels", amdsmi="broken")
def test_a_package_that_misses_its_library_is_passed_over_in_silence(box):
    listed = box.run("list-gpus", "--json")
    assert ([gpu["free"] for gpu in listed.json["gpus"]], listed.err) == ([True, True], "")


@pytest.mark.box(rocm="wheels")
@inside
def test_the_wheels_library_goes_before_the_systems(box):
    os.environ["ROCM_PATH"] = str(Path(box.env["GPUSIM_LIBRARY"]).parents[1] / "rocm-6.3")
    assert read(0).utilization == 0
    assert "rocm-6.3" not in Path("/proc/self/maps").read_text()


@pytest.mark.box(rocm="6.3")
@inside
def test_a_library_that_is_loaded_already_gets_no_second_copy(box):
    systems = f"{os.environ['ROCM_PATH']}/lib/libamd_smi.so"
    ctypes.CDLL(shutil.copy(systems, box.folder / "libamd_smi.so.25"))
    assert read(0).utilization == 0
    assert systems not in Path("/proc/self/maps").read_text()


@pytest.mark.box(gpus=4, faults=["partitioned"])
@pytest.mark.parametrize(
    "total",
    ["its own", pytest.param("the card's", marks=pytest.mark.box(amdsmi="vram"))],
)
def test_each_partition_is_read_for_itself(box, total):
    box.machine.fault("card-total", on=total == "the card's")
    box.job(1, gib=20)
    gpus = box.run("list-gpus", "--json").json["gpus"]
    assert [gpu["uuid"] for gpu in gpus] == [UUIDS[0], "0000:18:00.1", UUIDS[1], "0000:1a:00.1"]
    assert [gpu["free"] for gpu in gpus] == [True, False, True, True]
    used = [gpu["total_bytes"] - gpu["free_bytes"] for gpu in gpus]
    assert used == [0, 20 * GIB + CONTEXT, 0, 0]


@pytest.mark.box(faults=["partitioned"])
def test_two_partitions_of_one_card_are_claimed_apart(box):
    assert list(report_of(box, "--count", "2", "--", "true")["gpus"]) == ["0", "1"]
    box.hold("--gpus", "0", env={ROCR: "1"})
    assert [gpu["free"] for gpu in box.run("list-gpus", "--json").json["gpus"]] == [True, False]


@pytest.mark.box(gpus=4)
def test_whole_cards_are_called_as_the_first_release_calls_them(box):
    for fault, gpu in [("no-uuid", 1), ("odd-function", 2), ("no-uuid", 3), ("odd-function", 3)]:
        box.machine.fault(fault, gpu)
    now = box.run("list-gpus", "--json").json["gpus"]
    then = ["GPU-a15c0ffee15600d1", "0000:1a:00.0", "GPU-eb5c0ffee15600d1", "0000:1e:00.0"]
    assert [gpu["uuid"] for gpu in now] == then  # they are in the names of claims
    assert [gpu["free"] for gpu in now] == [True] * 4


@pytest.mark.parametrize(
    "memory", [pytest.param(each, marks=pytest.mark.box(amdsmi=each)) for each in ("vram", "gtt")]
)
def test_a_job_is_listed_on_its_gpu_alone_wherever_its_memory_is_counted(box, memory):
    job = box.job(1, gib=20)
    listed = [gpu["processes"] for gpu in box.run("list-gpus", "--json").json["gpus"]]
    sizes = [[(each["pid"], each["used_bytes"]) for each in on_gpu] for on_gpu in listed]
    assert sizes == [[], [(job.pid, 20 * GIB + CONTEXT)]]


@pytest.mark.parametrize(
    ("vram", "gtt", "in_all", "integrated", "sizes"),
    [
        (GIB, 5 * GIB, 6 * GIB, False, [GIB]),
        (MIB, 5 * GIB, 5 * GIB + MIB, True, [5 * GIB + MIB]),
        (0, 0, GIB, False, [GIB]),
        ("N/A", GIB, 0, False, [GIB]),
        ("N/A", "N/A", "N/A", False, [None]),
        (0, 2 * MIB, 2 * MIB, True, []),
    ],
)
def test_a_processs_memory_is_taken_from_the_figures_that_it_has(
    vram, gtt, in_all, integrated, sizes
):
    listed = {"pid": 7, "mem": in_all, "memory_usage": {"vram_mem": vram, "gtt_mem": gtt}}
    assert [each.used_bytes for each in smi.users_in([listed], integrated)] == sizes


@pytest.mark.parametrize("average", [False, True])
@pytest.mark.parametrize(
    "source",
    [
        "library",
        pytest.param("old library", marks=pytest.mark.box(rocm="6.3")),
        pytest.param("package", marks=pytest.mark.box(amdsmi="vram")),
    ],
)
@inside
def test_power_is_in_watts_on_every_card_and_release(box, source, average):
    box.machine.fault("average-power", on=average)
    assert read(0).watts == 70


@pytest.mark.box(rocm="6.3")
def test_doctor_shows_watts_and_not_millivolts_before_rocm_6_4(box):
    doctor = box.start("doctor", "--json")
    assert doctor.code in (0, 1)  # on a busy machine it may miss its target
    assert doctor.json["engines"][0]["idle_watts"] == 70


@pytest.mark.parametrize(
    ("version", "release"),
    [("2.1.2+rocm5.6", (2, 1)), ("2.8.0a0+git1234567", (2, 8)), ("2.10.0.dev20251001", (2, 10))],
)
def test_torchs_release_is_read_from_any_build(version, release):
    assert release_of(version) == release


@inside
def test_a_hold_compares_torchs_version_without_packaging(box):
    from keep_gpu import RocmGPUController

    def needs_packaging(*arguments):
        raise ModuleNotFoundError("No module named 'packaging'")

    type(sys.modules["torch"].__version__)._cmp_wrapper = needs_packaging
    with RocmGPUController(rank=0, vram_to_keep="1GiB"):
        assert box.used()[0] >= GIB
