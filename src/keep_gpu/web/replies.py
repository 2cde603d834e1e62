"""Records and errors as JSON."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from keep_gpu.errors import KeepGPUError
from keep_gpu.system.text import first_line

_STATUS_OF_EXIT_CODE = {2: 400, 69: 503, 75: 409, 77: 403}


class FieldError(KeepGPUError):
    """An error that is mended by changing one field of the request."""

    def __init__(self, field: str, error: KeepGPUError) -> None:
        super().__init__(error.for_commands)
        self.field, self.exit_code = field, error.exit_code
        # Further lines advise on flags, and a form has none.
        self.problem = first_line(error).removeprefix("--").removeprefix(f"{field}: ")


@contextmanager
def about(field: str) -> Iterator[None]:
    try:
        yield
    except KeepGPUError as error:
        raise FieldError(field, error) from None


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
    record = {"error": error.for_commands}
    if isinstance(error, FieldError):
        record |= {"field": error.field, "problem": error.problem}
    return reply(record, _STATUS_OF_EXIT_CODE.get(error.exit_code, 500))
