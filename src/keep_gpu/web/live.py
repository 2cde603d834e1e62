"""Hand the latest sample from the sampling thread to every viewer, encoded once."""

import asyncio
import socket
from collections.abc import AsyncIterator

from keep_gpu.ledger.recorder import Sample
from keep_gpu.units import format_time
from keep_gpu.web.replies import encode


class Live:
    def __init__(self, first: Sample) -> None:
        self.sample = first
        self._encoded: tuple[Sample, bytes] | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._news = asyncio.Event()
        self._viewers = 0

    def publish(self, sample: Sample) -> None:
        """From any thread."""
        self.sample = sample
        if self._loop and self._viewers:
            self._loop.call_soon_threadsafe(self._wake)

    def json(self) -> bytes:
        sample = self.sample
        if self._encoded is None or self._encoded[0] is not sample:
            record = {
                "host": socket.gethostname(),
                "taken_at": format_time(sample.taken_at),
                "ledger_error": sample.ledger_error,
                "gpus": sample.machine.gpus,
                "holds": sample.machine.holds,
                "rows": sample.machine.rows,
                "lines": sample.machine.lines,
            }
            self._encoded = sample, encode(record)
        return self._encoded[1]

    async def events(self) -> AsyncIterator[bytes]:
        """Server-sent events. A slow viewer skips samples, and so has no backlog."""
        self._loop = asyncio.get_running_loop()
        self._viewers += 1
        try:
            while True:
                news = self._news
                yield b"data: %b\n\n" % self.json()
                await news.wait()
        finally:
            self._viewers -= 1

    def _wake(self) -> None:
        self._news.set()
        self._news = asyncio.Event()
