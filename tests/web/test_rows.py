"""The page draws what `status` draws, for made-up machines."""

import os
import random
import re

import pytest

from keep_gpu.cli import screens
from keep_gpu.status import Asked, OtherUser, Phase
from tests.support import GIB, until
from tests.web.browser import ENTER
from tests.web.history import USERS
from tests.web.staged import UIDS, Scene, staged, within

pytestmark = pytest.mark.xdist_group("browser")

AS_ALICE = UIDS | {"alice": os.getuid()}
HOUR = 3600
LATER = 1800 + 20  # so that neither face rounds a time to another hour while the test runs

READ_PAGE = """(() => {
    const text = (parent, selector) => parent.querySelector(selector)?.textContent ?? "";
    const all = (parent, selector) => [...parent.querySelectorAll(selector)];
    const row = (li) => ({
        cells: [".user", ".name", ".word", ".end"].map((each) => text(li.firstChild, each)),
        lender: li.parentNode.matches(".jobs") ? text(li.parentNode.parentNode, ".name") : null,
        has_jobs: Boolean(li.querySelector(".jobs")),
        folded: Boolean(li.closest("details")),
        alarming: Boolean(li.firstChild.querySelector(".word.state-bad")),
    });
    const waiter = (li) => [".place", ".user", ".name", ".asked", ".turn"].map(e => text(li, e));
    return {
        gpus: all(document, ".gpu").map((e) => [text(e, ".state"), all(e, "li").map(row)]),
        tiles: all(document, "#summary div").map((e) => [text(e, "dt"), text(e, "dd")]),
        lines: all(document, "#queue ol").map((ol) => [
            ol.closest("details") ? text(ol.parentNode, "summary") : "", all(ol, "li").map(waiter),
        ]),
    };
})()"""


def some_machine(seed):
    chance, scene = random.Random(seed), Scene(6, AS_ALICE)

    def somebodys(name):
        return f"{chance.choice(USERS)}/{name}{len(scene.holds)}"

    def sometime():
        return chance.choice([None, within(chance.randint(1, 9) * HOUR + LATER)])

    def asked():
        seconds = chance.choice([None, HOUR])
        return chance.choice([None, *(Asked(count, "20GiB", seconds) for count in (1, 2))])

    def hold(gpus, **fields):
        ends = {"expires_at": sometime(), "ends_when_done": chance.random() < 0.2}
        return scene.hold(somebodys("exp"), gpus, **ends | fields)

    def sweep(gpus):
        count, phase = chance.choice([0, 2, 14, 120]), chance.choice([Phase.LENT, Phase.DRAINING])
        lender = hold(gpus, gib=0, state="yielded", phase=phase, waiting_jobs=count)
        on_it = {"borrows_from": lender.name}
        for gpu in gpus:
            trial = scene.job(f"{lender.user}/t{gpu}", [gpu], timeout_at=sometime(), **on_it)
            if chance.random() < 0.5:  # or it is still importing
                scene.process(f"{lender.user}/python", gpu, 30, 90, trial)
        for number in range(count):
            name = f"{lender.user}/{lender.name}-{number}"
            scene.waiter(name, for_job=True, id=name, asked=asked(), **on_it)

    def work(gpus):
        for _ in range(chance.choice([1, 2, 5])):
            scene.process(somebodys("train"), gpus[0], chance.randint(1, 9), 15)

    def notebook(gpus):
        user = chance.choice([hold(gpus).user] if chance.random() < 0.5 else USERS)
        scene.process(f"{user}/notebook", gpus[0], 50)
        scene.asleep[f"GPU-{gpus[0]}", user] = within(-3 * 86400 - LATER)

    def intruder(gpus):
        others = (OtherUser(uid=UIDS["erin"], user="erin", used_bytes=GIB),)
        hold(gpus, held={"other_users": others, "taken": chance.random() < 0.5})
        scene.process("erin/train", gpus[0], 1, 50)

    def lost(gpus):
        hold(gpus, gib=0, state="failed", held={"reason": "the GPU is lost"})
        scene.errors[gpus[0]] = "the GPU is lost"

    happenings = [
        *(hold, sweep, sweep, work, notebook, intruder, lost),
        lambda gpus: None,
        lambda gpus: hold(gpus, idle_at=within(LATER + HOUR)),
        lambda gpus: hold(gpus, state="unresponsive", phase=None),
        lambda gpus: hold(gpus, gib=0, state="failed", held={"reason": "an ECC error"}),
        lambda gpus: scene.job(somebodys("run"), gpus, timeout_at=sometime()),
        lambda gpus: scene.kept.update(dict.fromkeys(gpus, "bob's big")),
    ]
    for gpus in ([0, 1], [2], [3], [4, 5]):
        chance.choice(happenings)(gpus)
    for _ in range(chance.randint(0, 3)):
        scene.waiter(somebodys("next"), chance.sample(range(6), 3), asked=asked())
    scene.waiter(f"erin/seed{seed}")
    return scene.snapshot()


