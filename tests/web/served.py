"""A real `keep-gpu serve` on a free port of loopback."""

import http.client
import json
import signal
from contextlib import closing
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from tests.support import until


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)


class Served:
    def __init__(self, box, *arguments, port=0, **options):
        # The harness's output files are private, so it prints the token.
        self.process = box.start("serve", "--port", port, *arguments, **options)
        until(lambda: self.process.out.endswith("\n") or not self.process.alive)
        assert self.process.alive, self.process.err
        self.url = self.process.out.strip()
        self.port, self.token = urlsplit(self.url).port, self.url.partition("#token=")[2]
        self.public_url = self.url.partition("#")[0]
        self.ledger = Path(self.process.err.partition("recording to ")[2].partition(".\n")[0])

    def request(self, method, path, body=None, **headers):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read().decode())

    def get(self, path, **headers):
        return self.request("GET", path, **headers)

    def act(self, path, fields=None, **headers):
        headers = {"Authorization": f"Bearer {self.token}"} | headers
        return self.request("POST", f"/api/holds{path}", json.dumps(fields or {}), **headers)

    def sees(self, condition):
        """Wait for a snapshot that meets `condition`, and return it."""

        def met():
            snapshot = self.get("/api/snapshot").json
            return condition(snapshot) and snapshot

        return until(met, what=lambda: self.get("/api/snapshot").text + self.process.err)

    def sees_gpus(self, *activities):
        return self.sees(lambda now: tuple(gpu["activity"] for gpu in now["gpus"]) == activities)

    def stop(self):
        assert self.process.send(signal.SIGTERM).code == 0, self.process.err
