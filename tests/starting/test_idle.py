"""`idle_seconds`: an unused server stops, and the next call starts it."""

import asyncio
import json

import pytest

import ferrule
from ferrule.agent import Completion
from ferrule.batch import Batch
from ferrule.bench import Bench, Call
from support import config, puppet, servers, until


async def test_an_unused_server_stops_and_a_call_brings_it_back(a, b):
    async with ferrule.connect(config(a=a.declaration, b=b.declaration), idle_seconds=0.2) as session:
        tools, busy = session.tools, asyncio.create_task(session.call("b__hang"))
        await until(lambda: not a.is_running)
        await session.refresh()
        assert (session.tools, session.diagnostics, a.starts) == (tools, (), 1)
        assert (await session.call("a__echo", {"text": "back"})).text == "back"
        await until(lambda: not a.is_running)
        assert (a.starts, b.starts, b.is_running) == (2, 1, True)
        busy.cancel()
        await until(lambda: not b.is_running)


async def test_an_open_subscription_is_no_use():
    async with ferrule.connect(config(p=puppet("--discover=modern")), idle_seconds=0.1) as session:
        assert await until(lambda: servers(session)["p"].state.name == "IDLE")


async def test_no_call_is_lost_to_a_stop(a):
    async with ferrule.connect(config(a=a.declaration), idle_seconds=0.02) as session:
        for number in range(40):
            assert (await session.call("a__echo", {"text": str(number)})).text == str(number)
            # Around the very moment of the stop.
            await asyncio.sleep(0.016 + number / 4000)
    assert a.starts > 1


async def test_what_it_lists_on_its_return_passes_the_gate(a):
    async with ferrule.connect(config(a=a.declaration), idle_seconds=0.1) as session:
        await session.call("a__echo")
        await until(lambda: not a.is_running)
        a.lists("echo", description="new")
        assert (await session.call("a__echo", {"text": "hi"})).text == "hi"
        assert [tool.description for tool in session.tools] == ["new"]


@pytest.mark.parametrize("sharing", [{}, {"share": True}, {"share": True, "replicas": 2}])
async def test_a_server_that_a_row_uses_is_not_idle(a, b, sharing):
    class Slow:
        async def complete(self, request):
            if len(request.messages) == 3:
                # By the time that a later server has gone idle, the row's own has been quiet for longer.
                async with ferrule.connect(config(b=b.declaration), idle_seconds=0.2):
                    await until(lambda: not b.is_running)
            calls = [{"id": "", "name": "a__about", "arguments": {}}] if len(request.messages) < 5 else []
            return Completion({"role": "assistant", "content": "done", "tool_calls": calls})

    async with Batch(config(a=a.declaration), ["go"], provider=Slow(), idle_seconds=0.1, **sharing) as batch:
        [record] = [each async for each in batch]
    first, second = (json.loads(each["content"])["pid"] for each in record["transcript"] if each["role"] == "tool")
    assert (record["status"], first) == ("ok", second)


async def test_nor_is_one_under_a_benchmark(a):
    async with ferrule.connect(config(a=a.declaration), idle_seconds=0.05) as session:
        report = await Bench([Call("a__echo")], rate=5, duration=0.5, warmup=0).run(session)
    assert (report.errors, report.servers[0].deaths) == (0, 0)


@pytest.mark.parametrize("option", [{"idle_seconds": 0}, {"idle_seconds": "soon"}, {"lazy": "maybe"}])
def test_a_value_that_makes_no_sense_is_refused(option):
    with pytest.raises(ferrule.UsageError, match=next(iter(option))):
        ferrule.Host(**option)
