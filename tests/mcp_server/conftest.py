"""A server takes seconds to start, so most tests share one, with its machine."""

import shutil

import pytest

from tests import support
from tests.mcp_server.agent import connect


@pytest.fixture(scope="package")
def _served():
    support.need_gpusim()
    box = support.Box.create(2)
    files = {
        "KEEP_GPU_CONFIG": str(box.folder / "config.toml"),
        "KEEP_GPU_LIMITS": str(box.folder / "limits.toml"),
    }
    try:
        with connect(box, files) as agent:
            yield box, agent
    finally:
        box.close()
        shutil.rmtree(box.folder, ignore_errors=True)


@pytest.fixture
def shared_box(_served):
    """The machine of `agent`. Its config.toml and limits.toml are read at each call."""
    box, _ = _served
    (box.folder / "config.toml").write_text('settle = "50ms"\n')
    (box.folder / "limits.toml").write_text("")
    return box


@pytest.fixture
def agent(_served, shared_box):
    _, agent = _served
    yield agent
    if names := [f"{hold['user']}/{hold['name']}" for hold in agent.call("status")["holds"]]:
        _ = shared_box.spawn("stop", *names, fork_with=()).code  # some may have ended meanwhile
