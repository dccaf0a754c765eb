"""A batch's progress and its closing summary, on stderr."""

from __future__ import annotations

import asyncio
import sys
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext
from datetime import timedelta
from time import monotonic

from ferrule._cli.output import counted, say
from ferrule._cli.run_view import one_line
from ferrule.batch import Summary
from ferrule.batch._records import RETRIED_KINDS

_BAR_SECONDS, _PLAIN_SECONDS = 0.2, 10.0
#: The rate is that of the last half minute, so that the estimate follows a change of pace.
_RATE_SECONDS = 30


@asynccontextmanager
async def showing_progress(summary: Summary) -> AsyncIterator[None]:
    at_terminal = sys.stderr.isatty()
    pause = _BAR_SECONDS if at_terminal else _PLAIN_SECONDS

    async def report(show: Callable[[str], None]) -> None:
        samples = deque([(monotonic(), 0)], maxlen=int(_RATE_SECONDS / pause) + 1)
        while True:
            await asyncio.sleep(pause)
            samples.append((monotonic(), summary.ran))
            show(progress_line(summary, (samples[-1][1] - samples[0][1]) / (samples[-1][0] - samples[0][0])))

    with _bar(summary) if at_terminal else nullcontext(say) as show:
        task = asyncio.create_task(report(show))
        try:
            yield
        finally:
            task.cancel()


def progress_line(summary: Summary, rate: float) -> str:
    eta = timedelta(seconds=round(summary.remaining / rate)) if rate else "unknown"
    errors, tokens = summary.errors.total() + summary.resumed_errors, summary.input_tokens + summary.output_tokens
    done = summary.total - summary.remaining
    return f"{done:,}/{summary.total:,} rows, {rate:,.1f}/s, ETA {eta}, {counted(errors, 'error')}, {tokens:,} tokens"


def closing_lines(summary: Summary, output: str, *, shares_all: bool) -> Iterator[str]:
    failed = summary.errors.total() + summary.resumed_errors
    ok = summary.total - summary.remaining - failed
    yield f"{counted(summary.total, 'row')}: {ok:,} ok, {counted(failed, 'error')}, in {output}"
    if summary.resumed:
        yield f"  {summary.resumed:,} already done"
    if summary.ran:
        pace = f"{summary.ran:,} ran in {summary.seconds:,.2f} s, {summary.ran / summary.seconds:,.1f}/s"
        yield f"  {pace}; {summary.input_tokens:,} tokens in, {summary.output_tokens:,} out"
    for finish, count in summary.incomplete.most_common():
        yield f"  {counted(count, 'answer')} not whole (finish: {one_line(finish)})"
    if summary.noticed:
        yield f"  {counted(summary.noticed, 'row')} with notices, first: {one_line(summary.first_notice, lines=3)}"
    for kind, count in summary.errors.most_common():
        yield f"  {counted(count, f'{kind} error')}, first: {one_line(summary.examples[kind])}"
    if summary.remaining:
        yield f"  {summary.remaining:,} not run; the same command resumes"
    if kinds := sorted({*summary.errors, *summary.resumed_kinds} - {"input"}):
        named = "" if set(kinds) <= set(RETRIED_KINDS) else f" {','.join(kinds)}"
        yield f"  --retry-errors{named} runs the failed rows again"
    if summary.throttled_seconds > summary.row_seconds / 2:
        yield f"  {summary.throttled_seconds / summary.row_seconds:.0%} of the rows' time went on rate limits"
    if summary.startup_seconds > summary.row_seconds / 2 and not shares_all:
        share = summary.startup_seconds / summary.row_seconds
        yield f"  {share:.0%} of the rows' time went on starting servers; if rows can't disturb each other, use --share"


@contextmanager
def _bar(summary: Summary) -> Iterator[Callable[[str], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = BarColumn(bar_width=None), TextColumn("{task.description}", markup=False)
    console = Console(stderr=True)
    with Progress(*columns, console=console, auto_refresh=False, transient=True, redirect_stderr=False) as bar:
        task = bar.add_task(progress_line(summary, 0), total=summary.total, completed=summary.resumed)
        yield lambda text: bar.update(task, description=text, completed=summary.total - summary.remaining, refresh=True)
