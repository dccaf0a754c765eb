"""ferrule alone, for comparing one revision with another: `pytest benches/test_calls.py --benchmark-autosave`."""

import asyncio
from contextlib import AsyncExitStack, ExitStack

import pytest

import ferrule
import servers
from matrix import NON_LATIN, deep_records
from race import QUOTED_MIB
from timing import copies

OPTIONS = {"approve": ferrule.approve_all, "allow_private": ["127.0.0.1"]}
TEXTS = {"short": "hello", "non-latin": NON_LATIN * 1000, "quoted-mib": QUOTED_MIB}

pytestmark = pytest.mark.benchmark(max_time=0.5)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("FERRULE_HOME", str(tmp_path / "home"))


@pytest.fixture(params=["stdio", "http", "sse"])
def agent(request, tmp_path):
    with ExitStack() as stack:
        stdio = request.param == "stdio"
        address = servers.command() if stdio else stack.enter_context(servers.listening(f"--{request.param}"))
        yield servers.write_agent(tmp_path / "agent", {"s": address})


@pytest.fixture
def session(agent):
    with ferrule.connect_sync(agent, **OPTIONS) as session:
        yield session


@pytest.mark.parametrize("text", TEXTS.values(), ids=TEXTS)
def test_blocking_call(benchmark, session, text):
    assert benchmark(lambda: session.call("s__echo", {"text": text}).text) == text


def test_structured_result(benchmark, session):
    records = deep_records(100)
    assert benchmark(lambda: session.call("s__reflect", records).structured) == records


@pytest.mark.parametrize("in_flight", [1, 64])
def test_1024_async_calls(benchmark, agent, in_flight):
    calls_each = 1024 // in_flight

    async def lane(text):
        return [(await session.call("s__echo", {"text": text})).text for _ in range(calls_each)]

    async def all_lanes():
        return await asyncio.gather(*(lane(str(number)) for number in range(in_flight)))

    with asyncio.Runner() as runner:
        stack = AsyncExitStack()
        session = runner.run(stack.enter_async_context(ferrule.connect(agent, **OPTIONS)))
        try:
            replies = benchmark(lambda: runner.run(all_lanes()))
        finally:
            runner.run(stack.aclose())
    assert replies == [[str(number)] * calls_each for number in range(in_flight)]


@pytest.mark.parametrize(("count", "tools"), [(1, 4), (20, 50), (1, 10_000)])
def test_open_and_close(benchmark, tmp_path, count, tools):
    agent = servers.write_agent(tmp_path / "agent", copies(count, "--tools", tools))

    def open_and_close():
        with ferrule.connect_sync(agent, **OPTIONS) as session:
            return len(session.tools)

    assert benchmark(open_and_close) == count * tools
