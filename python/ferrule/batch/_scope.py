"""The running row, for the code under the model loop that has to know which one it is working for."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import perf_counter
from typing import Literal

from ferrule.agent import Answer
from ferrule.batch._records import Timings


class RowScope:
    __slots__ = ("_left", "_waits", "answer", "deadline", "timings")

    def __init__(self) -> None:
        self.answer = Answer()
        self.timings = Timings()
        self.deadline: asyncio.Timeout | None = None
        self._waits = 0
        self._left = 0.0

    @contextmanager
    def waiting(self, reason: Literal["startup", "throttled"]) -> Iterator[None]:
        """Stops the row's clock: a queue that the batch made is no fault of the row's."""
        start, deadline, now = perf_counter(), self.deadline, asyncio.get_running_loop().time
        self._waits += 1
        if self._waits == 1 and deadline and not deadline.expired():
            self._left = (deadline.when() or 0) - now()
            deadline.reschedule(None)
        try:
            yield
        finally:
            self._waits -= 1
            if not self._waits:
                setattr(self.timings, reason, getattr(self.timings, reason) + perf_counter() - start)
                if self.deadline and not self.deadline.expired():
                    self.deadline.reschedule(now() + self._left)


current: ContextVar[RowScope] = ContextVar("row")
