"""One stretch of steady load. The core makes the calls; this watches them, and keeps the timeline."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import psutil

from ferrule._core import Failure, Load, Reply
from ferrule._tools.mcp import McpTool, attach
from ferrule.bench._fleet import Fleet, Member
from ferrule.bench._logins import Login, Refusals
from ferrule.bench._report import QUANTILES, Level, Timeline, Trace, latencies, of_known
from ferrule.bench._scenario import MixEntry
from ferrule.bench._usage import Sample, Sampler
from ferrule.errors import UnknownToolError

if TYPE_CHECKING:
    from ferrule._core import _Totals

_WATCH_SECONDS = 0.1
#: Sampling takes at most this share of a core, however many processes there are.
_SAMPLING_SHARE = 0.05
#: Over all servers' traces, which bounds their memory in a long run.
_MOST_POINTS = 100_000


class Phase:
    totals: _Totals
    examples: dict[tuple[int, str], Reply | Failure]

    def __init__(
        self,
        fleet: Fleet,
        logins: Sequence[Login],
        sampler: Sampler,
        mix: Sequence[MixEntry],
        level: Level,
        duration: float,
        timeout: float | None,
    ) -> None:
        self.level, self.duration = level, duration
        self.timeline = Timeline()
        self.traces = [Trace() for _ in fleet.members]
        self.started_at = time.monotonic()
        #: In percent of the time, and of all cores.
        self.busiest_thread = self.machine_busy = 0.0
        self.in_flight = 0
        self._fleet, self._sampler = fleet, sampler
        specs = {pool.first.spec.id: (group, pool.first.spec) for group, pool in enumerate(fleet.pools)}
        self._tools: list[list[McpTool]] = [[] for _ in specs]
        entries = []
        for each in mix:
            group, spec = specs[each.tool.server]
            self._tools[group].append(each.tool)
            entries.append((group, each.call.weight, each.call.args, timeout or spec.timeout_seconds))
        quantiles = list(QUANTILES.values())
        self._load = Load((len(specs), fleet.copies), entries, level.concurrency, level.rate, duration, quantiles)
        self._successes = [0] * len(fleet.members)
        self.refusals = Refusals(logins, [group for group, *_ in entries])
        self._refused = 0

    async def run(self) -> None:
        """Even if it is cancelled, `totals` then holds what was measured."""
        self._fleet.restart_dead()
        self._fleet.on_restart = self._attach
        for member in self._fleet.members:
            self._attach(member)
        sample = self._sample()
        threads = self._sampler.thread_seconds()
        psutil.cpu_percent()
        self.started_at = self._counted_at = time.monotonic()
        running = asyncio.create_task(_generate(self._load))
        try:
            while not (await asyncio.wait([running], timeout=_WATCH_SECONDS))[0]:
                self._fleet.restart_dead()
                self.in_flight = self._load.in_flight
                await self.refusals.poll(self._load)
                if self._is_point_due(sample):
                    sample = self._add_point(sample)
            running.result()
            await self.refusals.poll(self._load, is_last=True)
        finally:
            self._load.stop()
            running.cancel()
            self.totals, self.examples = self._load.totals(), self._load.examples()
            self.refusals.leave_out(self.totals)
            self.machine_busy = psutil.cpu_percent()
            spent = (now - threads.get(thread, 0) for thread, now in self._sampler.thread_seconds().items())
            self.busiest_thread = 100 * max(spent, default=0) / (time.monotonic() - self.started_at)
            self._add_point(sample)
            self._fleet.count_deaths()
            # A sweep keeps every phase, and with many servers their histograms are most of its memory.
            self._fleet.on_restart = None
            del self._load

    def _attach(self, member: Member) -> None:
        try:
            if member.connection is not None:
                attach(self._load, member.index, member.server, self._tools[member.index // self._fleet.copies])
        except UnknownToolError as error:
            member.problem = f"it was not called: {error.message}"

    def _sample(self) -> Sample:
        return self._sampler.sample([member.pid for member in self._fleet.members])

    def _is_point_due(self, last: Sample) -> bool:
        points = min(_MOST_POINTS / len(self.traces), 2000)
        gap = max(min(0.5, self.duration / 10), self.duration / points, last.cost / _SAMPLING_SHARE)
        now = time.monotonic()
        # The end adds a point, which must not be left a sliver of time.
        return now - self._counted_at >= gap and abs(self.started_at + self.duration - now) > gap / 2

    def _add_point(self, before: Sample) -> Sample:
        now, interval, successes = time.monotonic(), self._load.take_interval(), self._load.successes()
        seconds = max(now - self._counted_at, 1e-3)
        after = self._sample()
        percent = 100 / max(after.at - before.at, 1e-3)
        for trace, old, new, count, counted in zip(
            self.traces, before.trees, after.trees, successes, self._successes, strict=True
        ):
            trace.calls_per_second.append(round((count - counted) / seconds, 1))
            spent = max(new.cpu_seconds - old.cpu_seconds, 0) if old and new else None
            trace.cpu_percent.append(None if spent is None else round(spent * percent, 3))
            trace.memory_mib.append(round(new.memory_mib, 2) if new else None)
        latency = latencies(interval["latency_ms"])
        errors = max(sum(interval["errors"].values()) - (self.refusals.count - self._refused), 0)
        self.timeline.add(
            seconds=now - self.started_at,
            calls_per_second=interval["successes"] / seconds,
            errors_per_second=errors / seconds,
            p50_ms=latency["p50"],
            p99_ms=latency["p99"],
            max_ms=latency["max"],
            cpu_percent=of_known(sum, (trace.cpu_percent[-1] for trace in self.traces)),
            memory_mib=sum(tree.memory_mib for tree in after.trees if tree) if any(after.trees) else None,
            client_cpu_percent=(after.own.cpu_seconds - before.own.cpu_seconds) * percent,
            client_memory_mib=after.own.memory_mib,
        )
        self._counted_at, self._successes, self._refused = now, successes, self.refusals.count
        return after


async def _generate(load: Load) -> None:
    await load.run()
