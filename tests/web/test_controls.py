"""The page's controls, in Chromium and by keyboard, on real holds of pretend GPUs."""

import signal

import pytest

from keep_gpu.units import parse_time
from tests.support import until
from tests.web.browser import END, ENTER, ESCAPE, TAB
from tests.web.served import Served

pytestmark = [pytest.mark.xdist_group("browser"), pytest.mark.box(gpus=0)]

# The request arrives, and its answer does not.
LOSE_AN_ANSWER = """(real => { window.fetch = async (...all) => {
    const answer = await real(...all);
    if (!all[0].includes(arguments[0])) return answer;
    window.fetch = real;
    throw new TypeError("Failed to fetch");
}})(window.fetch)"""
TAP_AS_IT_OPENS = """(dialog => new MutationObserver((_, observer) => {
    observer.disconnect();
    const tap = new MouseEvent("click", {detail: 1, bubbles: true, cancelable: true});
    window.tapped = !dialog.querySelector("[value=stop]").dispatchEvent(tap);
}).observe(dialog, {attributeFilter: ["open"]}))(document.getElementById("stop-dialog"))"""


@pytest.fixture
def server(box, browser):
    box.env["KEEP_GPU_SIMULATE"] = "2"
    return Served(box, "--simulate", "2")


def fill(browser, **fields):
    """Open the form, and type into it."""
    browser.activate("Hold GPUs")
    browser.find("#start-dialog[open]")
    for name, text in fields.items():
        retype(browser, name, text)


def retype(browser, name, text):
    browser.tab_to(name)
    browser.evaluate("document.activeElement.select()")
    browser.press(text)


def ends(box, name):
    return parse_time(box.holds()[name]["expires_at"])


def test_a_hold_from_start_to_stop(box, browser, server):
    browser.open(server.url, 390, 800, "dark")
    browser.shows("header", "Simulated GPUs", "Hold GPUs")
    assert browser.driver.current_url == server.public_url
    assert browser.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(14, 17, 22)"

    fill(browser, gpus="1", vram="20GiB", note="lunch", name="exp" + ENTER)
    browser.shows("#notices", "exp has GPU 1 (20 GiB held) until ", "which is in 2 h")
    browser.shows("[aria-label='GPU 1']", "exp held, idle 20 GiB", "left", "lunch")
    browser.activate("Extend exp")
    browser.shows("#extend-dialog", "It expires at")
    browser.press(END, "2d", ENTER)
    browser.shows("#notices", "exp has GPU 1 (20 GiB held) until ", "which is in 2 d 3 h")
    browser.press(TAB, ENTER)
    browser.shows("#stop-dialog", "Stop exp?", "exp gives up 1 GPU now")
    assert "jobs" not in browser.text("#stop-dialog")
    browser.press(TAB, ENTER)
    browser.shows("#notices", "Stopped exp.")
    assert box.holds() == {}
    until(lambda: browser.focused == "GPUs")
    browser.activate("Dismiss")
    assert browser.text("#notices") == ""


def test_the_form_knows_its_defaults_and_limits_and_marks_the_bad_field(box, browser):
    (box.folder / "limits.toml").write_text('max-duration = "1h"\nmax-gpus-per-user = 2')
    box.env |= {"KEEP_GPU_LIMITS": str(box.folder / "limits.toml"), "KEEP_GPU_VRAM": "3GiB"}
    box.hold("--simulate", "3", "--gpus", "0", "--name", "mine")
    browser.open(Served(box, "--simulate", "3").url)
    browser.shows("header", "Hold GPUs")
    for fields, bad, problem in [
        ({"vram": "20"}, "vram", "Memory on each: '20' is ambiguous"),
        ({"vram": "1TiB"}, "vram", "Memory on each: "),
        ({"for": "2h"}, "for", "For: a hold of 2 h is more than the limit of 1 h"),
        ({"count": "3"}, "count", "How many: a request for 3 GPUs is more than"),
        ({"gpus": "7"}, "gpus", "Among GPUs: there is no GPU 7"),
        ({"name": "mine"}, "name", "Name: you already have"),
        ({"count": "1", "gpus": "0", "wait": " "}, "wait", "Tick the box to queue"),
    ]:
        fill(browser, **fields)
        browser.activate("Hold")
        browser.shows("#start-problem", problem)
        assert "--" not in browser.text("#start-problem")
        marked = browser.evaluate(
            "[...document.querySelectorAll('[aria-invalid]')].map(e => e.name)"
        )
        assert (marked, browser.focused) == ([bad], bad)
        browser.press(ESCAPE)

    fill(browser)
    browser.shows("#start-dialog", "You may have 2 GPUs in all. A hold may last 1 h.")
    shown = (
        "['vram', 'for'].map(name => document.forms[0][name]).map(e => e.value || e.placeholder)"
    )
    assert (browser.evaluate(shown), browser.text("#start-problem")) == (["3 GiB", "1 h"], "")
    browser.press(ENTER)
    browser.shows("#notices", "(3 GiB held)", "which is in 1 h")
    browser.activate("Extend mine")
    browser.press(ENTER)
    browser.shows("#extend-problem", "By: a hold of 2 h is more than the limit of 1 h")


def test_a_start_that_is_under_way_offers_no_cancel(box, browser, server):
    browser.open(server.url)
    browser.shows("header", "Hold GPUs")
    fill(browser, name="never")
    browser.activate("Cancel")
    fill(browser, name="exp")
    server.process.send(signal.SIGSTOP)
    browser.press(ENTER, ESCAPE, ESCAPE, ESCAPE, ENTER)
    browser.shows("#start-dialog", "Working")
    assert not browser.find("#start-dialog .cancel").is_enabled()
    server.process.send(signal.SIGCONT)
    browser.shows("#notices", "exp has GPU")
    assert (list(box.holds()), browser.text("dialog")) == (["exp"], "")


