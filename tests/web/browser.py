"""The distribution's Chromium, headless and unable to reach anything but loopback."""

import os
import shutil
from contextlib import contextmanager

import pytest

from tests.support import until

END, ENTER, ESCAPE, RIGHT, TAB = "\ue010", "\ue007", "\ue00c", "\ue014", "\ue004"

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--no-proxy-server",
    "--host-resolver-rules=MAP gpus.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class Browser:
    def __init__(self, driver):
        self.driver = driver

    def open(self, url, width=1920, height=1080, theme="light"):
        self.resize(width, height)
        feature = {"name": "prefers-color-scheme", "value": theme}
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [feature]})
        self.driver.get(url)
        self.shows("#connection", "Live")

    def resize(self, width, height):
        screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)

    def evaluate(self, expression, *arguments):
        return self.driver.execute_script(f"return {expression}", *arguments)

    def find(self, selector):
        return until(lambda: self.driver.find_elements("css selector", selector))[0]

    def text(self, selector):
        """What is visible in all that match, on one line."""
        shown = "[...document.querySelectorAll(arguments[0])].filter(e => e.checkVisibility())"
        return " ".join(self.evaluate(f"{shown}.map(e => e.innerText).join(' ')", selector).split())

    def shows(self, selector, *texts):
        until(
            lambda: all(text in self.text(selector) for text in texts),
            what=lambda: f"{texts} in {self.text(selector)!r}; {self.complaints()}",
        )

    def press(self, *keys):
        from selenium.webdriver import ActionChains

        ActionChains(self.driver).send_keys(*keys).perform()

    @property
    def focused(self):
        named = "(e => e.ariaLabel ?? (e.name || e.innerText))(document.activeElement)"
        return self.evaluate(f"document.activeElement === document.body ? null : {named}")

    def tab_to(self, label):
        until(lambda: self.focused == label or self.press(TAB), what=lambda: self.text("body"))

    def activate(self, label):
        """Press a button, by keyboard alone."""
        self.tab_to(label)
        self.press(ENTER)

    def complaints(self):
        """Script errors, failed requests and breaches of the content policy since the last call."""
        return [entry["message"] for entry in self.driver.get_log("browser")]


@contextmanager
def chromium():
    webdriver = pytest.importorskip("selenium.webdriver")
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("chromium and chromedriver are not installed")
    os.environ |= {"SE_OFFLINE": "true", "SE_AVOID_STATS": "true"}
    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in [*FLAGS, "--no-sandbox"] if os.geteuid() == 0 else FLAGS:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as running:
        yield Browser(running)
