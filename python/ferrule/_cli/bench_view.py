"""`ferrule bench` at the terminal: a live view on stderr, then tables on stdout."""

from __future__ import annotations

import asyncio
import sys
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, TypeVar

from ferrule._cli.output import inert, show
from ferrule.bench import Bench, Report
from ferrule.bench import _tables as tables
from ferrule.bench._fleet import Fleet
from ferrule.bench._report import Column, Figures, figure
from ferrule.bench._runner import progress_of

if TYPE_CHECKING:
    from rich.console import RenderableType

F = TypeVar("F", bound=Figures)

_MOST_ROWS = 20
_BARS = "▁▂▃▄▅▆▇█"
_WIDTH = 40


@asynccontextmanager
async def live(bench: Bench) -> AsyncIterator[None]:
    drawing = asyncio.create_task(_draw(bench)) if sys.stderr.isatty() else None
    try:
        yield
    finally:
        if drawing is not None:
            drawing.cancel()
            await asyncio.wait([drawing])


def show_report(report: Report) -> None:
    show(report.title)
    if report.sweep:
        _show_table(tables.sweep(report))
    if report.knee:
        show(f"\nThe knee is at {report.knee}: more load gains little. The figures below are for that step.")
    overall = [("all", report)] if len(report.groups) > 1 else []
    groups = [*_slowest(tables.groups(report), "servers"), *overall]
    if report.mode != "startup":
        _show_table(tables.load("Server", groups))
    if tools := tables.tools(report):
        _show_table(tables.load("Tool", _slowest(tools, "tools")))
    _show_table(tables.costs("Server", groups))
    show("")
    for line in tables.errors(report):
        show(f"Errors: {line}")
    show(tables.client(report))


def _slowest(rows: Sequence[tuple[str, F]], things: str) -> Sequence[tuple[str, F]]:
    if len(rows) <= _MOST_ROWS:
        return rows
    show(f"\nThe worst {_MOST_ROWS} of {len(rows):,} {things}; --json and --html have them all.")
    return sorted(rows, key=lambda row: (row[1].errors, row[1].latency_ms["p99"] or 0), reverse=True)[:_MOST_ROWS]


def _show_table(content: tables.Table) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(content.head[0], overflow="fold")
    for heading in content.head[1:]:
        table.add_column(heading, justify="right", no_wrap=True)
    for row in content.rows:
        table.add_row(*(Text(inert(cell)) for cell in row))
    # Nothing is folded to fit a file.
    Console(width=None if sys.stdout.isatty() else 1000).print("", table)


async def _draw(bench: Bench) -> None:
    from rich.console import Console
    from rich.live import Live

    # Approval prompts may need the terminal until the servers begin to start.
    while (fleet := progress_of(bench).fleet) is None:
        await asyncio.sleep(0.05)
    with Live(console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False) as view:
        while True:
            view.update(_progress(bench, fleet), refresh=True)
            await asyncio.sleep(0.25)


def _progress(bench: Bench, fleet: Fleet) -> RenderableType:
    from rich.progress_bar import ProgressBar
    from rich.table import Table

    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", min_width=10)
    running = f"{fleet.running:,} of {len(fleet.members):,} running"
    if bench.report is not None:
        grid.add_row("Closing")
        return grid
    if (current := progress_of(bench).current) is None:
        grid.add_row("Starting", ProgressBar(len(fleet.members), fleet.running, _WIDTH), running)
        return grid
    stage, phase = current
    elapsed, timeline = time.monotonic() - phase.started_at, phase.timeline
    waiting = f"waiting for {phase.in_flight:,} calls"
    clock = f"{elapsed:.0f} of {phase.duration:g} s" if elapsed < phase.duration else waiting
    grid.add_row(stage, ProgressBar(phase.duration, elapsed, _WIDTH), clock)
    deaths = sum(member.deaths for member in fleet.members)
    grid.add_row("Load", f"{phase.level}; {running}", f"[red]{deaths:,} died" if deaths else "")
    for label, column in (
        ("Calls/s", timeline.calls_per_second),
        ("Errors/s", timeline.errors_per_second),
        ("p50 ms", timeline.p50_ms),
        ("p99 ms", timeline.p99_ms),
        ("Server CPU %", timeline.cpu_percent),
        ("Server MiB", timeline.memory_mib),
        ("Own CPU %", timeline.client_cpu_percent),
    ):
        grid.add_row(label, f"[cyan]{_sparkline(column[-_WIDTH:])}", figure(column[-1] if column else None))
    return grid


def _sparkline(values: Column) -> str:
    top = max(filter(None, values), default=1)
    return "".join(" " if value is None else _BARS[round(value / top * (len(_BARS) - 1))] for value in values)
