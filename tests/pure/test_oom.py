import pytest

from keep_gpu.jobs.oom_watch import OomWatch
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
Currently allocated     : 15.00 GiB
Requested               : 2.00 GiB
Device limit            : 79.56 GiB
Free (according to CUDA): 1024.00 MiB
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
