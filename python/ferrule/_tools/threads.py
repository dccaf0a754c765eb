"""Threads for sync functions. They are kept between calls, since starting one costs more than a small call.

Not a ThreadPoolExecutor: that has a size, which stuck functions would use up, and it waits for them at exit.
"""

from __future__ import annotations

import asyncio
import contextvars
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from ferrule._support.background import start_thread

_Job = tuple[Callable[[], Any], contextvars.Context, asyncio.Future[Any]]

_IDLE_SECONDS = 5
#: The inbox of each idle thread. Whoever takes one out owns that thread.
_idle: list[SimpleQueue[_Job]] = []


def off_loop(function: Callable[[], Any]) -> asyncio.Future[Any]:
    """Start `function`, which must not raise, at once and in the caller's context."""
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        start_thread(partial(_serve, inbox), "ferrule-function")
    future = asyncio.get_running_loop().create_future()
    inbox.put((function, contextvars.copy_context(), future))
    return future


def _serve(inbox: SimpleQueue[_Job]) -> None:
    while True:
        try:
            _run(inbox, *inbox.get(timeout=_IDLE_SECONDS))
        except Empty:
            with suppress(ValueError):  # just taken, so a job is on its way
                return _idle.remove(inbox)


def _run(
    inbox: SimpleQueue[_Job], function: Callable[[], Any], context: contextvars.Context, future: asyncio.Future[Any]
) -> None:
    value = None if future.cancelled() else context.run(function)
    _idle.append(inbox)
    with suppress(RuntimeError):  # the loop has closed
        future.get_loop().call_soon_threadsafe(_settle, future, value)


def _settle(future: asyncio.Future[Any], value: object) -> None:
    if not future.cancelled():
        future.set_result(value)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)