def test_an_action_whose_answer_was_lost_is_applied_once(box, browser, server):
    browser.open(server.public_url)
    browser.evaluate(LOSE_AN_ANSWER, "api/me")
    browser.evaluate("(location.hash = arguments[0])", f"token={server.token}")
    browser.shows("footer", "Acting as")

    browser.evaluate(LOSE_AN_ANSWER, "api/holds")
    fill(browser, **{"for": " " + ENTER})
    browser.shows("#start-dialog", "It may have been done", "Close")
    browser.press(ENTER)
    browser.shows("#notices", "done already", "with no end")
    (name,) = box.holds()

    browser.evaluate(LOSE_AN_ANSWER, "extend")
    browser.activate(f"Extend {name}")
    browser.shows("#extend-dialog", "It has no end. This sets one")
    browser.press(ENTER)
    browser.shows("#extend-dialog", "It may have been done")
    once = ends(box, name)
    browser.press(ESCAPE)
    assert browser.text("dialog") == ""
    browser.press(ENTER, ENTER)  # from a new dialog, it is another action
    browser.shows("#notices", "which is in 2 h")
    assert ends(box, name) == pytest.approx(once + 3600, abs=1)


def test_the_second_tap_of_a_double_one_stops_nothing(box, browser, server):
    box.run("run", "--detach", "--name", "train", "sleep", "170")
    browser.open(server.url, 390, 800)
    browser.find("[aria-label='Stop train']")
    browser.evaluate(TAP_AS_IT_OPENS)
    browser.find("[aria-label='Stop train']").click()
    browser.shows("#stop-dialog", "train is cancelled while it runs")
    until(lambda: browser.evaluate("window.tapped"))
    assert (browser.text("#stop-dialog .cancel"), list(box.holds())) == ("Keep it", ["train"])
    stop = browser.find("#stop-dialog [value=stop]")
    until(lambda: not stop.is_displayed() or stop.click())
    browser.shows("#notices", "Stopped train")


def test_a_dialog_left_open_spares_a_later_use_of_the_name(box, browser, server):
    first = box.hold("--gpus", "0", "--name", "exp")
    browser.open(server.url)
    browser.activate("Stop exp")
    first.kill()
    box.hold("--gpus", "0", "--name", "exp")
    browser.shows("#stop-dialog", "exp has already ended")
    browser.activate("Stop")
    browser.shows("#stop-problem", "exp has already ended")
    assert list(box.holds()) == ["exp"]


def test_stop_says_what_becomes_of_a_sweep(box, browser, server):
    box.hold("--gpus", "0", "--name", "exp")
    for name, *more in (["t1"], ["t2"], ["t3", "--requeue"], ["t4"]):
        box.run("run", "--hold", "exp", "--detach", "--name", name, *more, "sleep", "170")
    browser.open(server.url)
    browser.shows("#gpus .jobs", "t1 running")
    browser.activate(f"3 jobs waiting on {box.holds()['exp']['user']}'s exp")
    browser.activate("Stop t4")
    browser.shows("#stop-dialog", "t4 will not run")
    browser.activate("Stop")
    browser.shows("#notices", "Stopped t4")

    browser.activate("Stop exp")
    browser.shows("#stop-dialog", "1 GPU when the work there ends", "moves 1 job", "1 job not run")
    browser.activate("Stop when its jobs are done")
    browser.shows("#notices", "exp will end once its jobs have")
    browser.shows("#gpus", "ends after its jobs")

    browser.activate("Stop t1")
    browser.shows("#stop-dialog", "t1 is cancelled while it runs")
    browser.activate("Stop")
    browser.shows("#notices", "Stopped t1")
    browser.shows("#gpus .jobs", "t2 running")
    browser.shows("#gpus", "1 job waiting")
    browser.activate("Stop exp")
    browser.activate("Stop")
    browser.shows("#notices", "when the work there ends", "moves 1 job to the machine's queue")
    browser.shows("#queue > ol", "t3")
    assert "waiting" not in browser.text("#gpus")
    browser.activate("Stop exp")
    browser.shows("#stop-dialog", "exp is ending already")
    assert "jobs are done" not in browser.text("#stop-dialog")


def test_it_tells_when_a_queued_request_is_served_or_fails(box, browser, server):
    blocker = box.hold("--gpus", "0", "--name", "first")
    browser.open(server.url)
    browser.shows("header", "Hold GPUs")
    for name in ("lucky", "unlucky"):
        fill(browser, count="1", gpus="0", name=name + ENTER)
        browser.shows("#notices", f"{name} is queued for 1 GPU, 1 GiB, 2 h")
    browser.driver.refresh()
    blocker.kill()
    box.run("stop", "unlucky", "--reason", "maintenance")
    browser.shows("#notices", "unlucky did not get its GPUs", "maintenance")
    browser.shows("#notices", "Served: lucky has GPU 0 (1 GiB held) until")


def test_only_the_owners_token_shows_a_jobs_arguments(box, browser, server):
    box.run("run", "--detach", "sh", "-c", "sleep 170 # s3cret")
    snapshot = server.sees(lambda now: now["rows"])
    assert ("s3cret" in str(snapshot), snapshot["rows"][0]["command"]) == (False, "sh")
    assert server.get("/api/commands").status == 403
    browser.open(server.url, 1280, 800, "light")
    browser.shows("#gpus", "s3cret")
