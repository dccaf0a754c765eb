"""Which copy of a server a row talks to: one of its own, or one of a few that all rows share.

The registry is the same for every row. Its tools look up the row's copy when they are called, so a row pays nothing
for the servers that it leaves alone.
"""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from contextvars import ContextVar
from operator import attrgetter
from typing import Any

from ferrule._calls.tool import Arguments, ProgressSink, Tool
from ferrule._mcp.link import Link
from ferrule._mcp.results import ToolResult
from ferrule._servers.supervisor import Server
from ferrule._support import background
from ferrule._tools.mcp import McpTool
from ferrule.batch._scope import current
from ferrule.errors import ServerLostError


class Copy:
    def __init__(self, server: Server, starts: asyncio.Semaphore) -> None:
        self.server = server
        self.rows = 0
        self.tools: dict[str, McpTool] = {}
        #: The connection that its row's calls have gone to.
        self.used: Link | None = None
        #: How often that connection's session had been forgotten when the row's first call was answered.
        self.renewals = 0
        self._starts = starts
        self._starting: asyncio.Task[None] | None = None

    @property
    def is_up(self) -> bool:
        link = self.server.link
        return link is not None and link.connection.ending is None

    def start(self) -> asyncio.Task[None]:
        if self._starting is None or self._starting.done():
            self._starting = background.start(self._start())
        return self._starting

    async def close(self) -> None:
        if self._starting:
            self._starting.cancel()
        await self.server.close()

    async def _start(self) -> None:
        async with self._starts:
            await self.server.live_link()


class Pool(ABC):
    """The copies of one declared server. The first is the one that discovery started."""

    isolates: bool

    def __init__(self, server: Server, starts: asyncio.Semaphore) -> None:
        # Never started, so nothing that a row does can change what later copies are made from.
        self._mould = server.twin()
        self._starts = starts
        self._copies = {Copy(server, starts)}

    @abstractmethod
    def take(self) -> Copy: ...

    @abstractmethod
    async def give_back(self, copy: Copy) -> None: ...

    async def close(self) -> None:
        await asyncio.gather(*(copy.close() for copy in self._copies))

    def _new(self) -> Copy:
        self._copies.add(copy := Copy(self._mould.twin(), self._starts))
        return copy


class Replicas(Pool):
    isolates = False

    def __init__(self, server: Server, starts: asyncio.Semaphore, count: int) -> None:
        super().__init__(server, starts)
        self._replicas = [*self._copies, *(self._new() for _ in range(count - 1))]

    def take(self) -> Copy:
        copy = min(self._replicas, key=attrgetter("rows"))
        copy.rows += 1
        return copy

    async def give_back(self, copy: Copy) -> None:
        copy.rows -= 1


class Isolated(Pool):
    """Keeps one more spare each time that a row has to wait, so a server that no row calls gets none."""

    isolates = True

    def __init__(self, server: Server, starts: asyncio.Semaphore, most_spares: int) -> None:
        super().__init__(server, starts)
        self._spares = deque(self._copies)
        self._wanted, self._most = min(1, most_spares), most_spares

    def take(self) -> Copy:
        copy = self._spares.popleft() if self._spares else self._new()
        if not copy.is_up:
            copy.start()
            self._wanted = min(self._wanted + 1, self._most)
        while len(self._spares) < self._wanted:
            self._spares.append(spare := self._new())
            spare.start()
        return copy

    async def give_back(self, copy: Copy) -> None:
        await copy.close()
        self._copies.remove(copy)


#: The copies that the running row, or a subagent within it, has called.
taken: ContextVar[dict[Pool, Copy]] = ContextVar("copies")


class PooledTool(Tool):
    """Stands in for an MCP tool, and calls it on the running row's copy of the server."""

    kind = "mcp"

    def __init__(self, tool: McpTool, pool: Pool) -> None:
        self.name, self.rule = tool.name, tool.rule
        self._tool, self._pool = tool, pool

    @property
    def definition(self) -> dict[str, Any]:
        return self._tool.definition

    @property
    def server(self) -> str:
        return self._tool.server

    @property
    def aliases(self) -> tuple[str, ...]:
        return self._tool.aliases

    @property
    def not_for_models(self) -> str | None:
        return self._tool.not_for_models

    @property
    def origin(self) -> str:
        return self._tool.origin

    async def _invoke(self, arguments: Arguments, timeout: float | None, progress: ProgressSink | None) -> ToolResult:
        copies, pool = taken.get(), self._pool
        if (copy := copies.get(pool)) is None:
            copy = copies[pool] = pool.take()
        if not copy.is_up and not copy.used:
            with current.get().waiting("startup"):
                await asyncio.shield(copy.start())
        is_first = not copy.used
        if pool.isolates:
            if is_first:
                copy.used = copy.server.link
            self._check_same(copy)
        if (tool := copy.tools.get(self.name)) is None:
            tool = copy.tools[self.name] = self._tool.on(copy.server)
        result = await tool._invoke(arguments, timeout, progress)
        if pool.isolates:
            # A spare's session may have expired while it waited, when it held nothing of the row's.
            renewals = copy.used.connection.renewals if copy.used else 0
            if is_first:
                copy.renewals = renewals
            elif renewals > copy.renewals:
                raise ServerLostError("the server forgot the row's session, and its state with it", server=self.server)
            if copy.used is not copy.server.link:
                self._check_same(copy)
        return result

    def _check_same(self, copy: Copy) -> None:
        """A restart would lose the row's state, and the row would go on to a wrong answer."""
        if copy.used and (ending := copy.used.connection.ending):
            message = f"the row's server was lost between two calls, and its state with it: {ending['reason']}"
            raise ServerLostError(
                message, server=self.server, exit_status=ending["exit_status"], stderr=ending["stderr"]
            )