def cells(table):
    """Each line of a table by the columns' titles, which holds for those aligned to the left."""
    titles, *lines = table
    starts = [(each[0], each.start()) for each in re.finditer(r"\S+", titles)]
    ends = [start for _, start in starts[1:]] + [None]
    return [
        {title: line[start:end].strip() for (title, start), end in zip(starts, ends, strict=True)}
        for line in lines
    ]


def gist(text):
    """Of a time, in either face's words: its kind, and its largest unit."""
    kinds = {"idle": "idle", "no end": "no end", "jobs": "jobs", "^now|has come": "now"}
    kinds[r"unknown|\?|cannot be told"] = "unknown"
    amount = re.search(r"(\d+) ?([dhms])", text)
    found = [kind for pattern, kind in kinds.items() if re.search(pattern, text)]
    return found, amount and amount.groups()


def state(text):
    return re.sub(r" (for )?\d.*", "", text), gist(text)[1]


def check_gpus(drawn, table):
    listed = []
    for line in cells(table):
        listed += [[]] * bool(line["GPU"])
        listed[-1] = [*listed[-1], line]
    for (label, rows), lines in zip(drawn, listed, strict=True):
        if not lines[0]["NAME"]:
            assert label.lower() == lines.pop(0)["STATE"]
        if folded := sum(row["folded"] for row in rows):
            assert lines.pop()["NAME"] == f"{folded} more"
        said = [(e["USER"], e["NAME"], state(e["STATE"]), gist(e["LEFT"])) for e in lines]
        shown = []
        for row in rows:
            user, name, word, end = row["cells"]
            assert row["alarming"] == (word in ("shared", "taken", "failed", "unresponsive"))
            name += f" on {row['lender']}" if row["lender"] else ""
            # `status` names a lender on just one of its GPUs.
            if not row["folded"] and (not row["has_jobs"] or name in [e[1] for e in said]):
                shown.append((user, name, state(word), gist(end)))
        assert shown == said


def check_lines(drawn, sections):
    for (label, waiters), (title, *table) in zip(drawn, sections, strict=True):
        length = int(label.split()[0]) if label else len(waiters)
        if not table:  # another user's sweep
            assert title.startswith(f"Waiting for {label.partition(' on ')[2]}: {length} job")
            continue
        assert title == f"Waiting for {label.split()[-1] if label else 'the machine'}:"
        more = int(table.pop().split()[1]) if table[-1].startswith("and ") else 0
        said = [
            (e["PLACE"], e["USER"], e["NAME"], e["WANTS"], gist(e["TURN"])) for e in cells(table)
        ]
        shown = [(*who, asked or "?", gist(turn)) for *who, asked, turn in waiters]
        assert (shown[: len(said)], length) == (said, len(said) + more)


