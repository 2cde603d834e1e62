import time
import tracemalloc

import pytest

from keep_gpu.jobs.oom import diagnosis
from keep_gpu.jobs.oom.watch import OomWatch
from keep_gpu.storage.report import GPUReport, JobReport
from tests.support import GIB, MIB

ASKED = "out of memory. Tried to allocate 2.00 GiB"
NEW = (
    f"torch.OutOfMemoryError: CUDA {ASKED}. GPU 1 has a total capacity of 79.56 GiB of which "
    "1.90 GiB is free. Process 7 has 60.00 GiB memory in use. {cap}Of the allocated memory "
    "15.00 GiB is allocated by PyTorch, and 512.00 MiB is reserved by PyTorch but unallocated."
)
OLD = (
    f"torch.cuda.OutOfMemoryError: CUDA {ASKED} (GPU 1; 79.56 GiB total capacity; 15.00 GiB "
    "already allocated; 1.90 GiB free; {cap}15.50 GiB reserved in total by PyTorch)"
)
OOM = NEW.format(cap="") + "\n"
ASYNC = """OutOfMemoryError: Allocation on device 1 would exceed allowed memory. (out of memory)
Currently allocated     : 78.56 GiB
Requested               : 2.00 GiB
Device limit            : 79.56 GiB
Free (according to CUDA): 31.06 MiB
"""


def verdict(text, chunk=10**6, after=0.5):
    watch, data = OomWatch(), text.encode()
    for start in range(0, len(data), chunk):
        watch.feed(data[start : start + chunk], 0)
    return [(each.gpu, each.shortfall_bytes) for each in watch.verdict(after)]


@pytest.mark.parametrize("chunk", [1, 7, 10**6])
@pytest.mark.parametrize(
    "prefix", ["", "[rank1]: ", "[1,1]<stderr>:", "\x1b[36m(Job pid=7)\x1b[0m "]
)
@pytest.mark.parametrize(
    ("text", "gpu", "shortfall"),
    [
        (OOM, 1, 0.1 * GIB),
        (OOM.replace("capacity", "capacty"), 1, 0.1 * GIB),
        (OOM.replace("CUDA", "HIP"), 1, 0.1 * GIB),
        (OOM.replace("1.90 GiB", "0 bytes"), 1, 2 * GIB),
        (OLD.format(cap=""), 1, 0.1 * GIB),
        (NEW.format(cap="16.00 GiB allowed; "), 1, 1.5 * GIB),
        (OLD.format(cap="16.00 GiB allowed; "), 1, 1.5 * GIB),
        (NEW.format(cap="70.00 GiB allowed; "), 1, 0.1 * GIB),  # the card ran out first
        (ASYNC, 1, 1024 * MIB),
        (f"RuntimeError: CUDA {ASKED}. GPU ", None, None),
        ("torch.OutOfMemoryError: Allocation on device \n", None, None),
        ("CUDA out of memory. Tried to allocate more than 1EB memory.", None, None),
        ("CUDA out of memory. Allocation was preemptively rejected because it would", None, None),
        ("RuntimeError: !handles_.at(i) INTERNAL ASSERT FAILED at x.cpp", None, None),
        ("torch.AcceleratorError: CUDA error: out of memory", None, None),
        ("RuntimeError: HIP error: out of memory", None, None),
        (
            "XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8.00GiB",
            None,
            None,
        ),
        (
            "ResourceExhaustedError: OOM when allocating tensor with shape[32] on /device:GPU:1 by",
            1,
            None,
        ),
        ("cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 1,024 bytes", None, None),
    ],
)
def test_each_wording(text, gpu, shortfall, prefix, chunk):
    lines = "".join(prefix + line for line in f"50%|###\r{text}".splitlines(keepends=True))
    assert verdict(lines, chunk) == [(gpu, shortfall and pytest.approx(shortfall, abs=1))]


@pytest.mark.parametrize(
    "text",
    [
        "[W1225 x.cpp:3] memory allocation failed with OOM on device 0 while trying to allocate",
        "expandable_segments: memory mapping failed with OOM on device 0 while trying to map",
        f"train.py:3: UserWarning: CUDA {ASKED}, halving the batch",
        "OOM when allocating tensor with shape[32] on /job:localhost/device:CPU:0 by allocator cpu",
        OOM + "Traceback (most recent call last):\n  ...\nKeyError: 'loss'\n",
        f"caught: CUDA {ASKED}\n" + "step\n" * 30,
        OOM + "step\n" * 600,
    ],
    ids=range(7),
)
def test_warnings_and_survived_errors_do_not_count(text):
    assert verdict(text) == []


