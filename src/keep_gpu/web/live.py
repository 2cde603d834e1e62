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
        self._encoded: dict[bool, tuple[Sample, bytes]] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self._news = asyncio.Event()
        self._viewers = 0

    def publish(self, sample: Sample) -> None:
        """From any thread."""
        self.sample = sample
        if self._loop and self._viewers:
            self._loop.call_soon_threadsafe(self._wake)

    def json(self, brief: bool = False) -> bytes:
        """If `brief`, without `holds`, which grows with every waiting job."""
        sample = self.sample
        if brief not in self._encoded or self._encoded[brief][0] is not sample:
            record = {
                "host": socket.gethostname(),
                "taken_at": format_time(sample.taken_at),
                "ledger_error": sample.ledger_error,
                "gpus": sample.machine.gpus,
                "rows": sample.machine.rows,
                "lines": sample.machine.lines,
            }
            whole = record if brief else record | {"holds": sample.machine.holds}
            self._encoded[brief] = sample, encode(whole)
        return self._encoded[brief][1]

    async def events(self, brief: bool) -> AsyncIterator[bytes]:
        """Server-sent events. A slow viewer skips samples, and so has no backlog."""
        self._loop = asyncio.get_running_loop()
        self._viewers += 1
        try:
            while True:
                news = self._news
                yield b"data: %b\n\n" % self.json(brief)
                await news.wait()
        finally:
            self._viewers -= 1

    def _wake(self) -> None:
        self._news.set()
        self._news = asyncio.Event()
