import time
from contextlib import closing

import pytest

from keep_gpu.ledger.writer import Ledger
from keep_gpu.machine.snapshot import Snapshot
from tests.web.history import devices, gpu, record

pytestmark = pytest.mark.xdist_group("mcp")


def test_usage_gives_the_commands_figures_once_there_is_a_ledger(agent, shared_box):
    assert "`keep-gpu serve`" in agent.error("usage")

    path = shared_box.folder / "keep-gpu" / "ledger.db"
    machine = Snapshot((gpu(0, ["alice/exp"], {"alice": 50}), gpu(1, ["bob/forgotten"])), ())
    with closing(Ledger(path, devices(2))) as ledger:
        record(ledger, machine, int(time.time()) - 3600, 100)

    found = agent.call("usage", since="1d", by="hold", limit=1)
    (row,) = found["usage"]
    assert (row["hold"], row["idle_seconds"], found["omitted"]) == ("forgotten", 100, 1)
    printed = shared_box.run("usage", "--since", "1d", "--by", "hold", "--json").json
    assert printed["usage"][0].items() <= row.items()
    assert found["total"] == printed["total"]
    assert "day" in agent.call("usage", by="day", until="today")["usage"][0]
    assert agent.call("usage", since="1d", until="2h")["usage"] == []
    assert "since: 'lately'" in agent.error("usage", since="lately")
