"""The page behind a real nginx, in Chromium, which finds gpus.test on loopback."""

import re
import shutil
import socket

import pytest

from tests.support import ROOT, until
from tests.web.served import Served

pytestmark = [pytest.mark.xdist_group("browser"), pytest.mark.box(gpus=0)]

DOCUMENTED = re.search(r"```nginx\n(.*?)```", (ROOT / "docs/monitoring.md").read_text(), re.S)[1]
PASS = "proxy_pass http://127.0.0.1:8765"


@pytest.fixture
def proxied(box):
    """Start `serve` and an nginx with these locations. Gives the server and the proxy's address."""
    if not shutil.which("nginx"):
        pytest.skip("nginx is not installed")

    def start(locations, *arguments):
        server = Served(box, "--simulate", "1", *arguments)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        (box.folder / "nginx.conf").write_text(
            f"""daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
            http {{
                access_log off; gzip on; {" ".join(f"{kind}_temp_path {kind};" for kind in kinds)}
                server {{
                    listen 127.0.0.1:{port}; root nothing;
                    {locations.replace("8765", str(server.port))}
                }}
            }}"""
        )
        nginx = box.spawn("nginx", "-p", box.folder, "-c", "nginx.conf")
        until((box.folder / "nginx.pid").exists, what=lambda: nginx.err)  # written once it listens
        return server, f"http://gpus.test:{port}"

    return start


@pytest.mark.parametrize(
    ("locations", "path"),
    [
        (f"location / {{ {PASS}; }}", "/"),
        (f"location / {{ {PASS}; proxy_set_header Host $host; }}", "/"),
        (DOCUMENTED, "/gpus"),
    ],
    ids=["bare", "host-without-port", "documented"],
)
def test_the_page_is_live_and_acts(box, browser, proxied, locations, path):
    server, address = proxied(locations, "--allow-host", "gpus.test")
    browser.open(f"{address}{path}#token={server.token}")
    browser.shows("header", "Hold GPUs")
    browser.find("#hold").click()
    browser.find("#start-dialog[open]")
    browser.activate("Hold")
    browser.shows("#gpus", "Held, idle")
    assert len(box.holds()) == 1
    assert browser.complaints() == []


def test_without_allow_host_an_action_says_what_is_missing(browser, proxied):
    server, address = proxied(f"location / {{ {PASS}; }}")
    browser.open(f"{address}/#token={server.token}")
    browser.shows("header", "Hold GPUs")
    browser.find("#hold").click()
    browser.find("#start-dialog[open]")
    browser.activate("Hold")
    browser.shows("#start-dialog .problem", address, "--allow-host")


@pytest.mark.parametrize(
    ("locations", "path", "why"),
    [
        (f"location /gpus {{ {PASS}/; }}", "/gpus", "/main.js gives 404"),
        (f"location / {{ {PASS}; }} location /api/ {{ deny all; }}", "/", "gives error 403"),
        (f"location / {{ {PASS}; proxy_ignore_headers X-Accel-Buffering; }}", "/", "unbuffered"),
    ],
    ids=["files", "api", "stream"],
)
def test_a_page_that_cannot_start_says_why(browser, proxied, locations, path, why):
    browser.driver.get(proxied(locations)[1] + path)
    browser.shows("#lost", "cannot start", why)
