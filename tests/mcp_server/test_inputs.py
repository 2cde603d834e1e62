"""What the tools declare, and what they refuse."""

import json
import re
from pathlib import Path

import pytest

from keep_gpu.options import OPTIONS
from tests.support import ROOT

pytestmark = pytest.mark.xdist_group("mcp")

CALLS = json.loads(Path(__file__).with_name("calls.json").read_text())


def test_the_tools_are_typed_annotated_and_documented(agent):
    tools = agent.tools()
    manual = (ROOT / "docs/agents.md").read_text().partition("## Tools")[2].partition("\n## ")[0]
    assert re.findall(r"^\| `(\w+)`", manual, re.MULTILINE) == list(tools)
    changing = {name for name, tool in tools.items() if not tool.annotations.read_only_hint}
    assert changing == {"start_hold", "wait", "extend", "resize", "stop"}
    assert tools["stop"].annotations.destructive_hint
    for tool in tools.values():
        assert tool.output_schema["properties"]
        for argument, schema in tool.input_schema["properties"].items():
            assert schema["description"]
            assert schema["type"] in ("string", "integer", "number", "boolean")
            assert f"`{argument}`" in manual
    vram = tools["start_hold"].input_schema["properties"]["vram"]
    assert vram["description"] == OPTIONS["vram_to_keep"].help


def test_the_definitions_are_plain_and_short(agent):
    text = "".join(
        tool.model_dump_json(by_alias=True, exclude_none=True) for tool in agent.tools().values()
    )
    assert not re.search(r'anyOf|additionalProperties|\$ref|"default":null', text)
    assert len(text) < 14_000


def effect(agent, tool, arguments):
    """What a call comes to, without what differs from one moment to the next."""
    result = agent.call(tool, **arguments)
    if tool == "start_hold":
        agent.call("stop", name=result["name"])
        name = result["name"] if "name" in arguments else None
        return name, result["hold"]["note"], sorted(gpu["index"] for gpu in result["hold"]["gpus"])
    if tool == "wait":
        return result["state"]
    return [each["name"] for each in result["gpus" if tool == "list_gpus" else tool]]


@pytest.mark.parametrize("call", CALLS, ids=lambda call: json.dumps(call["sent"]))
def test_a_call_is_taken_as_it_is_meant(agent, call):
    tool, sent, means = call["tool"], call["sent"], call["means"]
    if means == "refused":
        assert next(iter(sent)) in agent.error(tool, **sent)
        assert agent.call("status") == {"holds": []}
        return
    if tool in ("wait", "history"):
        agent.call("start_hold", name="exp")
    assert effect(agent, tool, sent) == effect(agent, tool, means)


@pytest.mark.parametrize(
    ("tool", "arguments", "cause"),
    [
        ("start_hold", {"gpu": "1"}, "no argument 'gpu'; did you mean 'gpus'?"),
        ("start_hold", {"notify": "true"}, "no argument 'notify'"),
        ("list_gpus", {"free": True}, "no argument 'free'; it takes none"),
        ("start_hold", {"gpus": 1}, "gpus: 1 is ambiguous: write cuda:1"),
        ("start_hold", {"gpus": 1.0}, "gpus: 1 is ambiguous"),
        ("start_hold", {"gpu": None}, "no argument 'gpu'"),
        ("start_hold", {"count": "1.5"}, "valid integer"),
        ("start_hold", {"target": True}, "target: true is not a valid number"),
        ("start_hold", {"name": 1.1}, "valid string"),
        ("wait", {"name": "nobody", "timeout_seconds": "nan"}, "timeout_seconds"),
        ("stop", {"name": ""}, "Field required"),
        ("start_hold", {"gpus": []}, "gpus: no GPU is named"),
        ("start_hold", {"gpus": [True]}, "gpus"),
        ("start_hold", {"gpus": "7"}, "there is no GPU 7"),
        ("start_hold", {"count": 0}, "count: 0 is not a whole number"),
        ("start_hold", {"vram": "20"}, "SettingsError: vram: '20' is ambiguous"),
        ("start_hold", {"duration": "2"}, "SettingsError: duration: '2' is ambiguous"),
        ("start_hold", {"duration": 2}, "duration: '2' is ambiguous"),
        ("start_hold", {"name": "two words"}, "is not a name"),
        ("wait", {"name": "nobody", "timeout_seconds": 600}, "less than or equal to 30"),
        ("wait", {"name": "nobody"}, "there is no hold or job 'nobody'"),
        ("resize", {"name": "nobody", "vram": "20"}, "vram: '20' is ambiguous"),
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
