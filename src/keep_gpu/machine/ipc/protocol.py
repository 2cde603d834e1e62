"""One line of JSON each way. Whatever the other side sends is untrusted."""

import json
import socket
from typing import Any

Message = dict[str, Any]

MAX_BYTES = 128 * 1024


def send(connection: socket.socket, message: Message) -> None:
    """Never waits: a message fits in the socket's buffer. Raises `OSError`."""
    connection.sendall(json.dumps(message).encode() + b"\n", socket.MSG_NOSIGNAL)


def receive(connection: socket.socket, buffer: bytearray) -> Message | None:
    """Read what has arrived into `buffer`, and return the message once it is whole.

    Raises `OSError` if the other side has left or is talking nonsense.
    """
    try:
        data = connection.recv(MAX_BYTES)
    except BlockingIOError:
        return None
    buffer += data
    if not data or len(buffer) > MAX_BYTES:
        raise ConnectionError("no whole message")
    if b"\n" not in data:
        return None
    try:
        message = json.loads(buffer.partition(b"\n")[0])
    except (ValueError, RecursionError):
        message = None
    if not isinstance(message, dict):
        raise ConnectionError("not a JSON object")
    return message
