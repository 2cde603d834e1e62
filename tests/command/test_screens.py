"""Whole screens of a busy machine: 8 GPUs, 12 waiters, and wide characters."""

import math
import os
import re
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
from rich.cells import cell_len

from keep_gpu import HeldGPU, HoldStatus, ListedGPU, Phase
from keep_gpu.cli import screens, table
from keep_gpu.cli.screens import gpu_table
from keep_gpu.cli.table import Column
from keep_gpu.machine.snapshot import Snapshot
from keep_gpu.occupancy import ListedClaim, ListedProcess
from keep_gpu.status import Asked
from keep_gpu.units import format_time
from tests.support import GIB, KEEP_GPU
from tests.terminal import Terminal

NOW = 1_800_000_000
UIDS = {"alice": 1, "bob": 2, "李明": 3, "a-rather-long-login": 4}


def hold(name, user, states, left=None, **more):
    gpus = tuple(
        HeldGPU(index=index, uuid=f"GPU-{index}", state=state, held_bytes=gib * GIB)
        for index, (state, gib) in states.items()
    )
    known = {"phase": Phase.HOLDING, "version": "0.2.0", "pid": len(name) + 100 * UIDS[user]} | more
    expires_at = left and format_time(NOW + left)
    return HoldStatus(
        name=name, user=user, uid=UIDS[user], gpus=gpus, expires_at=expires_at, **known
    )


def card(index, used, holds=(), work=(), busy=0):
    """`work` has each process's user, name and GiB."""
    processes = [
        ListedProcess(4700 + place, gib * GIB, user, None, UIDS[user], name)
        for place, (user, name, gib) in enumerate(work)
    ]
    claims = tuple(
        ListedClaim(
            hold=each.name,
            pid=each.pid,
            uid=each.uid,
            user=each.user,
            held_bytes=gpu.held_bytes,
            borrowed=bool(each.borrows_from),
            idle=each.user not in [user for user, _, _ in work],
        )
        for each in holds
        for gpu in each.gpus
        if gpu.index == index
    )
    processes += [
        ListedProcess(each.pid, each.held_bytes, each.user, each.hold, each.uid, is_work=False)
        for each in claims
        if each.held_bytes
    ]
    return ListedGPU(
        index=index,
        uuid=f"GPU-{index}",
        name="NVIDIA H100 80GB HBM3",
        total_bytes=80 * GIB,
        free_bytes=(80 - used) * GIB,
        utilization=busy,
        real_utilization=busy,
        watts=75 + 6 * busy,
        processes=processes,
        claims=claims,
        error=None,
        free=not processes,
        reason="",
        simulated=False,
        activity="used" if work else "idle" if claims else "free",
        word="in use" if work else "held, idle" if claims else "free",
    )


def busy_machine():
    lent = {"phase": Phase.LENT, "state": "running"}
    states = {1: ("yielded", 0), 2: ("working", 70), 3: ("yielded", 0)}
    holds = [
        hold(
            "exp",
            "alice",
            states,
            11 * 3600 + 1200,
            note="learning-rate sweep until Monday",
            **lent,
        ),
        hold(
            "lr1",
            "alice",
            {1: ("yielded", 0)},
            for_job=True,
            borrows_from="exp",
            command="python train.py 1",
            timeout_at=format_time(NOW + 5400),
            **lent,
        ),
        hold(
            "实验",
            "李明",
            {4: ("working", 20)},
            9000,
            idle_at=format_time(NOW + 200),
            note="数据预处理，三点回来\x1b[2J",  # noqa: RUF001
        ),
        hold("a-very-long-name-for-a-hold", "a-rather-long-login", {5: ("resting", 8)}),
    ]
    gpus = [
        card(0, 62, work=[("bob", "python", 61), ("李明", "jupyter-lab", 1)], busy=97),
        card(1, 40, holds, [("alice", "python", 40)], busy=88),
        card(2, 70, holds),
        card(3, 12, holds, [("alice", "ipython", 12)], busy=4),
        card(4, 20, holds),
        card(5, 28, holds, [("bob", "vllm", 20)], busy=60),
        card(6, 0),
        replace(
            card(7, 0),
            free_bytes=None,
            real_utilization=None,
            watts=None,
            free=False,
            activity="unknown",
            word="failed",
            error="the GPU is lost",
        ),
    ]
    for place in range(12):
        user, position = [*UIDS][place % 4], place % 6 + 1
        waiting = {
            "phase": Phase.QUEUED,
            "queue_position": position,
            "started_at": format_time(NOW - 4000 + 300 * place),
            "asked": Asked(place % 2 + 1, "70 GiB", 7200),
        }
        if place < 6:
            reason = f"need {place + 2}, 1 free"
            holds.append(
                hold(
                    f"w{place}",
                    user,
                    dict.fromkeys(range(8), ("waiting", 0)),
                    reason=reason,
                    **waiting,
                )
            )
        else:
            reason = "waiting for its turn on exp"
            holds.append(
                hold(
                    f"lr{place}",
                    "alice",
                    {},
                    reason=reason,
                    for_job=True,
                    borrows_from="exp",
                    **waiting,
                )
            )
    return Snapshot(tuple(gpus), tuple(holds), {("GPU-3", "alice"): format_time(NOW - 3 * 86400)})


