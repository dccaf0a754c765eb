"""A benchmark outlives its token, and a batch signs in when it is told how."""

import asyncio
from contextlib import asynccontextmanager

import ferrule
from ferrule.batch import Batch
from ferrule.bench import Bench, Call
from ferrule.bench._runner import progress_of
from support import until


@asynccontextmanager
async def running(source, browse):
    await ferrule.Host(login=browse).login(source, "s")
    bench = Bench([Call("s__read")], copies=2, rate=100, duration=60, warmup=0)
    async with ferrule.connect(source) as session:
        task = asyncio.create_task(bench.run(session))
        await until(lambda: progress_of(bench).current)
        yield bench
        task.cancel()
        await asyncio.wait([task])


async def test_a_token_is_renewed_before_it_expires(site, source, browse):
    site.lifetime = 3
    async with running(source, browse) as bench:
        site.lifetime = 3600
        [old], site.refusals = site.access, []
        await until(lambda: progress_of(bench).fleet.pools[0].first.transport.auth.current != f"Bearer {old}")
        served = len(site.runs)
        await until(lambda: len(site.runs) > served + 10)
        del site.access[old]
        await until(lambda: len(site.runs) > served + 20)
    assert (site.refusals, site.grants.count("refresh_token"), bench.report.errors) == ([], 1, 0)
    assert "The OAuth token of s was renewed." in bench.report.notes


async def test_calls_that_a_revoked_token_lost_are_no_errors(site, source, browse):
    async with running(source, browse) as bench:
        refusals = progress_of(bench).current[1].refusals
        for _ in range(2):
            before = refusals.count
            site.access.clear()
            await until(lambda before=before: refusals.count > before)
    report = bench.report
    assert (report.errors, site.grants.count("refresh_token")) == (0, 2) and report.unauthorized > 1
    assert not any(each.errors for each in (*report.tools, *report.groups, *report.servers))
    assert not any(report.timeline.errors_per_second)


async def test_they_are_errors_if_no_new_token_comes(site, source, browse):
    async with running(source, browse) as bench:
        site.outage = True
        site.access.clear()
        await until(lambda: progress_of(bench).fleet.members[0].problem)
    assert bench.report.errors_by_kind["unauthorized"] > 0 == bench.report.unauthorized


async def test_a_batch_uses_its_login_callback(source, browse):
    async with Batch(source, [{"tool": "s__read"}], login=browse) as batch:
        assert (await batch.run()).ok == 1
