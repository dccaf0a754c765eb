"""The loop's cost: `pytest benches/test_agent.py`. A run is two steps of the model and one tool call."""

import asyncio

import pytest

import ferrule
import servers
from ferrule._config.options import Endpoint, HostOptions
from ferrule._core import dumps, loads
from ferrule.agent._apis.chat import ChatProvider

RUNS = 100
CALL = {"id": "call_1", "type": "function", "function": {"name": "s__echo", "arguments": '{"text":"hello"}'}}
REPLIES = {
    "user": dumps({"choices": [{"message": {"tool_calls": [CALL]}}]}),
    "tool": dumps({"choices": [{"message": {"content": "hello"}}]}),
}

pytestmark = pytest.mark.benchmark(max_time=0.5, min_rounds=3)
tool_counts = pytest.mark.parametrize("tools", [10, 100, 1000])


class Unsent(ChatProvider):
    """Builds each request and parses a reply, with no bytes sent in between."""

    async def complete(self, request):
        self.body(request)
        return self.parse(loads(REPLIES[request.messages[-1]["role"]]))


def time_runs(benchmark, folder, tools, **options):
    agent = servers.write_agent(folder / "agent", {"s": servers.command("--tools", tools)})
    session = ferrule.connect(agent, approve=ferrule.approve_all, home=folder, **options)

    async def runs():
        return [await session.run("hello") for _ in range(RUNS)]

    with asyncio.Runner() as runner:
        runner.run(session.__aenter__())
        try:
            assert len(session.tools) == tools
            answers = benchmark(lambda: runner.run(runs()))
        finally:
            runner.run(session.close())
    assert {(answer.output, answer.messages[2]["content"], answer.steps) for answer in answers} == {
        ("hello", "hello", 2)
    }


@tool_counts
def test_100_runs_without_sending(benchmark, tmp_path, tools):
    provider = Unsent(Endpoint(base_url="http://127.0.0.1/v1"), "m", HostOptions(home=tmp_path))
    time_runs(benchmark, tmp_path, tools, provider=provider)


@tool_counts
def test_100_runs_over_http(benchmark, tmp_path, tools):
    with servers.listening("--model") as url:
        time_runs(benchmark, tmp_path, tools, base_url=url, model="m")
