"""A call's cost for each kind of tool, each doing next to nothing: `pytest benches/test_tool_kinds.py`."""

import asyncio
import shutil
from pathlib import Path

import pytest

import ferrule
import servers

CALLS = {
    "mcp": ("s__echo", {"text": "1"}),
    "python-async": ("awaiting", {"text": "1"}),
    "python-sync": ("blocking", {"text": "1"}),
    "wasm": ("count-words", {"text": "one"}),
    "subagent": ("child", {"prompt": "one"}),
}
#: Calls a round, so that entering the loop does not count.
ROUND = 100

pytestmark = pytest.mark.benchmark(max_time=0.5)


def blocking(text: str) -> str:
    return text


async def awaiting(text: str) -> str:
    return text


@pytest.mark.parametrize(("name", "arguments"), CALLS.values(), ids=CALLS)
def test_100_calls(benchmark, tmp_path, name, arguments):
    agent = servers.write_agent(tmp_path / "agent", {"s": servers.command()})
    with (agent / "agent.yaml").open("a") as manifest:
        manifest.write("    tool.call:*: true\n    agents.spawn:*: true\n")
    shutil.copytree(Path(__file__).parents[1] / "examples" / "wasm" / "tools", agent / "tools")
    child = agent / "subagents" / "child"
    child.mkdir(parents=True)
    (child / "agent.yaml").write_text("model: {fake_script: script.json}")
    (child / "script.json").write_text('[{"content": "1"}]')

    async def calls():
        return [(await session.call(name, arguments)).text for _ in range(ROUND)]

    options = {"home": tmp_path / "home", "provider": "fake", "approve": ferrule.approve_all}
    session = ferrule.connect(agent, tools=[blocking, awaiting], **options)
    with ferrule.SyncSession(session), asyncio.Runner() as runner:
        assert benchmark(lambda: runner.run(calls())) == ["1"] * ROUND
