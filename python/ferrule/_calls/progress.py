"""Carries a call's progress to the caller's function, which may be slow, without holding up the call."""

from __future__ import annotations

import asyncio
import contextvars
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from ferrule._calls.call import Call, Handler
from ferrule._core import finite
from ferrule._mcp.results import ToolResult
from ferrule._support import background
from ferrule.errors import FerruleError

_MOST_WAITING, _MOST_WAITING_CHARS = 1000, 8 << 20
#: Once the call has ended: the seconds for catching up, and then for the latest report.
_GRACE = 0.1


@dataclass(frozen=True, slots=True)
class Progress:
    progress: float
    total: float | None = None
    message: str | None = None
    #: How many reports before this one were left out, because they came faster than they were taken.
    skipped: int = 0


class ProgressRelay:
    """Calls the function with one report at a time, in order. When it falls behind, the oldest are skipped."""

    def __init__(self, on_progress: Callable[[Progress], object]) -> None:
        self._on_progress = on_progress
        self._waiting: deque[Progress] = deque()
        self._chars = self._skipped = 0
        self._delivering: asyncio.Task[None] | None = None
        self._has_failed = False
        #: The caller's, which says where its callbacks run.
        self._context = contextvars.copy_context()

    def __call__(self, params: dict[str, Any], skipped: int) -> None:
        message = None if params.get("message") is None else str(params["message"])
        self._waiting.append(
            Progress(finite(params.get("progress")) or 0, finite(params.get("total")), message, skipped)
        )
        self._chars += len(message or "")
        while len(self._waiting) > (_MOST_WAITING if self._chars <= _MOST_WAITING_CHARS else 1):
            self._skip()
        if self._delivering is None or self._delivering.done():
            self._delivering = asyncio.create_task(self._deliver(), context=self._context)

    async def finish(self) -> None:
        if self._delivering is not None and (await asyncio.wait([self._delivering], timeout=_GRACE))[1]:
            while len(self._waiting) > 1:
                self._skip()
            await asyncio.wait([self._delivering], timeout=_GRACE)

    def close(self) -> None:
        if self._delivering is not None:
            self._delivering.cancel()
        self._on_progress = lambda progress: None

    async def _deliver(self) -> None:
        while self._waiting:
            progress = self._take()
            progress, self._skipped = replace(progress, skipped=progress.skipped + self._skipped), 0
            try:
                await background.call_back(self._on_progress, progress)
            except Exception as error:
                if not self._has_failed:
                    self._has_failed = True
                    warnings.warn(f"the on_progress callback raised {error!r}", RuntimeWarning, stacklevel=1)
            # A plain function never yields, and the call's end has to be noticed.
            await asyncio.sleep(0)

    def _take(self) -> Progress:
        progress = self._waiting.popleft()
        self._chars -= len(progress.message or "")
        return progress

    def _skip(self) -> None:
        self._skipped += self._take().skipped + 1


async def with_progress(handler: Handler, call: Call, on_progress: Callable[[Progress], object]) -> ToolResult:
    with closing(ProgressRelay(on_progress)) as relay:
        call.progress = relay
        try:
            result = await handler(call)
        except FerruleError:
            await relay.finish()
            raise
        await relay.finish()
        return result