def test_an_error_that_was_outlived_for_long_does_not_count():
    assert verdict(f"caught: CUDA {ASKED}\n", after=10) == verdict(OOM, after=300) == []


@pytest.mark.parametrize(
    "sequel",
    [
        "\nDuring handling of the above exception, another exception occurred:\n\nValueError: x\n",
        "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n====\n",
        "Exception ignored in: <function Trainer.__del__>\nAttributeError: model\n",
        "[rank0]: RuntimeError: a peer has gone\n",
    ],
)
def test_what_follows_from_the_error_does_not_hide_it(sequel):
    assert [gpu for gpu, _ in verdict(OOM + sequel, after=30)] == [1]


def test_an_error_is_found_after_an_endless_line():
    assert [gpu for gpu, _ in verdict("." * 10**6 + OOM, chunk=4096)] == [1]


@pytest.mark.parametrize(
    ("text", "gpu"),
    [
        ("RuntimeError: CUDA driver error: out of memory", None),
        ("RuntimeError: cuda runtime error (2) : out of memory at THCStorage.cu:58", None),
        ("cudaMalloc returned out of memory", None),
        ("hipMalloc failed, out of memory", None),
        ("CUDA call failed with out of memory", None),
        ("CUDA error 2 at main.cu:33 - out of memory", None),
        ("CUDA error code=2, out of memory", None),
        ("RuntimeError: Triton Error [CUDA]: out of memory", None),
        ("RuntimeError: CUDA failed with error out of memory", None),
        ("RuntimeError: cuDNN error: CUDNN_STATUS_ALLOC_FAILED", None),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", None),
        ("RuntimeError: CUDA error: HIPBLAS_STATUS_ALLOC_FAILED when calling `create`", None),
        ("RuntimeError: cuFFT error: CUFFT_ALLOC_FAILED", None),
        ("CUDARuntimeError: cudaErrorMemoryAllocation: out of memory", None),
        ("CudaAPIError: [2] Call to cuMemAlloc results in CUDA_ERROR_OUT_OF_MEMORY", None),
        ("pycuda._driver.MemoryError: cuMemAlloc failed: out of memory", None),
        ("error: 'hipErrorOutOfMemory'(2) at square.cpp:76", None),
        ("hipMalloc(&p, n) returned: out of memory", None),
        ("ROCm error: out of memory", None),
        ("GPUassert: out of memory main.cu 40", None),
        ("CUDA error 2 at ggml-cuda.cu:359: out of memory", None),
        ("Error out of memory at line 380 in file csrc/ops.cu", None),
        ("F0102 03:04:05 mem.cpp:1] Check failed: e == cudaSuccess (2 vs. 0)  out of memory", None),
        ("[TRT] [E] 1: Cuda Runtime (out of memory)", None),
        ("Fail: CUDA failure 2: out of memory ; GPU=1 ; hostname=node ; expr=cudaMalloc", 1),
        ("Available memory of 1024 is smaller than requested bytes of 4096", None),
        ("Failed to CUDA calloc 6291456 bytes", None),
        ("RuntimeError: Resource exhausted: Out of memory while trying to allocate 9 bytes.", None),
        (
            "RESOURCE_EXHAUSTED: Failed to allocate request for 1.0KiB (1024B) on device ordinal 1",
            1,
        ),
        ("ResourceExhaustedError: {{function_node f}} failed to allocate memory [Op:Mul]", None),
        ("Out of memory allocating 1,024 bytes (allocated so far: 0 bytes).", None),
        ("ValueError: No available memory for the cache blocks. Try increasing", None),
        ("RuntimeError: Not enough memory. Please try to increase --mem-fraction-static.", None),
        ("llama_model_load: error loading model: unable to allocate ROCm1 buffer", 1),
        ("Out of memory error on GPU 1. Cannot allocate 2GB memory on GPU 1", 1),
        (
            "MemoryError: std::bad_alloc: RMM failure "
            "at:pool_memory_resource.hpp:179: Maximum pool size exceeded",
            None,
        ),
        (
            "std::bad_alloc: out_of_memory: RMM failure "
            "at:limiting_resource_adaptor.hpp:1: Exceeded memory limit",
            None,
        ),
        (
            "MemoryError: std::bad_alloc: out_of_memory: Maximum pool size "
            "exceeded (failed to allocate 2 GiB)",
            None,
        ),
        ("terminate called after throwing an instance of 'rmm::out_of_memory'", None),
        ("RMMError: RMM_ERROR_OUT_OF_MEMORY", None),
        ("[E] [TRT] tacticOptimizer.cpp (1523) - OutOfMemory Error in computeCosts: 0", None),
        ("ERROR: Out of GPU memory trying to allocate 4 GiB", None),
    ],
)
def test_other_libraries_wordings(text, gpu):
    assert verdict(text) == [(gpu, None)]
    assert diagnosis.parse(text) == diagnosis.FailedAllocation(gpu)


