"""A whole run: the gate, the copies, a warm-up, the load or a sweep of loads, and the report."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ferrule._servers.pool import Pool
from ferrule._session.session import Session, backend_of
from ferrule.bench import _descriptors as descriptors
from ferrule.bench import _notes as notes
from ferrule.bench import _summary as summary
from ferrule.bench._fleet import Fleet
from ferrule.bench._logins import Login, logins_of
from ferrule.bench._phase import Phase
from ferrule.bench._report import Level, Report
from ferrule.bench._scenario import EVERY_SERVER, Call, MixEntry, permit
from ferrule.bench._sweep import MOST_CONCURRENCY, MOST_RATE, doubled, knee
from ferrule.bench._usage import Sample, Sampler
from ferrule.errors import DeniedError, UsageError

_MOST_SERVERS = 20_000
_LONGEST_SECONDS = 30 * 86_400
#: How many calls an open loop lets pile up, unless told.
_OPEN_CONCURRENCY = 1000


@dataclass(slots=True)
class BenchProgress:
    """For a live view: the servers, and the load that is on now with what it is for."""

    fleet: Fleet | None = None
    current: tuple[str, Phase] | None = None


def progress_of(bench: Bench) -> BenchProgress:
    return bench._progress


class Bench:
    """`await Bench(calls, ...).run(session)`. With no calls it measures start-up and discovery only."""

    def __init__(
        self,
        calls: Iterable[Call] = (),
        *,
        copies: int = 1,
        concurrency: int | None = None,
        rate: float | None = None,
        duration: float | None = None,
        warmup: float | None = None,
        timeout: float | None = None,
        sweep: bool = False,
    ) -> None:
        """`concurrency` and `rate` are totals over all servers. Times are in seconds."""
        _check_range("copies", copies, 1, _MOST_SERVERS, whole=True)
        _check_range("concurrency", concurrency, 1, MOST_CONCURRENCY, whole=True)
        _check_range("rate", rate, 0.001, MOST_RATE)
        _check_range("duration", duration, 0.001, _LONGEST_SECONDS)
        _check_range("warmup", warmup, 0, _LONGEST_SECONDS)
        _check_range("timeout", timeout, 0.001, _LONGEST_SECONDS)
        calls = list(calls) if isinstance(calls, Iterable) else calls
        if not isinstance(calls, list) or not all(isinstance(call, Call) for call in calls):
            raise UsageError('the calls must be a list such as [Call("multiply", {"a": 6})], or read_scenario(path)')
        load = {"concurrency": concurrency, "rate": rate, "duration": duration, "warmup": warmup, "timeout": timeout}
        given = [name for name, value in load.items() if value is not None] + ["sweep"] * bool(sweep)
        if given and not calls:
            raise UsageError(f"{given[0]} has no effect without calls to make: name a tool, or a scenario")
        self._calls, self._copies, self._concurrency, self._rate = calls, copies, concurrency, rate
        self._duration = duration or (2 if sweep else 10)
        self._warmup = min(self._duration / 10, 2) if warmup is None else warmup
        self._timeout, self._sweep = timeout, sweep
        self._progress = BenchProgress()
        #: Set when a run ends, even by being cancelled.
        self.report: Report | None = None

    async def run(self, session: Session) -> Report:
        """The session's servers are the first copies, and stay open; the others are closed however the run ends."""
        self.report, self._progress, backend = None, BenchProgress(), backend_of(session)
        await backend.verify()
        mix = await permit(backend, self._calls)
        if not 0 < (count := len(backend.pools) * self._copies) <= _MOST_SERVERS:
            raise UsageError(f"a run takes from 1 to {_MOST_SERVERS:,} servers, and this one has {count:,}")
        level = self._first_level(mix)
        descriptors.make_room(_descriptors_for(backend.pools, self._copies, mix, level))
        fleet = self._progress.fleet = Fleet(backend.pools.values(), self._copies)
        run = _Run(fleet, mix, self._timeout)
        try:
            try:
                await fleet.start()
                run.logins = logins_of(fleet)
                run.note_idle()
                if mix:
                    await self._apply_load(run, level)
            except asyncio.CancelledError:
                self.report = run.report(session, swept=self._sweep, interrupted=True)
                raise
            self.report = run.report(session, swept=self._sweep, interrupted=False)
            return self.report
        finally:
            self._progress.current = None
            await fleet.close()

    def _first_level(self, mix: Sequence[MixEntry]) -> Level:
        called = len({each.tool.server for each in mix}) * self._copies
        usual = called if self._rate is None else max(called, _OPEN_CONCURRENCY)
        return Level(self._concurrency or usual, self._rate)

    async def _apply_load(self, run: _Run, first: Level) -> None:
        if self._warmup:
            run.warmup = run.phase(first, self._warmup)
            self._progress.current = "Warming up", run.warmup
            await run.warmup.run()
        level: Level | None = first
        while level is not None:
            run.phases.append(phase := run.phase(level, self._duration))
            self._progress.current = f"Step {len(run.phases)}" if self._sweep else "Measuring", phase
            await phase.run()
            throughputs = list(map(summary.throughput, run.phases))
            level = doubled(level) if self._sweep and throughputs[-1] and knee(throughputs) is None else None


