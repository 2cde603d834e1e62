"""What the tools declare, and what they refuse."""

import re

import pytest

from keep_gpu.settings import OPTIONS
from tests.support import ROOT

pytestmark = pytest.mark.xdist_group("mcp")


def test_the_tools_are_typed_annotated_and_documented(agent):
    tools = agent.tools()
    manual = (ROOT / "docs/agents.md").read_text().partition("## Tools")[2].partition("\n## ")[0]
    assert re.findall(r"^\| `(\w+)`", manual, re.MULTILINE) == list(tools)
    changing = {name for name, tool in tools.items() if not tool.annotations.read_only_hint}
    assert changing == {"start_hold", "wait", "extend", "stop"}
    assert tools["stop"].annotations.destructive_hint
    for tool in tools.values():
        assert tool.output_schema["properties"]
        assert tool.input_schema["additionalProperties"] is False
        for argument, schema in tool.input_schema["properties"].items():
            assert schema["description"]
            assert f"`{argument}`" in manual
    vram = tools["start_hold"].input_schema["properties"]["vram"]
    assert vram["description"] == OPTIONS["vram_to_keep"].help


@pytest.mark.parametrize(
    ("tool", "arguments", "cause"),
    [
        ("start_hold", {"gpu": "1"}, "no argument 'gpu'; did you mean 'gpus'?"),
        ("start_hold", {"notify": "true"}, "no argument 'notify'"),
        ("list_gpus", {"free": True}, "no argument 'free'; it takes none"),
        ("start_hold", {"gpus": 1}, "gpus"),
        ("start_hold", {"gpus": []}, "gpus: no GPU is named"),
        ("start_hold", {"gpus": [True]}, "gpus"),
        ("start_hold", {"gpus": "7"}, "there is no GPU 7"),
        ("start_hold", {"count": 0}, "count: 0 is not a whole number"),
        ("start_hold", {"vram": "20"}, "SettingsError: vram: '20' is ambiguous"),
        ("start_hold", {"duration": "2"}, "SettingsError: duration: '2' is ambiguous"),
        ("start_hold", {"duration": 2}, "duration"),
        ("start_hold", {"name": "two words"}, "is not a name"),
        ("wait", {"name": "nobody", "timeout_seconds": 600}, "less than or equal to 30"),
        ("wait", {"name": "nobody"}, "there is no hold or job 'nobody'"),
        ("extend", {"name": "nobody", "duration": "soon"}, "duration: 'soon' is not a duration"),
        ("stop", {}, "name"),
        ("stop", {"name": "nobody"}, "there is no hold or job 'nobody'"),
        ("history", {"since": "lately"}, "since: 'lately' is not a duration"),
        ("logs", {"name": "nobody"}, "there is no hold or job 'nobody'"),
    ],
)
def test_bad_input_names_its_cause_and_holds_nothing(agent, tool, arguments, cause):
    assert cause in agent.error(tool, **arguments)
    assert agent.call("status") == {"holds": []}
