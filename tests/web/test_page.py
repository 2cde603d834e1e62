"""The page, in Chromium."""

import re
import signal
import time

import pytest

from keep_gpu.gpus.base import GPU
from tests.support import ALICE, BOB, until
from tests.web import history
from tests.web.served import Served

pytestmark = pytest.mark.xdist_group("browser")

MARKUP = '<img src=x onerror="alert(1)"><b>bold</b>'


def row(index):
    return f'[aria-label="GPU {index}"]'


@pytest.mark.box(gpus=3)
def test_the_wall_view(two_users, box, browser):
    listed = box.run("list-gpus", "--json").json["gpus"]
    gpus = [GPU(each["index"], each["uuid"], each["name"], 1) for each in listed]
    history.write_busy_past(box.folder / "past.db", gpus, time.time(), 1, 3600)
    server = Served(box, "--ledger", box.folder / "past.db")
    browser.open(server.public_url)
    browser.shows(row(0), "Free")

    note = f"{MARKUP}\u202e {'long' * 100}"
    box.hold("--gpus", "0", "--vram", "40GiB", "--for", "2h", "--note", note, user=ALICE)
    box.spawn(*box.job_argv(1, 70), "--comm", "<i>train</i>", user=BOB).says("started")
    box.start("--gpus", "0", "--wait", "--name", "next", user=BOB).reaches("queued")
    box.machine.fault("lost", 2)
    browser.shows(row(0), "Held, idle", str(ALICE), "left", f"{MARKUP}\\u202e", "0% real work")
    browser.shows(row(0), "% keep-gpu")
    browser.shows(row(1), "In use", f"{BOB} <i>train</i> in use 70.5 GiB", " W")
    browser.shows(row(2), "Failed", "the GPU is lost", "? real work", "? W")
    browser.shows("#queue", f"1 {BOB} next wants GPU 0", "Served in ", "need 1, 0 free")
    assert browser.evaluate("document.querySelectorAll('main img, main button').length") == 0
    bar, part = (browser.find(f"{row(0)} .bar{each}").size["width"] for each in ("", " .hatched"))
    assert part / bar == pytest.approx(0.5, abs=0.02)

    browser.shows("#usage", "alice", "kWh")
    browser.find("label:has([value=hold])").click()
    browser.shows("#usage", "hold-")
    browser.find("label:has([value='since=7d'])").click()
    browser.shows("#total", " observed; 6 d")
    browser.shows("#timeline", "% in use")
    assert re.search("unknown [56] d", browser.find(".track").get_attribute("aria-label"))

    for width in (320, 390, 820, 1280, 3840):
        browser.resize(width, 900)
        assert browser.evaluate("document.documentElement.scrollWidth") <= width
    origins = "performance.getEntriesByType('resource').map(each => new URL(each.name).port)"
    assert set(browser.evaluate(origins)) == {str(server.port)}
    assert browser.complaints() == []


@pytest.mark.box(gpus=0)
def test_it_says_when_it_has_lost_the_server_and_finds_it_again(box, browser):
    server = Served(box, "--simulate", "1")
    browser.open(server.url)
    browser.shows("footer", "Acting as")
    server.process.send(signal.SIGSTOP)  # silence, with the connection still open
    browser.shows("#lost", "Lost the server")
    assert browser.evaluate("getComputedStyle(document.querySelector('main')).opacity") == "1"
    server.process.kill()
    Served(box, "--simulate", "1", port=server.port)
    browser.shows("#connection", "Live")
    browser.shows("footer", "the token has expired")
    until(lambda: browser.text("#lost, #hold") == "")
