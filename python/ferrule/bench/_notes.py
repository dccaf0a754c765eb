"""What a reader must know to trust the figures: above all, when they describe something other than the servers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ferrule.bench._phase import Phase
from ferrule.bench._report import Report, figure

#: In percent.
_SATURATED = 90
#: The share of a latency that the generator's lateness may be without remark, and the least worth one.
_LAG_SHARE, _LEAST_LAG_MS = 0.25, 0.5
_MOST_NAMES = 3


def is_bottleneck(report: Report, phase: Phase) -> bool:
    """One of ferrule's threads was never idle, and not merely because the servers kept it from a core."""
    return phase.busiest_thread >= _SATURATED and (report.client.cpu_percent or 0) >= _SATURATED / 2


def about_servers(report: Report) -> Iterator[str]:
    if report.interrupted:
        cut_off = f"; {report.unfinished:,} calls in flight are not counted" if report.unfinished else ""
        yield f"The run was interrupted{cut_off}."
    troubled: dict[tuple[bool, str], list[str]] = {}
    for server in report.servers:
        if server.problem is not None:
            troubled.setdefault((server.deaths > 0, server.problem), []).append(server.name)
    for (died, problem), names in list(troubled.items())[:10]:
        yield f"{_some(names)}{' died' if died else ''}: {problem}"


def about_load(report: Report, phase: Phase) -> Iterator[str]:
    level, client = phase.level, report.client
    if client.bottleneck:
        yield f"ferrule was the bottleneck, at {figure(client.cpu_percent)}% of a core: the servers may be faster."
    elif phase.machine_busy >= _SATURATED:
        yield f"This machine's cores were {phase.machine_busy:.0f}% busy: with more, the servers may be faster."
    called = [group for group in report.groups if group.calls]
    overlapping = level.rate is not None or report.sweep or level.concurrency > 1
    if overlapping and (serial := [group.name for group in called if group.serial]):
        yield (
            f"The declaration of {_some(serial)} holds calls to one at a time, so latency includes a wait for a turn."
            " Set supports_parallel_tool_calls: true to lift that."
        )
    if held := phase.totals["held"] + report.unsent:
        never = f", and {report.unsent:,} of them were never sent" if report.unsent else ""
        yield f"{held:,} calls fell due while the most allowed, {level.concurrency:,}, were in flight{never}."
    for name in ("p50", "p99"):
        lag, latency = client.lag_ms[name] or 0, report.latency_ms[name]
        if latency and lag > max(latency * _LAG_SHARE, _LEAST_LAG_MS):
            yield f"ferrule sent calls up to {figure(lag)} ms late at {name}, which is part of that latency."
    if report.sweep and report.knee is None:
        yield "The sweep ended before throughput levelled off; these are the figures of its fastest step."


def _some(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {more:,} more" if more > 0 else "")
