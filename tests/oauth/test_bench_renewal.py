"""A benchmark outlives its token."""

import asyncio
import json

import ferrule
from ferrule.bench import Bench, Call
from support import until


async def test_every_copy_gets_the_renewed_token(site, source, browse, home):
    await ferrule.Host(login=browse).login(source, "s")
    [record] = (home / "oauth").glob("*.json")
    bench = Bench([Call("s__read")], copies=2, rate=100, duration=60, warmup=0)
    async with ferrule.connect(source) as session:
        running = asyncio.create_task(bench.run(session))
        await until(lambda: site.runs)
        stored = json.loads(record.read_text())
        stored["tokens"]["expires_at"] = 1
        (expired := record.with_suffix(".new")).write_text(json.dumps(stored))
        site.access.clear()
        expired.replace(record)
        await until(lambda: bench.fleet.renewed)
        served = len(site.runs) + 10
        await until(lambda: len(site.runs) > served)
        refused = len(site.refusals)
        await until(lambda: len(site.runs) > served + 10)
        running.cancel()
        await asyncio.wait([running])
    assert (len(site.refusals), site.grants.count("refresh_token")) == (refused, 1)
    assert any("token of s was renewed" in note for note in bench.report.notes)
