"""Turns what was counted into a report."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median
from typing import TYPE_CHECKING, Any

from ferrule._core import Failure, Reply
from ferrule._mcp.failures import quoted, translate
from ferrule._mcp.results import ToolResult
from ferrule.bench import _sweep as sweep
from ferrule.bench._fleet import Fleet, Member
from ferrule.bench._phase import Phase
from ferrule.bench._report import (
    ClientReport,
    Column,
    GroupReport,
    Report,
    ServerReport,
    Step,
    Timeline,
    ToolReport,
    Trace,
    latencies,
    of_known,
)
from ferrule.bench._scenario import MixEntry
from ferrule.bench._usage import Sample

if TYPE_CHECKING:
    from ferrule._core import _Figures

NOTHING: _Figures = {"successes": 0, "errors": {}, "latency_ms": []}


def throughput(phase: Phase) -> float:
    return float(_figures(phase.totals["overall"], phase.totals["seconds"])["calls_per_second"])


def headline(phases: Sequence[Phase]) -> Phase | None:
    knee = sweep.knee(list(map(throughput, phases)))
    return max(phases, key=throughput, default=None) if knee is None else phases[knee]


def summarise(
    fleet: Fleet, mix: Sequence[MixEntry], phases: Sequence[Phase], idle: Sample, *, swept: bool, **facts: Any
) -> Report:
    """`idle` was taken before any load. `facts` are further fields of the report."""
    phase = headline(phases)
    totals = phase.totals if phase else None
    seconds = totals["seconds"] if totals else 0.0
    timeline = phase.timeline if phase else Timeline()
    servers = [_server(member, phase, idle) for member in fleet.members]
    groups = []
    for group, server in enumerate(pool.first for pool in fleet.pools):
        copies = [servers[member.index] for member in fleet.group(group)]
        groups.append(
            GroupReport(
                **_figures(totals["groups"][group] if totals else NOTHING, seconds),
                **_costs(copies),
                name=server.spec.id,
                transport=server.spec.transport,
                copies=fleet.copies,
                started=sum(copy.start_ms is not None for copy in copies),
                tools=len(server.tools.listing.items),
                serial=not server.spec.parallel,
            )
        )
    steps = [Step(**_figures(each.totals["overall"], each.totals["seconds"]), level=each.level) for each in phases]
    knee = sweep.knee([step.calls_per_second for step in steps])
    return Report(
        **_figures(totals["overall"] if totals else NOTHING, seconds),
        **_costs(servers),
        **facts,
        mode="startup" if phase is None else "closed" if phase.level.rate is None else "open",
        level=phase.level if phase else None,
        copies=fleet.copies,
        seconds=seconds,
        unsent=totals["unsent"] if totals else 0,
        unfinished=totals["unfinished"] if totals else 0,
        unauthorized=phase.refusals.count if phase else 0,
        client=ClientReport(
            cpu_percent=_mean(timeline.client_cpu_percent, timeline),
            memory_mib=round(max([idle.own.memory_mib, *filter(None, timeline.client_memory_mib)]), 1),
            lag_ms=latencies(totals["lag_ms"] if totals else None),
        ),
        sweep=steps if swept else [],
        knee=None if knee is None else steps[knee].level,
        groups=groups,
        tools=_tools(mix, phase) if phase else [],
        servers=servers,
        timeline=timeline,
    )


def _figures(counted: _Figures, seconds: float) -> dict[str, Any]:
    errors = sum(counted["errors"].values())
    return {
        "calls": counted["successes"] + errors,
        "errors": errors,
        "errors_by_kind": counted["errors"],
        "calls_per_second": round(counted["successes"] / seconds, 3) if seconds else 0.0,
        "latency_ms": latencies(counted["latency_ms"]),
    }


def _server(member: Member, phase: Phase | None, idle: Sample) -> ServerReport:
    trace, at_rest = phase.traces[member.index] if phase else Trace(), idle.trees[member.index]
    counted = (phase.totals["servers"][member.index], phase.totals["seconds"]) if phase else (NOTHING, 0)
    return ServerReport(
        **_figures(*counted),
        name=member.name,
        server=member.server.spec.id,
        start_ms=member.start_ms and round(member.start_ms, 3),
        list_ms=member.list_ms and round(member.list_ms, 3),
        deaths=member.deaths,
        problem=member.problem,
        cpu_percent=_mean(trace.cpu_percent, phase.timeline) if phase else None,
        memory_mib=of_known(max, [at_rest.memory_mib if at_rest else None, *trace.memory_mib]),
        timeline=trace,
    )


def _costs(servers: Sequence[ServerReport]) -> dict[str, Any]:
    return {
        "start_ms": of_known(median, (server.start_ms for server in servers)),
        "list_ms": of_known(median, (server.list_ms for server in servers)),
        "deaths": sum(server.deaths for server in servers),
        "cpu_percent": of_known(sum, (server.cpu_percent for server in servers)),
        "memory_mib": of_known(sum, (server.memory_mib for server in servers)),
    }


def _tools(mix: Sequence[MixEntry], phase: Phase) -> list[ToolReport]:
    tools = [
        ToolReport(
            **_figures(counted, phase.totals["seconds"]),
            name=each.name,
            server=each.tool.server,
            weight=each.call.weight,
            error_examples={},
        )
        for each, counted in zip(mix, phase.totals["entries"], strict=True)
    ]
    for (entry, kind), outcome in sorted(phase.examples.items()):
        if kind in tools[entry].errors_by_kind:
            tools[entry].error_examples[kind] = _error_text(outcome, mix[entry])
    return tools


def _error_text(outcome: Reply | Failure, entry: MixEntry) -> str:
    if isinstance(outcome, Failure):
        return translate(outcome, entry.tool.server, entry.tool.name, "the timeout").message
    if not outcome.is_error:
        return "the server asked for more input, which a benchmark does not give"
    return quoted(ToolResult(outcome).text)


def _mean(column: Column, timeline: Timeline) -> float | None:
    """Each point weighs as much as the time that it covers."""
    spans = (end - start for start, end in zip([0, *timeline.seconds], timeline.seconds, strict=False))
    known = [(value, span) for value, span in zip(column, spans, strict=True) if value is not None]
    seconds = sum(span for _, span in known)
    return round(sum(value * span for value, span in known) / seconds, 3) if seconds else None