@pytest.mark.parametrize(
    "text",
    [
        "MemoryError: Unable to allocate 184. MiB for an array with shape (64, 26)",
        "RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes.",
        "Out of memory: Killed process 7 (cuda_demo)",
        "cc1plus: out of memory allocating 65536 bytes after a total of 1024 bytes",
        "Loaded the CUDA runtime, and found two devices\nfatal error: out of memory",
        "java.lang.OutOfMemoryError: Java heap space",
        "ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory.",
        "XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory allocating 1024 bytes.",
        "cudaMallocHost failed: out of memory",
        "failed to alloc 1024 bytes on host: CUDA_ERROR_OUT_OF_MEMORY: out of memory",
        "RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED",
        "RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`",
        "RuntimeError: NCCL Error 1: unhandled cuda error (run with NCCL_DEBUG=INFO for details)",
        "RuntimeError: Engine core initialization failed. See root cause above.",
        "OutOfResources: out of resource: shared memory, Required: 131072",
        "INFO CUDA graphs take memory on each GPU. If you are running out of memory, use fewer",
        "[WARN] CUDA out of memory, retrying with a smaller batch",
        'level=warn msg="cudaMalloc failed: out of memory, retrying"',
        "srun: error: GPU01: task 0: Out of memory",
        "A large batch may make the GPU run out of memory",
        "To avoid CUDA out of memory errors, the batch is split",
        "WARNING:root:CUDA out of memory, skipping the batch",
        "conv.py:3: UserWarning: Plan failed with an OutOfMemoryError: CUDA out of memory.",
        "[RMM] [error] [A][Stream 0x1][Upstream 1024B][FAILURE maximum pool size exceeded]",
        "MemoryError: std::bad_alloc",
        "MemoryError: std::bad_alloc: out_of_memory: host memory is used up",
        "RuntimeError: RMM failure at:pool_memory_resource.hpp:99: Initial "
        "pool size is not aligned",
        "PoolError: Maximum pool size exceeded",
        "[TRT] [W] Tactic Device request: 448MB Available: 425MB. Device "
        "memory is insufficient to use tactic.",
        "[TRT] [W] Requested amount of GPU memory (1024 bytes) could not be allocated.",
        "RuntimeError: Engine building failed",
    ],
)
def test_the_hosts_memory_advice_and_other_failures_do_not_count(text):
    assert verdict(text) == []


@pytest.mark.parametrize(
    "text",
    [
        "RuntimeError: Not enough VRAM to load the model",
        "Not enough GPU memory: 24 GB needed, 8 GB free",
        "error: insufficient free GPU memory",
        "ValueError: Insufficient VRAM. Reducing the batch size may help",
        "RuntimeError: There is not enough GPU video memory available!",
        "RuntimeError: your GPU doesn't have enough VRAM; try offloading",
        "RuntimeError: GPU 0 does not have enough free memory",
        "RuntimeError: not enough memory on the GPU",
        "Exception: GPU memory is too small for this model",
        "AssertionError: VRAM (8 GB) is insufficient",
        "FATAL: vram too low",
        "RuntimeError: Not enough VRAM: need 24 GB, using GPU 0",
        "RuntimeError: too little GPU RAM",
        "RuntimeError: ran out of VRAM",
        "RuntimeError: GPU memory exhausted",
        "ValueError: the weights (140 GB) exceed the available GPU memory",
        "ValueError: the model does not fit in GPU memory",
        "Error: the model requires more GPU memory (30 GiB) than is available",
        "AssertionError: This model needs at least 24 GB of VRAM",
        "Training requires 40.5 GiB of GPU memory, but only 16 GiB is free",
        "ValueError: Some modules are dispatched on the CPU or the disk. Make "
        "sure you have enough GPU RAM",
    ],
)
def test_a_last_error_in_plain_words_counts(text):
    assert verdict(f"INFO loading the model\n{text}\n") == [(None, None)]