class _Run:
    """What one run has measured so far."""

    def __init__(self, fleet: Fleet, mix: Sequence[MixEntry], timeout: float | None) -> None:
        self.warmup: Phase | None = None
        self.phases: list[Phase] = []
        self.logins: list[Login] = []
        self._fleet, self._mix, self._timeout = fleet, mix, timeout
        self._sampler = Sampler()
        self._idle: Sample | None = None

    def note_idle(self) -> Sample:
        self._fleet.count_deaths()
        self._idle = self._sampler.sample([member.pid for member in self._fleet.members])
        return self._idle

    def phase(self, level: Level, duration: float) -> Phase:
        return Phase(self._fleet, self.logins, self._sampler, self._mix, level, duration, self._timeout)

    def report(self, session: Session, *, swept: bool, interrupted: bool) -> Report:
        # A step that was cut short would pass for a flat one.
        phases = self.phases[:-1] if interrupted and len(self.phases) > 1 else self.phases
        warmup = self.warmup.totals["overall"] if self.warmup else summary.NOTHING
        warmup_errors = sum(warmup["errors"].values())
        warmup_calls = warmup["successes"] + warmup_errors
        idle = self._idle or self.note_idle()
        report = summary.summarise(
            self._fleet, self._mix, phases, idle, swept=swept, interrupted=interrupted, warmup_calls=warmup_calls
        )
        report.notes += (f"Skipped {each.server}: {each.message}" for each in session.diagnostics if not each.tool)
        if not self._mix or any(each.call.tool.startswith(EVERY_SERVER) for each in self._mix):
            failed = (each for each in session.diagnostics if not each.tool and not isinstance(each.error, DeniedError))
            report.missing = [each.server for each in failed]
        report.notes += notes.about_servers(report)
        if renewed := ", ".join(login.name for login in self.logins if login.was_renewed):
            refused = f"; {report.unauthorized:,} calls refused meanwhile are left out" * bool(report.unauthorized)
            report.notes.append(f"The OAuth token of {renewed} was renewed{refused}.")
        if warmup_errors and not report.errors:
            report.notes.append(f"{warmup_errors:,} calls failed in the warm-up.")
        if phase := summary.headline(phases):
            report.client.bottleneck = notes.is_bottleneck(report, phase)
            report.notes += notes.about_load(report, phase)
        return report


def _descriptors_for(pools: Mapping[str, Pool], copies: int, mix: Sequence[MixEntry], level: Level) -> int:
    # Over HTTP/1.1 each call in flight has a socket. How many an open loop reaches depends on the server.
    remote = level.rate is None and any(pools[each.tool.server].first.spec.transport != "stdio" for each in mix)
    return len(pools) * (copies - 1) * descriptors.PER_SERVER + level.concurrency * remote


def _check_range(name: str, value: float | None, least: float, most: float, *, whole: bool = False) -> None:
    fits = isinstance(value, int if whole else int | float) and math.isfinite(value) and least <= value <= most
    if value is not None and not fits:
        raise UsageError(f"{name} must be a {'whole ' * whole}number from {least:g} to {most:,}, not {value!r}")
