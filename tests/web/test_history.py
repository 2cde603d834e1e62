"""The page's history, in Chromium, on made-up ledgers."""

import re
from contextlib import closing
from datetime import date, datetime, time, timedelta

import pytest

from keep_gpu.ledger.writer import Ledger
from keep_gpu.machine.snapshot import Snapshot
from keep_gpu.units import format_time
from tests.web import history
from tests.web.browser import RIGHT
from tests.web.history import DAY, gpu
from tests.web.staged import Scene, staged

pytestmark = pytest.mark.xdist_group("browser")

HOUR = 3600


def write(path, days):
    """`days` has a machine for each date, as it was for two hours from noon."""
    with closing(Ledger(path, history.devices(2))) as ledger:
        for day, machine in sorted(days.items()):
            noon = int(datetime.combine(day, time(12)).timestamp())
            history.record(ledger, machine, noon, 2 * HOUR, pace=600)


def pick(browser, first, last):
    browser.find("label:has([name=period][value=''])").click()
    set_dates = """(since.value = arguments[0], until.value = arguments[1],
        until.dispatchEvent(new Event("change", { bubbles: true })))"""
    browser.evaluate(set_dates, str(first), str(last))


def named(day):
    return f" {day.day} {day:%b}"


def test_it_names_the_period_and_who_wasted_it(browser, tmp_path):
    wasteful, quiet, unseen = (date.today() - timedelta(days) for days in (4, 3, 2))
    cards = gpu(0, work={"carol": 0}), gpu(1, ["bob/exp"], {"dave": 50})
    asleep = {("GPU-0", "carol"): format_time(0)}
    machines = {
        wasteful: Snapshot(cards, (history.waiter("erin", "next"),), asleep),
        quiet: Snapshot((gpu(0), gpu(1)), ()),
    }
    write(tmp_path / "ledger.db", machines)
    with staged(Scene(2).snapshot(), tmp_path / "ledger.db") as stage:
        browser.open(stage.public_url, 1280, 800)
        browser.tab_to("period")
        browser.press(RIGHT, RIGHT)
        browser.shows("#total", named(date.today() - timedelta(1)), "00:00 to")

        pick(browser, wasteful, wasteful)
        browser.shows(
            "#total", named(wasteful), "Of 4.0 h of GPU time: 25% busy, 0% idle, 50% asleep"
        )
        browser.shows("#total", "Every GPU was taken for 2 h. 1 request waited for GPUs: median 2")
        browser.shows("#usage", "Held Idle Asleep Used", "bob 2 h 2 h 0 s", "carol 0 s 0 s 2 h 2 h")
        assert browser.evaluate("(e => e.scrollWidth - e.clientWidth)(usage.firstChild)") == 0
        # Bob's hold was idle, but its card was not.
        browser.tab_to("by")
        browser.press(RIGHT)
        browser.shows("#usage", "0 0 s 0 s 2 h 2 h", "1 2 h 0 s 0 s 2 h")
        lanes = browser.evaluate("[...document.querySelectorAll('.track')].map(e => e.ariaLabel)")
        assert lanes[0].startswith("GPU 0: in use 2 h, of which asleep 2 h, held idle 0 s")
        assert lanes[1].startswith("GPU 1: in use 2 h, held idle 0 s")
        browser.activate("What the columns count")
        browser.shows("#usage", "By GPU or day, with nobody's")

        browser.find("label:has([value=user])").click()
        pick(browser, wasteful, quiet)
        browser.shows("#total", "Of 8.0 h of GPU time")
        browser.driver.refresh()
        browser.shows("#total", "Of 8.0 h of GPU time")
        pick(browser, quiet, quiet)
        browser.shows("#history", "100% free", "Nobody waited", "Nobody held, used or waited")
        pick(browser, unseen, unseen)
        browser.shows("#usage", "This period was not observed")
        pick(browser, unseen, wasteful)
        browser.shows("#total .error", "is not before")
        assert browser.text("#timeline, #usage") == ""


def test_old_local_days_are_marked_as_estimates(browser, tmp_path):
    now, ledger = datetime.now().timestamp(), tmp_path / "ledger.db"
    history.write_busy_past(ledger, history.devices(1), now, 40, DAY)
    with staged(Scene(1).snapshot(), ledger, TZ="IST-5:30") as stage:
        browser.open(stage.public_url)
        browser.shows("#usage", "kWh")
        assert not re.search("~|estimates", browser.text("#history"))
        pick(browser, *[date.today() - timedelta(38)] * 2)
        browser.shows("#history", "These are estimates", " ~")
