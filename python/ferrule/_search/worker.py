"""Slow work, kept off every event loop."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from ferrule._support import background

T = TypeVar("T")


class Worker:
    """Runs functions in a thread, one at a time, for callers on any loop."""

    def __init__(self) -> None:
        self._queue = asyncio.Lock()
        # A cancelled caller leaves the queue while its function is still running.
        self._running = threading.Lock()

    async def run(self, function: Callable[..., T], *args: Any) -> T:
        def alone() -> T:
            with self._running:
                return function(*args)

        async def in_turn() -> T:
            async with self._queue:
                return await background.in_thread(alone)

        return await background.run(in_turn())
