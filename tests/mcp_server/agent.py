"""The SDK's own client, connected to the real command over stdio, for tests that do not await."""

import json
import sys
from contextlib import contextmanager

import pytest

from tests.support import KEEP_GPU


def command_after(preamble):
    """The command, with some Python of the test's run first."""
    return [sys.executable, "-c", f"{preamble}\nfrom keep_gpu.__main__ import main; main()"]


class Agent:
    def __init__(self, portal, client):
        self._portal, self._client = portal, client

    @property
    def instructions(self):
        return self._client.instructions

    def tools(self):
        return {tool.name: tool for tool in self._portal.call(self._client.list_tools).tools}

    def call(self, tool, /, **arguments):
        """The structured result, which the client has checked against the tool's schema."""
        result = self._portal.call(self._client.call_tool, tool, arguments)
        assert not result.is_error, result.content
        assert json.loads(result.content[0].text) == result.structured_content
        return result.structured_content

    def error(self, tool, /, **arguments):
        result = self._portal.call(self._client.call_tool, tool, arguments)
        assert result.is_error, result.content
        return result.content[0].text


@contextmanager
def connect(box, env=None, command=KEEP_GPU, **options):
    mcp = pytest.importorskip("mcp")
    from anyio.from_thread import start_blocking_portal

    program, *arguments = map(str, [*command, "mcp"])
    server = mcp.StdioServerParameters(
        command=program, args=arguments, env=box.env | (env or {}), cwd=box.folder
    )
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(mcp.Client(server, **options)) as client,
    ):
        yield Agent(portal, client)
