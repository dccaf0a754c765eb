"""`ferrule bench`"""

from __future__ import annotations

import asyncio
import sys
from pathlib import Path
from typing import Any

import click

from ferrule._cli import bench_view
from ferrule._cli.common import host_flags, opened, source_argument
from ferrule._cli.output import say, show_json
from ferrule._cli.signals import INTERRUPTED
from ferrule._cli.values import json_arguments
from ferrule.bench import Baseline, Bench, Call, Report, Threshold, read_scenario
from ferrule.bench import _descriptors as descriptors
from ferrule.bench import _html as html
from ferrule.errors import UsageError

_SETTINGS = ("copies", "concurrency", "rate", "duration", "warmup", "timeout", "sweep")
_EXAMPLES = """\b
Examples:
  ferrule bench mcp.json --copies 20
  ferrule bench examples/calc --tool multiply --args '{"a": 6, "b": 7}' --sweep
  ferrule bench mcp.json --scenario mix.yaml --rate 500 --threshold 'p99<20'
"""


@click.command("bench", epilog=_EXAMPLES)
@source_argument
@click.option("--tool", metavar="NAME", help="The tool to call; '*__NAME' is that tool on every server.")
@click.option("--args", "arguments", metavar="JSON", help="Its arguments, as a JSON object; - reads stdin.")
@click.option("--scenario", type=click.Path(), help="A weighted mix of calls, in YAML or JSON.")
@click.option("--copies", type=int, default=1, metavar="N", help="How many of each server to start.")
@click.option("--concurrency", "-c", type=int, metavar="C", help="Calls in flight, in all. Default: one a server.")
@click.option("--rate", type=float, metavar="R", help="Open loop: calls a second in all, timed from when each is due.")
@click.option("--duration", "-d", type=float, metavar="SECONDS", help="Default: 10, or 2 for each step of a sweep.")
@click.option("--warmup", type=float, metavar="SECONDS", help="Left out. Default: a tenth of the duration, at most 2.")
@click.option("--timeout", type=float, metavar="SECONDS", help="For each call, in place of the declared one.")
@click.option("--sweep", is_flag=True, help="Double the load until throughput levels off, and name the knee.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.option(
    "--html", "page", type=click.Path(dir_okay=False, writable=True, path_type=Path), help="Write a report with plots."
)
@click.option("--baseline", type=click.Path(), help="Fail if worse than this earlier --json report.")
@click.option("--tolerance", type=float, metavar="PERCENT", help="How much worse passes. Default: 10.")
@click.option("--threshold", "thresholds", multiple=True, metavar="RULE", help="Fail unless it holds, as in 'p99<20'.")
@host_flags
def command(
    source: str,
    tool: str | None,
    arguments: str | None,
    scenario: str | None,
    as_json: bool,
    page: Path | None,
    baseline: str | None,
    tolerance: float | None,
    thresholds: tuple[str, ...],
    **flags: Any,
) -> None:
    """Measure the servers of SOURCE under load. With no tool named, measure their start-up and discovery only.

    The calls are real, and one approval covers all that a run makes with the same tool and arguments.
    """
    # Check every option first, so that a mistake in one does not waste a whole run.
    bench = Bench(_calls(tool, arguments, scenario), **{name: flags.pop(name) for name in _SETTINGS})
    rules = [Threshold(text) for text in thresholds]
    old = _baseline(baseline, tolerance)
    if page:
        html.require_extra()
        html.check_destination(page)

    report = _measure(bench, source, flags)
    failures = [*_outright_failures(report), *(each for rule in rules for each in rule.failures(report))]
    if old:
        failures += old.failures(report)
        if differences := old.differences(report):
            report.notes.append(f"The baseline's run differs from this one in its {' and '.join(differences)}.")
    if as_json:
        show_json(report.as_dict() | {"failures": failures})
    else:
        bench_view.show_report(report)
    for line in (*(f"note: {note}" for note in report.notes), *(f"failed: {failure}" for failure in failures)):
        say(line)
    if page:
        html.save(page, html.to_html(report, failures))
    sys.exit(INTERRUPTED if report.interrupted else 1 if failures else 0)


def _calls(tool: str | None, arguments: str | None, scenario: str | None) -> list[Call]:
    if tool is None:
        if arguments is not None:
            raise UsageError("--args needs --tool")
        return [] if scenario is None else read_scenario(scenario)
    if scenario is not None:
        raise UsageError("give --tool or --scenario, not both")
    return [Call(tool, json_arguments(arguments or "{}"))]


def _baseline(path: str | None, tolerance: float | None) -> Baseline | None:
    if path is None:
        if tolerance is not None:
            raise UsageError("--tolerance needs --baseline")
        return None
    return Baseline(path) if tolerance is None else Baseline(path, tolerance)


def _measure(bench: Bench, source: str, flags: dict[str, Any]) -> Report:
    async def measure() -> Report:
        async with opened(source, flags) as session, bench_view.live(bench):
            return await bench.run(session)

    # Before the session opens, since its own servers may already be too many for the usual limit.
    descriptors.raise_limit()
    try:
        return asyncio.run(measure())
    except KeyboardInterrupt:
        if bench.report is None:
            raise
        return bench.report


def _outright_failures(report: Report) -> list[str]:
    if report.interrupted:
        return []
    failures = ["no call succeeded"] if report.mode != "startup" and report.calls == report.errors else []
    if missing := sum(group.copies - group.started for group in report.groups):
        failures.append(f"{missing:,} of {len(report.servers):,} servers did not start")
    failures += (f"{name} did not start" for name in report.missing)
    return failures
