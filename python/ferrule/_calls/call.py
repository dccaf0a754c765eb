"""One call, as a value."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any, TypeVar

from ferrule._mcp.link import RESERVED_META
from ferrule._mcp.results import ToolResult
from ferrule._servers.pool import Lease
from ferrule._support import background
from ferrule.errors import UsageError

T = TypeVar("T")

Arguments = Mapping[str, Any]
#: Gets the params of each MCP progress notification, and how many were skipped before it, on the caller's loop.
ProgressSink = Callable[[dict[str, Any], int], object]


class Call:
    __slots__ = ("arguments", "blocking", "lease", "meta", "name", "progress", "timeout", "waited")

    def __init__(
        self,
        name: str,
        arguments: Arguments | None = None,
        timeout: float | None = None,
        meta: Mapping[str, Any] | None = None,
        lease: Lease | None = None,
    ) -> None:
        """Raises UsageError for what no tool could take."""
        self.name = name
        self.arguments: Arguments = arguments if type(arguments) is dict else _mapping("arguments", arguments)
        self.timeout = timeout if timeout is None else _seconds(timeout)
        #: Sent to an MCP server as `_meta`.
        self.meta = meta if meta is None else _meta(meta)
        #: Whose copy of a server it goes to, where callers have their own.
        self.lease = lease
        self.progress: ProgressSink | None = None
        #: The caller's thread has no event loop, so whatever has to wait does so through `wait`.
        self.blocking = False
        #: The seconds of `timeout` that have gone on starting a server.
        self.waited = 0.0

    def wait(self, work: Coroutine[Any, Any, T]) -> Awaitable[T]:
        return _blocked(work) if self.blocking else work


#: A call's way from some point on to its answer.
Handler = Callable[[Call], Awaitable[ToolResult]]


def run_blocking(handler: Handler, call: Call) -> ToolResult:
    """The same handlers serve a thread with no event loop: a blocking call never suspends them."""
    call.blocking = True
    try:
        next(handler(call).__await__())
    except StopIteration as ended:
        result: ToolResult = ended.value
        return result
    raise AssertionError("a handler waited without `Call.wait`")


async def _blocked(work: Coroutine[Any, Any, T]) -> T:
    return background.wait(work)


def _mapping(what: str, value: object) -> Arguments:
    if value is not None and not isinstance(value, Mapping):
        raise UsageError(f"a call's {what} must be a mapping, not {type(value).__name__}")
    return value or {}


def _seconds(timeout: Any) -> float:
    if isinstance(timeout, str) or not hasattr(timeout, "__float__") or not timeout > 0:
        raise UsageError(f"a timeout must be a number of seconds above 0, not {timeout!r}")
    return float(timeout)


def _meta(meta: object) -> dict[str, Any]:
    if taken := RESERVED_META.intersection(given := dict(_mapping("meta", meta))):
        raise UsageError(f"meta cannot have {min(taken)}, which ferrule sets itself")
    return given
