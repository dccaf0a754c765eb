import asyncio
import json
import subprocess
import sys

import psutil
import pytest

import ferrule
from ferrule.agent import Answer, Usage
from ferrule.agent._fake import FakeProvider
from support import ROOT, alive, backend, config, governed, puppet, until, write

ASK = {"prompt": "go"}


def child(parent, name, *calls, servers=None, **manifest):
    """A subagent that makes these calls, and answers with the last result."""
    folder = parent / "subagents" / name
    write(folder / "agent.yaml", {"model": {"fake_script": "script.json"}, **manifest})
    steps = [{"tool_calls": [{"name": tool, "arguments": arguments}]} for tool, arguments in calls]
    write(folder / "script.json", steps or [{"content": f"{name} here"}])
    if servers:
        write(folder / "mcp.json", config(**servers))
    return folder


def connect(agent, **options):
    return ferrule.connect(agent, provider="fake", **options)


async def test_a_child_has_its_own_servers_and_releases_them(tmp_path):
    child(tmp_path, "scout", ("p__about", {}), servers={"p": puppet()}, agent={"summary": "Looks around."})
    async with connect(tmp_path) as session:
        assert [(tool.name, tool.kind, tool.description) for tool in session.tools] == [
            ("scout", "subagent", "Looks around.")
        ]
        result = await session.call("scout", ASK)
        assert not alive(json.loads(result.text)["pid"])


@pytest.mark.parametrize("ending", ["timeout", "cancel", "close"])
async def test_servers_are_released_however_it_ends(tmp_path, ending):
    events = []
    child(tmp_path, "slow", ("p__hang", {}), servers={"p": puppet(f"--for={tmp_path}")})
    async with connect(tmp_path, on_event=events.append) as session:
        call = asyncio.create_task(session.call("slow", ASK, timeout=2 if ending == "timeout" else None))
        await until(lambda: any(event.kind == "connected" for event in events))
        children = psutil.Process().children()
        (server,) = (each for each in children if alive(each.pid) and f"--for={tmp_path}" in each.cmdline())
        if ending == "cancel":
            call.cancel()
        elif ending == "close":
            await session.close()
        (outcome,) = await asyncio.gather(call, return_exceptions=True)
        assert isinstance(outcome, ferrule.CallTimeoutError) == (ending == "timeout")
        await until(lambda: not alive(server.pid))


async def test_a_governed_parent_needs_the_grant_and_its_children_are_governed(tmp_path):
    governed(tmp_path, grants=["agents.spawn:one"])
    child(tmp_path, "one", servers={"p": puppet()})
    child(tmp_path, "two")
    async with connect(tmp_path, approve=ferrule.approve_all) as session:
        result = await session.call("one", ASK)
        assert "mcp.connect:p is not granted" in result.text
        with pytest.raises(ferrule.DeniedError, match=r"agents\.spawn:two"):
            await session.call("two", ASK)


async def test_a_childs_failure_is_visible(tmp_path):
    (child(tmp_path, "mute") / "script.json").unlink()
    write(child(tmp_path, "broken") / "connections" / "x.toml", "kind = ")
    async with connect(tmp_path) as session:
        for name, arguments, cause in (("mute", ASK, "fake script"), ("broken", ASK, "x.toml"), ("mute", {}, "prompt")):
            result = await session.call(name, arguments)
            assert result.is_error and cause in result.text


async def test_an_answer_that_was_cut_short_says_so(tmp_path):
    class Wordy:
        async def complete(self, request):
            return ferrule.agent.Completion({"role": "assistant", "content": "It is"}, finish="length")

    child(tmp_path, "one")
    async with ferrule.connect(tmp_path, provider=Wordy()) as session:
        assert (await session.call("one", ASK)).text.startswith("It is\n[the answer was cut short")


async def test_depth_is_limited(tmp_path):
    child(child(tmp_path, "one", ("two", ASK)), "two")
    async with connect(tmp_path) as session:
        assert (await session.call("one", ASK)).text.startswith("two here")
    async with connect(tmp_path, limits={"max_subagent_depth": 1}) as session:
        assert "limits.max_subagent_depth" in (await session.call("one", ASK)).text


class Metered:
    """Every agent calls each of its subagents, or else a tool, and pays 10 and 1 tokens a step."""

    def __init__(self, tool):
        self.tool = tool

    async def complete(self, request):
        names = [tool.name for tool in request.tools.tools if tool.kind == "subagent"] or [self.tool]
        script = [{"tool_calls": [{"name": name, "arguments": ASK} for name in names]}]
        completion = await FakeProvider(script).complete(request)
        completion.usage = Usage(10, 1)
        return completion


async def test_usage_and_faults_reach_the_answer_once_from_any_depth(tmp_path):
    child(child(tmp_path, "one"), "deep", servers={"p": puppet()}, approval={"tools": {"p__echo": "deny"}})
    child(tmp_path, "two")
    async with ferrule.connect(tmp_path, provider=Metered("p__echo")) as session:
        for answer in await asyncio.gather(session.run("a"), session.run("b")):
            assert (answer.steps, answer.usage) == (2, Usage(80, 8))
            assert [type(fault) for fault in answer.faults] == [ferrule.DeniedError]
        answer = Answer()
        with pytest.raises(ferrule.DeniedError) as caught:
            await session.run("c", raise_faults=True, into=answer)
        assert answer.faults == [caught.value] and answer.usage.input_tokens >= 30


async def test_a_child_that_cannot_run_is_a_fault_and_one_out_of_steps_is_not(tmp_path):
    write(child(tmp_path, "broken") / "connections" / "x.toml", "kind = ")
    child(tmp_path, "hasty", runtime={"max_model_steps": 1})
    async with ferrule.connect(tmp_path, provider=Metered("any")) as session:
        answer = await session.run("a")
    assert [message.get("is_error") for message in answer.messages[2:4]] == [True, True]
    assert [type(fault) for fault in answer.faults] == [ferrule.DeclarationError]
    assert answer.usage == Usage(30, 3)


async def test_one_added_later_asks_and_the_others_stay_the_same(tmp_path):
    child(tmp_path, "old")
    async with connect(tmp_path) as session:
        (old,) = session.tools
        child(tmp_path, "new")
        await session.refresh()
        assert backend(session).registry.find("old") is old
        assert (await session.call("old", ASK)).text == "old here"
        with pytest.raises(ferrule.DeniedError, match="approval is needed"):
            await session.call("new", ASK)


def test_the_example_uses_all_four_kinds_in_one_run():
    main = ROOT / "examples" / "all-kinds" / "main.py"
    printed = subprocess.run([sys.executable, main], capture_output=True, text=True, check=True).stdout
    assert [line.split(maxsplit=2) for line in printed.splitlines()] == [
        ["subagent", "poet", "The river keeps its own slow time"],
        ["wasm", "count-words", "7"],
        ["mcp", "multiply", "42"],
        ["python", "invoice", "Pay the poet $0.42"],
    ]
