"""The report's tables as plain cells, for the terminal and the page alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ferrule.bench._report import Costs, Figures, Report, figure

_LOAD = ["Calls", "Errors", "Calls/s", "p50 ms", "p90 ms", "p99 ms", "Max ms"]
_COSTS = ["Start ms", "List ms", "CPU %", "Memory MiB", "Deaths"]
_MOST_ERROR_LINES = 20


class Table(NamedTuple):
    """The first column holds names, and the others numbers."""

    head: list[str]
    rows: list[list[str]]


def load(heading: str, rows: Sequence[tuple[str, Figures]]) -> Table:
    return Table([heading, *_LOAD], [[name, *_load_cells(each)] for name, each in rows])


def costs(heading: str, rows: Sequence[tuple[str, Costs]]) -> Table:
    return Table([heading, *_COSTS], [[name, *_cost_cells(each)] for name, each in rows])


def whole(heading: str, rows: Sequence[tuple[str, Costs]], report: Report) -> Table:
    """Both sets of columns, unless no load was applied."""
    if report.mode == "startup":
        return costs(heading, rows)
    return Table([heading, *_LOAD, *_COSTS], [[name, *_load_cells(each), *_cost_cells(each)] for name, each in rows])


def groups(report: Report) -> list[tuple[str, Costs]]:
    """A row for each declared server."""
    return [
        (f"{each.name} ({each.started:,} copies)" if each.copies > 1 else each.name, each) for each in report.groups
    ]


def tools(report: Report) -> list[tuple[str, Figures]]:
    """A row for each call of the mix; none where they would repeat the servers' rows."""
    repeats = len(report.tools) == len({tool.server for tool in report.tools})
    return [] if repeats else [(tool.name, tool) for tool in report.tools]


def sweep(report: Report) -> Table:
    return load("Load", [(f"{step.level}{' (knee)' * (step.level == report.knee)}", step) for step in report.sweep])


def errors(report: Report) -> list[str]:
    """Each tool's errors of each kind, the most frequent first, with the first words that came with one."""
    found = [(count, kind, tool) for tool in report.tools for kind, count in tool.errors_by_kind.items()]
    found.sort(key=lambda each: -each[0])
    lines = []
    for count, kind, tool in found[:_MOST_ERROR_LINES]:
        words = "the call fell due while no copy was running" if kind == "down" else tool.error_examples[kind]
        lines.append(f"{count:,} {kind} from {tool.name} on {tool.server} ({words})")
    if rest := found[_MOST_ERROR_LINES:]:
        lines.append(f"{sum(count for count, _, _ in rest):,} more, which --json lists")
    return lines


def client(report: Report) -> str:
    own = report.client
    cpu = "" if own.cpu_percent is None else f"{figure(own.cpu_percent)}% of a core and "
    lag = own.lag_ms
    late = f" It sent calls {figure(lag['p50'])} ms late at p50, {figure(lag['p99'])} at p99." if lag["p50"] else ""
    warmup = f" {report.warmup_calls:,} warm-up calls are left out." if report.warmup_calls else ""
    return f"ferrule itself used {cpu}{figure(own.memory_mib)} MiB.{late}{warmup}"


def _load_cells(each: Figures) -> list[str]:
    latency = (each.latency_ms[name] for name in ("p50", "p90", "p99", "max"))
    return list(map(figure, (each.calls, each.errors, each.calls_per_second, *latency)))


def _cost_cells(each: Costs) -> list[str]:
    return list(map(figure, (each.start_ms, each.list_ms, each.cpu_percent, each.memory_mib, each.deaths)))
