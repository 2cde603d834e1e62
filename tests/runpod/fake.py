"""An HTTP server on loopback that plays RunPod, faults included."""

import contextlib
import json
import threading
import time
from collections import defaultdict, deque
from dataclasses import dataclass, field
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

KEY = "rpa_0123456789ABCDEFonlyfortests"
NO_CAPACITY = "There are no longer any instances available for this request."

# name: id, gigabytes, and the price in the secure and the community cloud (0: not sold there)
TYPES = {
    "RTX 3070": ("NVIDIA GeForce RTX 3070", 8, 0, 0.13),
    "RTX A4000": ("NVIDIA RTX A4000", 16, 0.32, 0.2),
    "RTX 4080": ("NVIDIA GeForce RTX 4080", 16, 0.5, 0.27),
    "RTX 4080 SUPER": ("NVIDIA GeForce RTX 4080 SUPER", 16, 0.52, 0.28),
    "RTX 4090": ("NVIDIA GeForce RTX 4090", 24, 0.59, 0.3),
    "L4": ("NVIDIA L4", 24, 0.43, 0),
    "L40": ("NVIDIA L40", 48, 0.99, 0.69),
    "A100 PCIe": ("NVIDIA A100 80GB PCIe", 80, 1.64, 1.19),
    "A100 SXM": ("NVIDIA A100-SXM4-80GB", 80, 1.74, 1.39),
}


@dataclass
class Reply:
    status: int
    body: object = None  # bytes go out as they are
    headers: dict = field(default_factory=dict)


@dataclass
class Request:
    route: str
    method: str
    path: str
    query: dict
    body: object
    headers: dict
    time: float
    reply: Reply | None = None


def problem(status, detail, **headers):
    body = {"title": HTTPStatus(status).phrase, "status": status, "detail": detail}
    return Reply(status, body, {name.replace("_", "-"): value for name, value in headers.items()})


DROP = Reply(0)  # close the connection without a word
HANG = Reply(0)  # say nothing until the test is over
HTML = b"<html>Just a moment...</html>"


@dataclass
class Done:
    """Carry the request out, but answer with `reply`."""

    reply: Reply


