"""A timeout for the tools that run in this process."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable

from ferrule.errors import CallTimeoutError
from ferrule.protocol.results import ToolResult


async def within(seconds: float | None, name: str, call: Awaitable[ToolResult]) -> ToolResult:
    if seconds is None:
        return await call
    try:
        async with asyncio.timeout(seconds):
            return await call
    except TimeoutError:
        raise CallTimeoutError(f"{name} did not finish within {seconds:g} s") from None