@pytest.mark.parametrize("columns", [80, 120])
def test_the_screens(monkeypatch, capsys, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    monkeypatch.setattr(time, "time", lambda: NOW)
    monkeypatch.setattr(os, "getuid", lambda: UIDS["alice"])
    machine = busy_machine()
    shown = f"{screens.screen(machine)}\n\n{gpu_table(machine.gpus)}\n"
    assert max(map(cell_len, shown.splitlines())) <= columns
    assert shown == Path(__file__).with_name(f"screens_{columns}.txt").read_text(encoding="utf-8")


@pytest.mark.box(gpus=8)
def test_every_table_fits_a_real_terminal_and_has_colour_unless_told_not(box):
    program = """
import time, keep_gpu
waiters = [keep_gpu.GlobalGPUController(count=8, wait=True, name=f"等待{n}" * 5) for n in range(12)]
[each.keep(block=False) for each in waiters]
time.sleep(170)"""
    box.hold("--gpus", "0-6", "--name", "实验" * 8, "--note", "宽" * 200, "--target", "0")
    box.spawn(sys.executable, "-c", program).reaches("queued")
    for line, colour in [
        ("status", True),
        (f"status {'实验' * 8}", True),
        ("list-gpus", False),
        ("history", True),
    ]:
        env = {} if colour else {"NO_COLOR": "1"}
        terminal = Terminal(box, *KEEP_GPU, *line.split(), columns=80, env=env)
        assert (terminal.process.code, "\x1b[" in terminal.screen) == (0, colour)
        plain = re.sub(r"\x1b\[\d+m", "", terminal.screen)
        assert 60 < max(map(cell_len, plain.splitlines())) <= 80


def test_watch_keeps_it_live_until_ctrl_c(box):
    terminal = Terminal(box, *KEEP_GPU, "status", "--watch").shows("free")
    box.hold("--name", "newcomer")
    assert terminal.shows("newcomer").type("\x03").process.code == 0


def test_watching_one_hold_ends_with_it(box):
    box.hold("--name", "exp")
    terminal = Terminal(box, *KEEP_GPU, "status", "exp", "--watch").shows("holding")
    box.run("stop", "exp")
    assert terminal.shows("It has ended.").process.code == 0


def test_pretend_gpus_are_shown_like_real_ones(box):
    box.run("start", "--simulate", "2", "--gpus", "1", "--vram", "40GiB")
    _, free, held = box.run("status", "--simulate", "2").out.splitlines()
    assert ("free" in free, "40/80" in held) == (True, True)


def test_a_wide_table_gives_up_its_spare_columns(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "80")
    header = ["HOLD", "USER", "HELD", "IDLE", "USED", "BUSY", "WAITED", "ENERGY", "UNKNOWN"]
    row = ["learning-rate-sweep-for-llama", "a-rather-long-login", *["1,234.5 h"] * 7]
    spare = {"WAITED": 1, "ENERGY": 2, "BUSY": 3}
    columns = [Column("HOLD", least=18), Column("USER", least=14)]
    columns += [Column(title, importance=spare.get(title, math.inf)) for title in header[2:]]
    lines = table.render(columns, [row]).splitlines()
    assert max(map(len, lines)) <= 80
    assert lines[0].split() == ["HOLD", "USER", "HELD", "IDLE", "USED", "UNKNOWN"]


def test_without_utf_8_the_bars_are_plain(box):
    box.hold("--vram", "40GiB")
    assert "=====....." in box.run("status", env={"PYTHONIOENCODING": "ascii"}).out
