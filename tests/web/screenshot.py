"""Make the README's picture of the page: `python -m tests.web.screenshot FILE`."""

import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from keep_gpu.status import Asked, Phase
from tests.web import history
from tests.web.browser import chromium
from tests.web.staged import Scene, staged, within

HOUR = 3600
LABEL = "document.getElementById('simulated').replaceChildren('Simulated GPUs, users and history')"


def scene():
    lab = Scene(8)
    sweep = {"note": "ablations for the paper", "expires_at": within(6 * HOUR), "waiting_jobs": 14}
    lab.hold("alice/exp", [0, 1], 0, "yielded", phase=Phase.LENT, **sweep)
    for gpu, rate in enumerate(["3e-4", "1e-3"]):
        about = {"command": f"python train.py --lr {rate}", "timeout_at": within((gpu + 1) * HOUR)}
        trial = lab.job(f"alice/lr{gpu + 1}", [gpu], borrows_from="exp", **about)
        lab.process("alice/python", gpu, 58, 93 - 3 * gpu, trial)
    for number in range(3, 17):
        lab.waiter(f"alice/lr{number}", for_job=True, borrows_from="exp", id=f"lr{number}")
    ends = {"expires_at": within(9 * HOUR), "idle_at": within(1200)}
    lab.hold("bob/debug", [2], 60, note="back after lunch", **ends)
    lab.process("carol/jupyter-lab", 3, 70)
    lab.asleep["GPU-3", "carol"] = within(-72 * HOUR)
    lab.process("dave/vllm", 4, 31, 40)
    lab.process("erin/python", 4, 22, 29)
    lab.kept[5] = "erin's pretrain"
    job = lab.job("dave/eval", [6], note="nightly benchmarks", timeout_at=within(1.5 * HOUR))
    lab.process("dave/lm_eval", 6, 41, 59, job)
    lab.errors[7] = "the GPU is lost"
    asked = Asked(2, "40 GiB", 8 * HOUR)
    lab.waiter("erin/pretrain", range(7), asked=asked, reason="need 2, 1 free")
    machine = lab.snapshot()
    return replace(machine, gpus=tuple(replace(gpu, simulated=True) for gpu in machine.gpus))


def main(file):
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        ledger = Path(folder, "ledger.db")
        history.write_busy_past(ledger, history.devices(8), time.time() + 600, 2, 3 * HOUR)
        with staged(scene(), ledger) as stage:
            browser.open(stage.public_url, 1920, 1080, "dark")
            browser.shows("#usage", "alice")
            browser.evaluate(LABEL)
            browser.driver.save_screenshot(file)


if __name__ == "__main__":
    main(sys.argv[1])
