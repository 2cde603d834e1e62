"""Records and errors as JSON."""

import json

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from keep_gpu.errors import KeepGPUError

_STATUS_OF_EXIT_CODE = {2: 400, 69: 503, 75: 409, 77: 403}


def encode(record: object) -> bytes:
    """On one line, and in ASCII, which holds even text that is not valid Unicode."""
    return json.dumps(record, default=vars, separators=(",", ":")).encode()


def reply(record: object, status: int = 200) -> Response:
    body = record if isinstance(record, bytes) else encode(record)
    return Response(body, status, media_type="application/json")


def refusal(status: int, message: str) -> Response:
    return reply({"error": message}, status)


async def explain(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return refusal(error.status_code, error.detail)
    assert isinstance(error, KeepGPUError)
    return refusal(_STATUS_OF_EXIT_CODE.get(error.exit_code, 500), error.for_commands)