@pytest.mark.parametrize(
    "text",
    [
        "WARNING: not enough VRAM for the cache",
        "load.py:3: UserWarning: GPU memory is too small for CUDA graphs",
        "INFO: Not enough VRAM for the whole model",
        "[W] Insufficient GPU memory for the fast path",
        "Not enough VRAM, falling back to the CPU",
        "Insufficient GPU memory for all layers; offloading 12 of them",
        "Not enough GPU memory. Retrying with a batch of 8",
        "ValueError: unknown size 'xl'. If you do not have enough VRAM, choose 's'",
        "--lowvram  use this when GPU memory is too small",
        "If the model does not fit in GPU memory, pass --offload",
        "A large batch may run out of VRAM",
        "This demo requires at least 24 GB of VRAM",
        "The model needs 10 GB of VRAM, and 80 GB is free",
        "Found enough GPU memory",
        "Peak usage does not exceed GPU memory",
        "tests/test_x.py::test_a SKIPPED (not enough GPU memory)",
        "RuntimeError: not enough memory",
        "RuntimeError: Not enough CPU memory to stage the weights for the GPU",
        "RuntimeError: insufficient shared memory on the GPU",
        "OSError: not enough disk space for the VRAM dump",
        "ValueError: the GPU memory fraction is too small",
        "ValueError: gpu_memory_limit is too small",
        "RuntimeError: unexpected layout of GPU memory",
        "RuntimeError: insufficient GPU memory bandwidth",
        "RuntimeError: could not read the size of VRAM",
        "CUDA driver version is insufficient for CUDA runtime version",
    ],
)
def test_plain_words_that_advise_carry_on_or_mean_something_else_do_not_count(text):
    assert verdict(text) == []


def test_plain_words_after_an_error_leave_it_its_figures():
    assert verdict(OOM + "RuntimeError: Not enough VRAM\n") == verdict(OOM)


def test_ranks_without_labels_each_keep_their_figures():
    other = OOM.replace("GPU 1", "GPU 0").replace("1.90", "1.00")
    assert verdict(OOM + other) == [(1, pytest.approx(0.1 * GIB, abs=1)), (0, GIB)]


def test_an_error_does_not_take_the_figures_of_the_next():
    assert verdict(f"RuntimeError: CUDA {ASKED}. GPU 0 has\n" + OOM)[0] == (0, None)


def test_another_ranks_output_does_not_outlive_an_error():
    assert [gpu for gpu, _ in verdict(f"[rank1]: {OOM}" + "[rank0]: step\n" * 5000)] == [1]


def test_a_hung_jobs_error_is_unanswered_however_old():
    watch = OomWatch()
    watch.feed(OOM.encode(), 0)
    watch.feed(b"still waiting\n", 3600)
    assert watch.verdict(7200) == []
    assert [each.gpu for each in watch.unanswered()] == [1]


def test_what_a_job_says_while_it_is_ended_does_not_answer_an_error():
    watch = OomWatch()
    watch.feed(OOM.encode(), 0)
    watch.feed(b"Traceback (most recent call last):\nValueError: closed file\n", 61)
    assert (len(watch.unanswered(until=60)), watch.unanswered()) == (1, [])


def test_later_work_or_output_answers_an_error():
    worked, talked = OomWatch(), OomWatch()
    worked.feed(OOM.encode(), 0)
    worked.worked_at = 10
    talked.feed(OOM.encode() + b"step\n" * 600, 0)
    assert worked.unanswered() == talked.unanswered() == []


def test_a_note_leaves_the_outcome_and_says_that_the_room_is_a_bound():
    report = JobReport(outcome="timeout", gpus={"4": GPUReport(), "6": GPUReport()})
    diagnosis.note(report, [diagnosis.parse(ASYNC)], ["4", "6"])
    assert (report.outcome, report.gpus["6"].shortfall_bytes) == ("timeout", GIB)
    assert report.notes == [
        "GPU 6 ran out of memory: it asked for 2 GiB with at most 1 GiB free, "
        "so it needed at least 1 GiB more"
    ]


def test_a_gigabyte_of_output_takes_little_time_and_memory():
    watch, chunk = OomWatch(), b"epoch 1, step 20, loss 0.25, 31 it/s\n" * 1800
    began = time.process_time()
    tracemalloc.start()
    try:
        for _ in range(GIB // len(chunk)):
            watch.feed(chunk, 0)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    watch.feed(OOM.encode(), 0)
    assert len(watch.verdict(0)) == 1
    assert peak_bytes < 8 * MIB
    assert time.process_time() - began < 10


@pytest.mark.parametrize(
    "unit",
    [
        "a",
        "1",
        " ",
        "\r",
        "(",
        "[a1]",
        "\x1b]",
        "a\n",
        "INFO ",
        "CUDA out of memory",
        OOM,
        "Error: needs 1",
        "if you",
        "Error Code 2: OutOfMemory",
        "not enough VRAM",
    ],
)
def test_repetition_is_read_in_linear_time(unit):
    began = time.process_time()
    verdict(unit * (MIB // 4 // len(unit)))
    assert time.process_time() - began < 5
