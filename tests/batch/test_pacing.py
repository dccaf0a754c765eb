import asyncio
import threading
from collections import Counter

import pytest

from ferrule.agent import Completion, RateLimitedError, Usage
from ferrule.batch import Batch, BatchStoppedError
from ferrule.batch import _pacing as pacing
from ferrule.errors import ModelError
from support import config

DONE = {"role": "assistant", "content": "done"}


async def run(count, **options):
    async with Batch(config(), map(str, range(count)), **options) as batch:
        return await batch.run()


@pytest.fixture
def clock(monkeypatch):
    """The pacer's time, which passes only while it sleeps."""
    now, sleep = [1000.0], asyncio.sleep

    async def skip(seconds):
        now[0] += seconds and max(seconds, 1e-6)
        await sleep(0)

    monkeypatch.setattr(pacing, "monotonic", lambda: now[0])
    monkeypatch.setattr(asyncio, "sleep", skip)
    return lambda: now[0] - 1000


class Timed:
    def __init__(self, clock, usage):
        self.clock, self.usage, self.times = clock, usage, []

    async def complete(self, request):
        self.times.append(self.clock())
        await asyncio.sleep(0)
        return Completion(dict(DONE), self.usage)


@pytest.mark.parametrize("limit", [{"requests_per_minute": 30}, {"tokens_per_minute": 3000}])
async def test_a_limit_a_minute_is_kept_and_used(clock, limit):
    model = Timed(clock, Usage(90, 10))
    summary = await run(61, provider=model, concurrency=64, **limit)
    assert summary.ok == 61
    assert model.times == pytest.approx(range(0, 121, 2), abs=0.1)


async def test_tokens_are_estimated_where_none_are_reported(clock):
    model = Timed(clock, Usage())
    await run(10, provider=model, tokens_per_minute=20)
    assert model.times[-1] > 300


async def test_waiting_for_a_limit_is_not_the_rows_time():
    summary = await run(12, provider="fake", requests_per_minute=1200, row_timeout=0.3)
    assert summary.ok == 12 and summary.throttled_seconds > 0


async def test_concurrency_backs_off_on_429_and_recovers(clock):
    class Narrow:
        """Takes four at once for its first 200 answers, and then any number."""

        active = answered = refused = widest = 0

        async def complete(self, request):
            if self.answered < 200 and self.active >= 4:
                self.refused += 1
                await asyncio.sleep(0)
                raise RateLimitedError("slow down")
            self.active += 1
            self.widest = max(self.widest, self.active)
            for _ in range(200):
                await asyncio.sleep(0)
            self.active -= 1
            self.answered += 1
            return Completion(dict(DONE))

    model = Narrow()
    summary = await run(900, provider=model, concurrency=32)
    assert summary.ok == 900
    assert 0 < model.refused < 100 and model.widest == 32


async def test_retry_after_is_waited_out_and_an_endless_429_stops_the_batch(clock):
    class Closed:
        def __init__(self):
            self.times = []

        async def complete(self, request):
            self.times.append(clock())
            raise RateLimitedError("quota", retry_after=10)

    model = Closed()
    with pytest.raises(BatchStoppedError, match="quota"):
        await run(1000, provider=model, concurrency=1, max_failures=3)
    assert model.times[:3] == pytest.approx([0, 10, 20])
    assert len(model.times) < 30


async def test_real_429s_and_500s_cost_no_row(endpoint):
    seen, lock = Counter(), threading.Lock()

    def refuse(prompt):
        with lock:
            seen[prompt] += 1
        if seen[prompt] == 1 and prompt[-1] in "37":
            return 429 if prompt[-1] == "3" else 500, {"retry-after-ms": 5}
        return None

    endpoint.refuse = refuse
    summary = await run(40, base_url=endpoint.url)
    assert (summary.ok, summary.input_tokens, len(endpoint.requests)) == (40, 280, 48)
    assert not any(request.get("stream") for request in endpoint.requests)


async def test_quick_failures_among_slow_successes_are_no_reason_to_stop():
    class Mixed:
        failed = 0
        all_failed = asyncio.Event()

        async def complete(self, request):
            if int(request.messages[0]["content"]) % 2:
                self.failed += 1
                if self.failed == 50:
                    self.all_failed.set()
                raise ModelError("refused")
            await self.all_failed.wait()
            return Completion(dict(DONE))

    summary = await run(100, provider=Mixed(), concurrency=100)
    assert (summary.ok, summary.errors) == (50, {"model": 50})


async def test_bad_rows_among_failures_do_not_keep_a_batch_going(endpoint):
    endpoint.refuse = lambda prompt: (401, {})
    rows = ["hi" if number % 5 else "" for number in range(500)]
    async with Batch(config(), rows, base_url=endpoint.url, concurrency=2, max_failures=10) as batch:
        with pytest.raises(BatchStoppedError):
            await batch.run()
    assert len(endpoint.requests) < 50
