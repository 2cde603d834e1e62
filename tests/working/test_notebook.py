"""`keep_gpu.use()` in a real ipykernel."""

import re
import signal
import sys
from contextlib import suppress
from queue import Empty

import pytest

from tests.support import BOB, GIB, until

jupyter_client = pytest.importorskip("jupyter_client")
pytest.importorskip("ipykernel")

FIRST_CELL = """
import keep_gpu, os
hold = keep_gpu.use("nb", count=1, vram_to_keep="70GiB", duration="8h", settle=0.1{})
hold
"""
USE = FIRST_CELL.format("")
TENSOR = "import torch; x = torch.empty(30 * 2**30, dtype=torch.uint8, device='cuda')"

vendors = pytest.mark.parametrize("amd", [False, True], ids=["nvidia", "amd"])


class Kernel:
    def __init__(self, box, number):
        base = str(box.folder / f"kernel{number}")
        file, _ = jupyter_client.write_connection_file(f"{base}.json", ip=base, transport="ipc")
        env = {"IPYTHONDIR": base, "NO_COLOR": "1"}
        self.process = box.spawn(sys.executable, "-m", "ipykernel_launcher", "-f", file, env=env)
        self.client = jupyter_client.BlockingKernelClient(connection_file=file)
        self.client.load_connection_file()
        self.client.start_channels(hb=False)
        until(self._is_ready, what=lambda: self.process.err)

    def _is_ready(self):
        self.client.kernel_info()
        with suppress(Empty):
            return self.client.get_iopub_msg(timeout=0.5)

    def start(self, cell):
        self._cell, self.shown, self._done = (
            self.client.execute(cell, stop_on_error=False),
            "",
            False,
        )
        return self

    def _read(self):
        message = self.client.get_iopub_msg(timeout=90)
        if message["parent_header"].get("msg_id") == self._cell:
            content = message["content"]
            self._done = content.get("execution_state") == "idle"
            self.shown += content.get("text", "") + content.get("data", {}).get("text/plain", "")
            if "ename" in content:
                self.shown += f"{content['ename']}: {content['evalue']}"

    def says(self, text):
        while text not in self.shown:
            assert not self._done, self.shown
            self._read()
        return self

    def finish(self):
        while not self._done:
            self._read()
        return self.shown

    def run(self, cell):
        """All that the cell shows: its output, its value or its error."""
        return self.start(cell).finish()

    def gib(self, box):
        """What it has on each GPU."""
        uses = [box.use_of(self.process.pid, gpu) for gpu in range(len(box.used()))]
        return [use and use["bytes"] // GIB for use in uses]


@pytest.fixture
def new_kernel():
    kernels = []

    def new(box):
        kernels.append(Kernel(box, len(kernels)))
        return kernels[-1]

    yield new
    for kernel in kernels:
        kernel.client.stop_channels()


@vendors
@pytest.mark.long
def test_cuda_is_the_held_card_through_reruns_the_holds_end_and_a_restart(
    make_box, new_kernel, amd
):
    box = make_box(3, torch=True, amd=amd, faults=["slow-arrival"])
    box.job(gpu=0)
    box.job(gpu=2)
    kernel = new_kernel(box)
    assert kernel.run("import keep_gpu, torch; len(keep_gpu.list_gpus())") == "3"
    lent = r"<hold nb: 1 GPU, .*lent, (8 h|7 h 59 min) left; this process has all of cuda:0 \(79"
    assert re.match(lent, kernel.run(USE))
    # Notebooks are full of such lines.
    kernel.run("os.environ['CUDA_VISIBLE_DEVICES'] = '0'")
    assert kernel.run(TENSOR) == (
        "" if amd else "CUDA_VISIBLE_DEVICES led out of the hold, and is 1 again\n"
    )
    assert (kernel.gib(box), kernel.run("torch.cuda.device_count()")) == ([None, 30, None], "1")
    assert re.match(lent, kernel.run(USE))
    assert "restart the kernel" in kernel.run("keep_gpu.use('nb', count=2)")

    box.run("stop", "nb")
    assert re.fullmatch("nb has ended, so anybody .*\n<hold nb: ended>", kernel.run("hold"))
    assert re.match(f"(?s)holding only 46.* has 30 GiB of GPU 0\n.*{lent}", kernel.run(USE))

    kernel.process.kill()
    until(lambda: box.used()[1] > 46 * GIB)
    kernel = new_kernel(box)
    assert re.match(f"nb exists already.*\n{lent}", kernel.run(USE))
    assert (kernel.run(TENSOR), kernel.gib(box)) == ("", [None, 30, None])


@vendors
def test_once_cuda_has_started_it_sets_the_device_and_warns(make_box, new_kernel, amd):
    box = make_box(torch=True, amd=amd)
    box.job(gpu=0)
    kernel = new_kernel(box)
    assert kernel.run("import torch; torch.cuda.is_available()") == "True"
    assert re.match("CUDA had started .* nb is cuda:1.*\n<hold .* all of cuda:1", kernel.run(USE))
    assert (kernel.run(TENSOR), kernel.gib(box)) == ("", [None, 30])
    assert kernel.run("[name for name in os.environ if 'VISIBLE' in name]") == "[]"


@pytest.mark.box(gpus=1)
def test_it_says_why_it_waits_and_an_interrupt_leaves_nothing_behind(box, new_kernel):
    first, second, job = new_kernel(box), new_kernel(box), box.job()
    assert "gave up after waiting 1 s" in first.run(FIRST_CELL.format(", wait_timeout=1"))
    first.start(USE).says("waiting: nb is queued").process.send(signal.SIGINT)
    assert ("KeyboardInterrupt" in first.finish(), box.holds()) == (True, {})
    first.start(USE).says("waiting")
    job.kill()
    assert "this process has all" in first.finish()

    in_the_way = f"waiting: nb is already lent to keep_gpu.use() in pid {first.process.pid}"
    second.start(USE).says(in_the_way).process.send(signal.SIGINT)
    assert "KeyboardInterrupt" in second.finish()
    assert box.holds()["nb"]["waiting_pids"] == []
    assert "1 GPU, 70 GiB held, " in first.run("hold.give_back(); hold")
    first.run(USE)
    second.start(USE).says(in_the_way)
    assert "this process has all" in first.run(USE)  # it does not lose its turn
    first.run("hold.give_back()")
    assert "this process has all" in second.finish()


def test_another_need_changes_the_loan_and_a_later_start_sees_the_machine(box, new_kernel):
    kernel = new_kernel(box)
    for need in (20, 40):
        assert f"has {need} GiB of cuda:0" in kernel.run(FIRST_CELL.format(f", need='{need}GiB'"))
        assert 68 - need < box.used()[0] / GIB < 80 - need
    typo = "try: keep_gpu.use('nb', need='400GiB')\nexcept keep_gpu.NeverFitsError: print(hold)"
    assert "has 40 GiB of cuda:0" in kernel.run(typo)
    assert box.used()[0] < 40 * GIB
    assert "1 GPU, 5 GiB held>" in kernel.run("keep_gpu.start(count=1, vram_to_keep='5GiB')")
    assert box.used()[1] > 5 * GIB


def test_the_next_cell_says_once_that_the_card_is_taken(box, new_kernel, two_users):
    kernel = new_kernel(box)
    kernel.run(FIRST_CELL.format(", need='all'"))
    box.job(gib=30, user=BOB)
    assert "nb: GPU 0 is taken by" in until(lambda: kernel.run("pass"))
    assert re.fullmatch("<hold nb: .*; GPU 0 is taken by .*>", kernel.run("hold"))
    kernel.run("hold.stop()")
    assert re.search("NotObtainedError: .*\nTry again later, or restart", kernel.run(USE))
