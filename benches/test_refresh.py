"""A refresh with nothing changed, which every turn pays. The target is under 2 ms at 100 servers."""

import asyncio

import pytest

import ferrule
import servers
from timing import allow_many_servers, copies

TARGET_SECONDS_A_SERVER = 0.002 / 100


@pytest.mark.benchmark(max_time=0.3)
@pytest.mark.parametrize("count", [100, 1000])
@pytest.mark.parametrize("answer", [ferrule.Decision.SESSION, ferrule.Decision.ALWAYS], ids=["approved", "trusted"])
def test_idle_refresh(benchmark, tmp_path, count, answer):
    allow_many_servers()
    agent = servers.write_agent(tmp_path / "agent", copies(count))
    connecting = ferrule.connect(agent, approve=lambda request: answer, home=tmp_path / "home")
    with asyncio.Runner() as runner:
        session = runner.run(connecting.__aenter__())
        assert len({tool.server for tool in session.tools}) == count
        benchmark(lambda: runner.run(session.refresh()))
        runner.run(session.close())
    assert benchmark.disabled or benchmark.stats["median"] < count * TARGET_SECONDS_A_SERVER
