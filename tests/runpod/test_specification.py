"""Our requests and the fake's replies, against RunPod's OpenAPI file."""

import json
import re
from pathlib import Path

import pytest

from tests.runpod.fake import NO_CAPACITY, problem

SPECIFICATION = Path(__file__).resolve().parents[3] / "shared/facts/runpod-openapi.json"


class Specification:
    def __init__(self):
        self._validator = pytest.importorskip("jsonschema").Draft202012Validator
        self._document = json.loads(SPECIFICATION.read_text(encoding="utf-8"))

    def check(self, request):
        path = re.sub(r"/pods/.+", "/pods/{id}", request.path)
        operation = self._document["paths"][path][request.method.lower()]
        parameters = map(self._resolved, operation.get("parameters", []))
        schemas = {parameter["name"]: parameter["schema"] for parameter in parameters}
        for name, text in request.query.items():
            read = {"array": lambda text: text.split(","), "integer": int, "boolean": json.loads}
            self._validate(read.get(schemas[name].get("type"), str)(text), schemas[name])
        self._check_body(request.body, operation.get("requestBody", {}))
        replies = operation["responses"]
        status = str(request.reply.status)
        described = replies[status if status in replies or status < "400" else "default"]
        self._check_body(request.reply.body, self._resolved(described))

    def _check_body(self, body, described):
        assert (body is not None) == ("content" in described)
        for media in described.get("content", {}).values():
            self._validate(body, media["schema"])

    def _resolved(self, node):
        if "$ref" not in node:
            return node
        _, _, section, name = node["$ref"].split("/")
        return self._document["components"][section][name]

    def _validate(self, value, schema):
        self._validator(schema | {"components": self._document["components"]}).validate(value)


@pytest.mark.skipif(not SPECIFICATION.exists(), reason="optional: needs ../shared")
def test_every_kind_of_exchange_conforms(runpod, run):
    runpod.offer("RTX A4000", "RTX 4090")
    faults = [problem(400, NO_CAPACITY), problem(403, "no"), problem(429, "later", Retry_After="0")]
    runpod.fail("create", *faults)
    runpod.fail("get", problem(500, "oops"))
    options = ["--command", "true", "--env", "A=b", "--count", "2", "--interval", "10ms"]
    options += ["--min-cuda", "12"]  # a pod's body, unlike the catalog, needs a minor version
    assert run("launch", "--max-price", "2", "--image", "ubuntu", "--yes", *options).code == 0
    assert run("pods").code == 0
    assert run("terminate", "pod1", "--yes").code == 0

    routes = {request.route for request in runpod.requests}
    assert routes == {"SECURE", "COMMUNITY", "create", "get", "list", "delete"}
    specification = Specification()
    for request in runpod.requests:
        specification.check(request)
