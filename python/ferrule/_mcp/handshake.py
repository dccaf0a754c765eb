"""Opens a connection and finds out which era the server speaks."""

from __future__ import annotations

import asyncio
from typing import Any

from ferrule._core import VERSION, Connection, Failure, HttpFailure, Invalid, Lost, RpcFailure
from ferrule._mcp.failures import error_of, quoted
from ferrule._mcp.link import META, Link
from ferrule._mcp.transport import Transport
from ferrule._support import background
from ferrule._support.lenient import as_dict, as_list
from ferrule.errors import ConnectError

MODERN = "2026-07-28"
LEGACY = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
_UNSUPPORTED_VERSION = -32022
#: HTTP statuses that are about the caller, and say nothing of the era.
_NO_VERDICT = (401, 403, 429)
_CLIENT = {"name": "ferrule", "version": VERSION}


class Handshake:
    """Opens one server's connections, remembering its era so that only the first one pays for a wrong guess."""

    def __init__(self, transport: Transport, capabilities: dict[str, Any]) -> None:
        self.transport = transport
        self.legacy = False
        #: The latest connection, for the error message if it never becomes a link.
        self.connection: Connection | None = None
        self._capabilities = capabilities
        self._greeting: asyncio.Task[Link] | None = None

    async def open(self) -> Link:
        """Raises the core's Failure. The caller sets the time limit."""
        try:
            link = await self._attempt()
        except Failure as failure:
            if not isinstance(failure, Lost):
                # What we remembered may no longer hold.
                self.legacy = False
            if self.legacy or not isinstance(failure, Lost) or not failure.sent:
                raise
            # The probe itself kills some servers.
            self.legacy = True
            link = await self._attempt()
        self.legacy = not link.modern
        return link

    async def _attempt(self) -> Link:
        connection = self.connection = await self.transport.open()
        self._greeting = None
        try:
            return await self._negotiate(connection)
        except BaseException:
            # Closed first, because `initialize` must never be cancelled.
            connection.close()
            raise
        finally:
            if self._greeting is not None:
                self._greeting.cancel()

    async def _negotiate(self, connection: Connection) -> Link:
        if not self.legacy and self.transport.probes and (found := await self._probe(connection)):
            if self._greeting is None:
                return found
            # A server of both eras has now seen both openings, and holds to the last one that it accepted.
            await asyncio.wait([self._greeting], timeout=self.transport.probe_patience)
            if not self._greeting.done() or self._greeting.exception():
                return found
        self._greeting = self._greeting or background.start(self._initialize(connection))
        try:
            return await asyncio.shield(self._greeting)
        except Failure as failure:
            if error_of(failure).get("code") == _UNSUPPORTED_VERSION and (found := await self._discover(connection)):
                return found
            raise

    async def _probe(self, connection: Connection) -> Link | None:
        """A silent server is greeted too. It may be a modern one that is slow to start, so the probe stays open."""
        if (patience := self.transport.probe_patience) is None:
            return await self._discover(connection)
        loop = asyncio.get_running_loop()

        def greet() -> None:
            self._greeting = background.start(self._initialize(connection))
            self._greeting.add_done_callback(lambda _: until_greeted.reschedule(0) if is_open else None)

        timer, is_open = loop.call_later(patience, greet), True
        try:
            async with asyncio.timeout(None) as until_greeted:
                return await self._discover(connection)
        except TimeoutError:
            return None
        finally:
            is_open = False
            timer.cancel()

    async def _discover(self, connection: Connection, *, again: bool = True) -> Link | None:
        """None means that the server is not a modern one."""
        meta = {"protocolVersion": MODERN, "clientCapabilities": self._capabilities, "clientInfo": _CLIENT}
        link = Link(connection, self.transport, MODERN, {META + key: value for key, value in meta.items()})
        try:
            result = (await link.request("server/discover", {})).value()
        except Failure as failure:
            is_verdict = isinstance(failure, HttpFailure) and failure.status not in _NO_VERDICT
            if not (is_verdict or isinstance(failure, RpcFailure | Invalid)):
                raise
            error = error_of(failure)
            offered = as_list(as_dict(error.get("data")).get("supported"))
            if again and MODERN in offered:
                return await self._discover(connection, again=False)
            if error.get("code") != _UNSUPPORTED_VERSION or not offered or any(v in LEGACY for v in offered):
                return None
            raise self._no_shared_version(offered) from None
        if MODERN not in as_list(result.get("supportedVersions")):
            return None
        link.read_server_info(result)
        return link

    async def _initialize(self, connection: Connection) -> Link:
        link = Link(connection, self.transport, LEGACY[0], {})
        greeting = {"protocolVersion": link.version, "capabilities": self._capabilities, "clientInfo": _CLIENT}
        result = (await link.request("initialize", greeting)).value()
        if result.get("protocolVersion") not in LEGACY:
            raise self._no_shared_version([result.get("protocolVersion")])
        link.version = result["protocolVersion"]
        link.read_server_info(result)
        connection.notify({"jsonrpc": "2.0", "method": "notifications/initialized"})
        return link

    def _no_shared_version(self, offered: list[Any]) -> ConnectError:
        theirs, ours = quoted(", ".join(map(str, offered))), ", ".join((MODERN, *LEGACY))
        return ConnectError(f"it speaks MCP {theirs}, and ferrule speaks {ours}", server=self.transport.spec.id)
