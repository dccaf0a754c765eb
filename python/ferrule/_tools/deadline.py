"""A timeout for the tools that run in this process."""

from __future__ import annotations

import asyncio
import types
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from time import monotonic
from typing import Any, TypeVar

from ferrule._mcp.results import ToolResult
from ferrule.errors import CallTimeoutError

T = TypeVar("T")
_Call = Coroutine[Any, Any, ToolResult]


async def within(
    timeout: float | None, default: tuple[float, str], name: str, begin: Callable[[T], _Call], argument: T
) -> ToolResult:
    """`default` is the seconds that apply without a `timeout`, and the limit that sets them."""
    start, call = monotonic(), begin(argument)
    # A timer costs as much as a small call does, and one that never waits needs none.
    try:
        awaited = call.send(None)
    except StopIteration as ended:
        result: ToolResult = ended.value
        return result
    seconds = timeout or default[0]
    with suppress(TimeoutError):
        async with asyncio.timeout(start + seconds - monotonic()) as deadline:
            result = await _resumed(call, awaited)
        # A tool that caught its cancellation has returned only a part.
        if not deadline.expired():
            return result
    source = "" if timeout else f" (limits.{default[1]}; a call may pass its own timeout)"
    raise CallTimeoutError(f"{name} did not finish within {seconds:g} s{source}")


@types.coroutine
def _resumed(call: _Call, awaited: object) -> Generator[Any, Any, ToolResult]:
    """Goes on with a coroutine that has stopped at `awaited`."""
    try:
        while True:
            try:
                sent = yield awaited
            except BaseException as error:
                awaited = call.throw(error)
            else:
                awaited = call.send(sent)
    except StopIteration as ended:
        result: ToolResult = ended.value
        return result
