"""Shows on stderr how far calls have come, as their servers report it."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ferrule._calls.progress import Progress
from ferrule._cli.output import say, single_line, status_line
from ferrule._core import scrub

#: The least seconds between two drawings of the terminal's line, and between two plain lines about one call.
_REDRAW, _REPEAT = 0.1, 2.0
_LONGEST_MESSAGE = 200


class ProgressView:
    """For any number of calls at once, on one event loop: one rewritten line at a terminal, else plain lines."""

    def __init__(self) -> None:
        self._at_terminal = sys.stderr is not None and sys.stderr.isatty()
        #: Each call's name and latest report. Without a terminal, only until it has been printed.
        self._latest: dict[object, tuple[str, Progress]] = {}
        self._has_news = False
        self._pause: asyncio.TimerHandle | None = None

    @contextmanager
    def following(self, name: str) -> Iterator[Callable[[Progress], None]]:
        """Gives the `on_progress` for one call, which is made within the block."""
        call = object()

        def on_progress(progress: Progress) -> None:
            self._latest[call] = name, progress
            self._changed()

        try:
            yield on_progress
        finally:
            if self._latest.pop(call, None):
                status_line.erase()
                self._changed()

    def _changed(self) -> None:
        self._has_news = True
        if self._pause is None:
            self._show()

    def _show(self) -> None:
        """Reports that come during the pause after it are not lost: the latest is shown when that ends."""
        self._pause = None
        if not (self._has_news and self._latest):
            return
        self._pause = asyncio.get_running_loop().call_later(_REDRAW if self._at_terminal else _REPEAT, self._show)
        if status_line.is_held:
            return
        self._has_news = False
        lines = [_describe(name, progress) for name, progress in self._latest.values()]
        if self._at_terminal:
            status_line.draw(" | ".join(lines))
        else:
            say("\n".join(lines))
            self._latest.clear()


def _describe(name: str, report: Progress) -> str:
    """Such as "docs__index: 3/4 (75%) reading guide.md"."""
    # A server may send anything at all in place of a number.
    try:
        amount = f"{report.progress:,.12g}"
        if report.total:
            amount += f"/{report.total:,.12g} ({report.progress / report.total:.0%})"
    except (TypeError, ValueError, OverflowError):
        amount = ""
    # Scrubbed before it is cut, since half a secret would not be recognised.
    message = scrub(report.message or "")
    return single_line(f"{name}: {amount} {message[:_LONGEST_MESSAGE]}{'…' * (len(message) > _LONGEST_MESSAGE)}")