class FakeRunPod:
    def __init__(self):
        self.stock = {}  # (name, cloud) -> level
        self.cuda = defaultdict(lambda: "12.4")  # name -> what its machines' drivers support
        self.pods = {}
        self.requests = []
        self.page_size = None
        self.next_status = {"PROVISIONING": "STARTING", "STARTING": "RUNNING"}  # one step per GET
        self.costs = deque()  # what it costs at each step, if not the list price
        self.runtimes = deque()  # its `runtime` at each step once it runs, before the real one
        self.unlisted_looks = 0  # how many listings miss the pods
        self._faults = defaultdict(deque)
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.fake = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()

    def offer(self, *names, clouds=("SECURE", "COMMUNITY"), level="HIGH"):
        with self._lock:
            self.stock |= {(name, cloud): level for name in names for cloud in clouds}

    def fail(self, route, *faults):
        """Queue what the next requests get. A route is a cloud, create, list, get or delete."""
        self._faults[route].extend(faults)

    def seen(self, route):
        return [request for request in self.requests if request.route == route]

    def add_pod(self, name, cost=0.3, **fields):
        pod_id = f"pod{len(self.pods) + 1}"
        self.pods[pod_id] = {
            **dict.fromkeys(["registry", "dataCenterId", "cudaVersion", "template", "runtime"]),
            "id": pod_id,
            "name": name,
            "status": "RUNNING",
            "actions": ["terminate"],
            "image": "ubuntu",
            "args": "",
            "disk": 20,
            "mounts": {},
            "ports": [],
            "env": {},
            "gpu": {"id": "NVIDIA GeForce RTX 4090", "count": 1},
            "cloud": "SECURE",
            "ssh": {"proxy": None, "direct": None},
            "cost": cost,
            "locked": False,
            "createdAt": "2026-03-13T21:00:00.25+01:00",
            "startedAt": None,
            "globalNetworking": {"enabled": False},
        } | fields
        return self.pods[pod_id]

    def answer(self, request):
        with self._lock:
            faults = self._faults[request.route]
            fault = faults.popleft() if faults else None
            if request.headers.get("Authorization") != f"Bearer {KEY}":
                request.reply = problem(401, f"bad token in {request.headers['Authorization']}")
            elif isinstance(fault, Reply):
                request.reply = fault
            else:
                reply = self._carry_out(request)
                request.reply = fault.reply if fault else reply
            self.requests.append(request)
        if request.reply is HANG:
            self._closing.wait()
        return request.reply

    def _carry_out(self, request):
        if request.route in ("SECURE", "COMMUNITY"):
            with_availability = "include" in request.query
            min_cuda = request.query.get("minCudaVersion")
            return Reply(200, self.catalog(request.route, with_availability, min_cuda))
        if request.route == "create":
            return self._create(request.body)
        if request.route == "list":
            return self._list(int(request.query.get("cursor", 0)))
        pod = self.pods.get(request.path.removeprefix("/v2/pods/"))
        if pod is None:
            return problem(404, "pod not found")
        if request.route == "delete":
            del self.pods[pod["id"]]
            return Reply(204)
        return Reply(200, self._advanced(pod))

    def catalog(self, cloud, with_availability=True, min_cuda=None):
        entries = []
        for name, (type_id, memory, secure, community) in TYPES.items():
            entry = {
                "id": type_id,
                "name": name,
                "pool": None,
                "manufacturer": "NVIDIA",
                "memory": memory,
                "secure": bool(secure),
                "community": bool(community),
                "price": {"secure": secure, "community": community},
                "maxCount": {"secure": 8, "community": 4},
            }
            if with_availability:
                level = self.stock.get((name, cloud), "NONE")
                entry["availability"] = level if self._supports(name, min_cuda) else "NONE"
            entries.append(entry)
        return {"gpus": entries}

    def _supports(self, name, min_cuda):
        def numbers(version):
            return [int(part) for part in version.split(".")]

        return min_cuda is None or numbers(self.cuda[name]) >= numbers(min_cuda)

    def _create(self, body):
        name = next(name for name, row in TYPES.items() if row[0] == body["gpu"]["id"])
        if not self._supports(name, body["gpu"].get("minCudaVersion")):
            return problem(400, NO_CAPACITY)
        _, _, secure, community = TYPES[name]
        cost = (secure if body["cloud"] == "SECURE" else community) * body["gpu"]["count"]
        kept = {key: value for key, value in body.items() if key != "startSsh"}
        kept["gpu"] = {"id": body["gpu"]["id"], "count": body["gpu"]["count"]}
        kept["cudaVersion"] = self.cuda[name]
        cost = self.costs.popleft() if self.costs else cost
        return Reply(201, dict(self.add_pod(cost=cost, status="PROVISIONING", **kept)))

    def _advanced(self, pod):
        pod["status"] = self.next_status.get(pod["status"], pod["status"])
        if self.costs:
            pod["cost"] = self.costs.popleft()
        if pod["status"] == "RUNNING":
            direct = {"host": "192.0.2.7", "port": 40022, "username": "root", "command": "ssh ..."}
            pod["ssh"] = {"proxy": None, "direct": direct}
            pod["runtime"] = self.runtimes.popleft() if self.runtimes else {"uptime": 0}
        return dict(pod)

    def _list(self, start):
        pods = [] if self.unlisted_looks > 0 else list(self.pods.values())
        self.unlisted_looks -= 1
        if not self.page_size:
            return Reply(200, {"pods": pods})
        end = start + self.page_size
        paging = {"hasNextPage": end < len(pods), "nextCursor": str(end)}
        return Reply(200, {"pods": pods[start:end], "pagination": paging})


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        route = {
            ("GET", "/v2/catalog/gpus"): query.get("cloud", "SECURE"),
            ("GET", "/v2/pods"): "list",
            ("POST", "/v2/pods"): "create",
        }.get((self.command, url.path), self.command.lower())
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        reply = self.server.fake.answer(
            Request(
                route, self.command, url.path, query, body, dict(self.headers), time.monotonic()
            )
        )
        if reply.status:
            with contextlib.suppress(ConnectionError):  # a test may have ended the client
                self._send(reply)

    do_POST = do_DELETE = do_GET

    def _send(self, reply):
        data, kind = reply.body or b"", "text/html"
        if isinstance(reply.body, dict | list):
            data = json.dumps(reply.body).encode()
            kind = "application/json" if reply.status < 400 else "application/problem+json"
        self.send_response(reply.status)
        headers = {"Content-Type": kind, "Content-Length": len(data), **reply.headers}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass
