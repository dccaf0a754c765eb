"""The report's plots, as Plotly figures in plain dicts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from html import escape
from typing import Any

from ferrule.bench._report import QUANTILES, Column, Figures, Report

Plot = dict[str, Any]

#: Past this many servers, lines for each would hide one another.
_MOST_LINES = 7
_COLOURS = ["#2563eb", "#ea8a00", "#0d9488", "#9333ea", "#db2777", "#65a30d", "#0891b2"]
_ALL = {"line": {"color": "#111827"}}
_OWN = {"line": {"color": "#6b7280", "dash": "dot"}}
_ERRORS = {"line": {"color": "#dc2626"}}
_FROM_ZERO = {"rangemode": "tozero"}


def plots(report: Report) -> Iterator[tuple[str, Plot]]:
    """Each with its title."""
    if report.sweep:
        yield from _sweep(report)
    if report.mode != "startup":
        yield from _under_load(report)
    yield from _by_server(report)


def _under_load(report: Report) -> Iterator[tuple[str, Plot]]:
    timeline, seconds = report.timeline, report.timeline.seconds

    def each_server(column: str) -> list[Plot]:
        few = report.servers if 1 < len(report.servers) <= _MOST_LINES else []
        lines = [
            _line(each.name, seconds, getattr(each.timeline, column), line={"color": colour})
            for each, colour in zip(few, _COLOURS, strict=False)
        ]
        return [_line("all servers", seconds, getattr(timeline, column), **_ALL), *lines]

    errors = [_line("errors", seconds, timeline.errors_per_second, **_ERRORS)] if report.errors else []
    yield "Throughput", _plot([*each_server("calls_per_second"), *errors], "seconds", "calls/s")
    lines = [_line(name, seconds, getattr(timeline, f"{name}_ms")) for name in ("p50", "p99", "max")]
    yield "Latency over time", _plot(lines, "seconds", "ms", y=_log_axis(lines))
    parts: Sequence[Any] = report.groups if len(report.groups) > 1 else report.tools
    lines = [_percentile_line(part.name, part) for part in parts] if 1 < len(parts) <= _MOST_LINES else []
    lines.append(_percentile_line("all calls", report, **_ALL))
    yield "Latency by percentile", _plot(lines, "percentile", "ms", x={"type": "category"}, y=_log_axis(lines))
    own = _line("ferrule", seconds, timeline.client_cpu_percent, **_OWN)
    yield "CPU", _plot([*each_server("cpu_percent"), own], "seconds", "% of a core")
    own = _line("ferrule", seconds, timeline.client_memory_mib, **_OWN)
    yield "Memory", _plot([*each_server("memory_mib"), own], "seconds", "resident MiB")


def _by_server(report: Report) -> Iterator[tuple[str, Plot]]:
    servers = report.servers
    names = [escape(server.name) for server in servers]
    few = len(servers) <= _MOST_LINES * 2
    axis = {"type": "category", "showgrid": False, "showticklabels": few}
    style = {"type": "bar"} if few else {"mode": "markers", "marker": {"size": 4}}

    def plot(unit: str, **series: Column) -> Plot:
        traces = [{"name": name, "x": names, "y": values, **style} for name, values in series.items()]
        return _plot(traces, "" if few else f"{len(servers):,} servers", unit, x=axis)

    start, listing = [each.start_ms for each in servers], [each.list_ms for each in servers]
    yield "Time to start and to list tools", plot("ms", start=start, list=listing)
    if report.mode == "startup":
        yield "Memory of each server", plot("resident MiB", memory=[each.memory_mib for each in servers])
    elif len(servers) > _MOST_LINES:
        latency = {name: [each.latency_ms[name] for each in servers] for name in ("p50", "p99")}
        yield "Latency of each server", plot("ms", **latency)
        yield "Throughput of each server", plot("calls/s", successes=[each.calls_per_second for each in servers])


def _sweep(report: Report) -> Iterator[tuple[str, Plot]]:
    steps = report.sweep
    loads = [step.level.rate or step.level.concurrency for step in steps]
    title = "calls in flight" if report.mode == "closed" else "calls/s offered"
    axis = {"type": "log", "tickvals": loads}
    lines = [_line("throughput", loads, [step.calls_per_second for step in steps])]
    if knee := report.knee:
        marker = {"size": 14, "symbol": "circle-open", "color": "#dc2626", "line": {"width": 2}}
        lines.append(
            _line("knee", [knee.rate or knee.concurrency], [report.calls_per_second], mode="markers", marker=marker)
        )
    yield "Throughput as load rises", _plot(lines, title, "calls/s", x=axis)
    lines = [_line(name, loads, [step.latency_ms[name] for step in steps]) for name in ("p50", "p99")]
    yield "Latency as load rises", _plot(lines, title, "ms", x=axis, y=_log_axis(lines))


def _percentile_line(name: str, figures: Figures, **style: Any) -> Plot:
    return _line(name, list(QUANTILES), list(figures.latency_ms.values()), **style)


def _log_axis(lines: list[Plot]) -> Plot:
    """Ticks at 1, 2 and 5 while they fit, and then only at powers of ten."""
    values = [value for line in lines for value in line["y"] if value] or [1]
    span = max(values) / min(values)
    return {"type": "log", "tickformat": ",~r", "dtick": 1 if span > 500 else "D2" if span > 5 else None}


def _line(name: str, x: Sequence[object], y: Column, **style: Any) -> Plot:
    # Plotly reads tags in labels.
    mode = "lines+markers" if len(x) < 15 else "lines"
    return {"name": escape(name), "x": x, "y": y, "mode": mode, "marker": {"size": 5}, **style}


def _plot(traces: list[Plot], x_title: str, y_title: str, x: Plot = _FROM_ZERO, y: Plot = _FROM_ZERO) -> Plot:
    axis = {"gridcolor": "#eceef1", "zerolinecolor": "#d1d5db", "automargin": True}
    return {
        "data": [trace for trace in traces if any(value is not None for value in trace["y"])],
        "layout": {
            "xaxis": {"title": {"text": x_title}, **axis, **x},
            "yaxis": {"title": {"text": y_title}, **axis, **y},
            "colorway": _COLOURS,
            "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#374151"},
            "margin": {"l": 56, "r": 12, "t": 28, "b": 40},
            "showlegend": True,
            "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
            "hovermode": "x unified",
        },
    }