def test_the_page_says_what_status_says(browser, tmp_path, monkeypatch):
    monkeypatch.delenv("COLUMNS", raising=False)
    words = set()
    with staged(some_machine(0), tmp_path / "none.db") as stage:
        browser.open(stage.public_url)
        for seed in range(40):
            stage.show(machine := some_machine(seed))
            browser.shows("#queue", f"erin seed{seed} ")
            page = browser.evaluate(READ_PAGE)
            table, *sections = (each.splitlines() for each in screens.screen(machine).split("\n\n"))
            print(seed, *table, sep="\n")
            check_gpus(page["gpus"], table)
            check_lines(page["lines"], sections)
            tiles, labels = dict(page["tiles"]), [label for label, _ in page["gpus"]]
            assert [label.lower() for label in labels] == [gpu.word for gpu in machine.gpus]
            assert all(tiles[label] == f"{labels.count(label)} of 6" for label in labels)
            assert int(tiles["Waiting"].split()[0]) == len(page["lines"][0][1])
            words |= {state(row["cells"][2])[0] for _, rows in page["gpus"] for row in rows}
            words |= set(labels)
    assert words >= {"running", "asleep", "shared", "taken", "failed", "unresponsive", "Kept"}


def test_focus_and_an_open_group_stay_with_their_hold_when_rows_move(browser, tmp_path):
    def machine(first, place):
        scene = Scene(2, AS_ALICE)
        scene.hold(f"alice/{first}", [0], pid=1, id=first)
        scene.hold("alice/b", [0], pid=2, id="b")
        scene.hold("alice/exp", [1], 0, "yielded", phase=Phase.LENT, pid=3, id="exp")
        scene.waiter(f"alice/after-{first}", for_job=True, id=first * 2, borrows_from="exp")
        job = scene.job if place else scene.waiter
        job("alice/t1", place, id="t1", borrows_from="exp", **{} if place else {"for_job": True})
        scene.holds = [hold for hold in scene.holds if hold.name != "gone"]
        return scene.snapshot()

    def move(first, place=()):
        stage.show(machine(first, place))
        browser.shows("#queue", f"after-{first}")

    with staged(machine("a", ()), tmp_path / "none.db") as stage:
        browser.open(stage.url)
        browser.shows("#summary", "Waiting 0 + 2 jobs on holds")
        assert "t1" not in browser.text("#queue")
        browser.activate("2 jobs waiting on alice's exp")
        browser.tab_to("Stop b")
        move("gone")
        assert browser.focused == "Stop b"
        browser.tab_to("Stop t1")
        move("a", [1])  # from the queue to its GPU
        assert browser.focused == "Stop t1"
        browser.tab_to("Stop a")
        move("gone")
        assert browser.focused == "GPUs"

        browser.activate("Stop t1")
        browser.shows("#stop-dialog", "Stop t1?")
        move("a", [1])
        browser.press(ENTER)  # Keep it
        until(lambda: browser.focused == "Stop t1")


def test_nothing_is_cut_short_and_a_user_has_one_colour(browser, tmp_path):
    scene, command = Scene(2), f"python train.py {'--option value ' * 30}--lr 3e-4"
    scene.job("bob/" + "n" * 48, [1], command=command, note="why " * 120)
    alone = scene.snapshot()
    scene.hold("alice/first", [0])
    scene.waiter("carol/next", command=command, for_job=True, reason="need 1, 0 free " * 20)
    colour = "getComputedStyle(document.querySelector('[aria-label=\"GPU 1\"] li .key')).background"
    cut = """[...document.querySelectorAll('main :not(.bar, .bar *, .track, .axis)')].filter(e =>
        e.title || (getComputedStyle(e).overflowY === 'hidden'
            && (e.scrollHeight > e.clientHeight || e.scrollWidth > e.clientWidth))
    ).map(e => e.outerHTML)"""
    colours = set()
    for machine in (alone, scene.snapshot()):
        with staged(machine, tmp_path / "none.db") as stage:
            browser.open(stage.public_url, 320)
            browser.shows("#gpus", "why why", "python")
            colours.add(browser.evaluate(colour))
            assert browser.evaluate(cut) == []
            assert browser.evaluate("document.documentElement.scrollWidth") <= 320
    assert len(colours) == 1
