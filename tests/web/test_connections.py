"""`serve` keeps recording and answering, whatever its clients do and though a sample fails."""

import http.client
import resource
import socket
import statistics
import time
from contextlib import ExitStack, closing, suppress

import pytest

from tests.support import until
from tests.web.served import Served

pytestmark = pytest.mark.box(gpus=0)

FILES = resource.RLIMIT_NOFILE
STREAM = b"GET /api/events HTTP/1.1\r\nHost: localhost\r\n\r\n"


def connect(stack, server, sending=b""):
    client = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 30))
    client.sendall(sending)
    return client


def samples_again(server):
    before = server.get("/api/snapshot").json["taken_at"]
    server.sees(lambda now: now["taken_at"] > before)


@pytest.mark.parametrize("sending", [b"", STREAM], ids=["silent", "viewers"])
def test_more_clients_than_open_files_keep_nobody_out(box, sending):
    server = Served(
        box, "--simulate", "1", preexec_fn=lambda: resource.setrlimit(FILES, (256, 256))
    )
    with ExitStack() as stack:
        for _ in range(600):
            connect(stack, server, sending)
        assert server.get("/health").status == 200
        samples_again(server)
    assert "warning" not in server.process.err


def test_a_request_that_never_comes_is_timed_out_and_a_viewer_is_not(box):
    server = Served(box, "--simulate", "1")
    with ExitStack() as stack:
        viewer = connect(stack, server, STREAM)
        silent = connect(stack, server)
        slow = connect(stack, server, b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\nGET /")

        def slow_is_closed():
            with suppress(ConnectionError):
                slow.sendall(b"a")
                return False
            return True

        until(slow_is_closed, 30)
        assert silent.recv(1) == b""
        assert viewer.recv(1_000_000)  # all so far
        assert viewer.recv(1)


def test_replies_on_a_kept_connection_wait_for_no_delayed_ack(box):
    server, seconds = Served(box, "--simulate", "1"), []
    with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        for _ in range(30):
            began = time.monotonic()
            connection.request("GET", "/health")
            connection.getresponse().read()
            seconds.append(time.monotonic() - began)
    assert statistics.median(seconds) < 0.04


def test_recording_goes_on_after_samples_have_failed(box):
    server = Served(box, "--simulate", "1")
    samples_again(server)
    limits = resource.getrlimit(FILES)
    resource.prlimit(server.process.pid, FILES, (3, limits[1]))
    with ExitStack() as stack:
        connect(stack, server)  # which cannot be accepted either
        server.process.says("Too many open files")
    resource.prlimit(server.process.pid, FILES, limits)
    server.process.says("being read again")
    samples_again(server)
    server.stop()


def test_questions_to_the_ledger_that_nobody_waits_for_keep_nobody_out(box):
    server = Served(box, "--simulate", "1")
    for seconds in range(1, 3001):
        with ExitStack() as stack:
            question = b"GET /api/usage?since=%ds HTTP/1.1\r\nHost: localhost\r\n\r\n" % seconds
            connect(stack, server, question)
    assert server.get("/api/snapshot").status == 200
