"""One declared server over time: started, listed, restarted after it dies, and closed.

Its state changes only on the background loop. `link` and `tools` may be read from anywhere.
"""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from typing import Any
from weakref import WeakSet

from ferrule._config import ServerSpec
from ferrule._config.launch import Launch
from ferrule._config.options import HostOptions
from ferrule._core import Failure
from ferrule._mcp.client import METHOD_NOT_FOUND, Client
from ferrule._mcp.failures import translate
from ferrule._mcp.handshake import Handshake
from ferrule._mcp.link import Link
from ferrule._mcp.listener import listen
from ferrule._mcp.listing import LISTING_DEPTH, ToolList, read_pages
from ferrule._mcp.transport import Transport
from ferrule._servers.stdio import StdioTransport
from ferrule._support import background
from ferrule._support.audit import Reporter
from ferrule._support.lenient import as_dict
from ferrule.errors import ConnectError, DeniedError, FerruleError, RpcError, UsageError

_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.1, 5.0
#: A server that lasted this many seconds is restarted without delay.
_HEALTHY = 10.0
#: The least time between two listings, so that a burst of changes costs one.
_RELIST_PAUSE, _LONGEST_RELIST_PAUSE = 0.1, 10.0
#: A list is kept at least this long, whatever its `ttlMs`, and a refresh waits at most this long for a new one.
_LEAST_TTL = _CATCH_UP = 1.0
#: After this many seconds of starting, what the server says is shown: it may be waiting for a person.
_SLOW_START = 2.0
#: What the core says after it has replaced an HTTP session that the server forgot.
_SESSION_RENEWED = "ferrule/session_renewed"
_TOOLS_CHANGED = "notifications/tools/list_changed"

_discovery_slots: dict[tuple[asyncio.AbstractEventLoop, int], asyncio.Semaphore] = {}


def for_launch(spec: ServerSpec, launch: Launch, options: HostOptions) -> Transport:
    if launch.url is None:
        return StdioTransport(spec, launch, options)
    from ferrule._mcp.remote import HttpTransport

    return HttpTransport(spec, launch, options)


class Server:
    def __init__(self, transport: Transport, client: Client, reporter: Reporter) -> None:
        self.spec = transport.spec
        self.transport = transport
        self.client = client
        self.link: Link | None = None
        self.tools = ToolList()
        #: Goes up whenever what the server listed before may be out of date.
        self.epoch = 0
        #: When, by `time.monotonic`, the server has said that `tools` goes out of date.
        self.tools_expire = math.inf
        #: Why `tools` may be out of date, while listing them again keeps failing.
        self.list_problem: str | None = None
        #: Called after `tools` or `list_problem` has changed.
        self.on_tools: Callable[[], None] = lambda: None
        #: Called before a restart, which it may refuse by raising.
        self.before_restart: Callable[[], Awaitable[None]] | None = None
        #: How long its latest start took, to the end of the handshake, and then its listing.
        self.start_seconds = self.list_seconds = 0.0
        self._reporter = reporter
        self._handshake = Handshake(transport, client.capabilities)
        self._lists_tools = True
        self._connecting: asyncio.Task[Link] | None = None
        self._attending: asyncio.Task[None] | None = None
        self._relisting: asyncio.Task[None] | None = None
        self._stale = False
        self._closed = False
        self._refusal: FerruleError | None = None
        self._twins: WeakSet[Server] | None = None
        self._started_at = 0.0
        self._backoff = 0.0

    def twin(self, *, lists_tools: bool = False) -> Server:
        """Another, unstarted, under the same approval. Unless it lists tools itself, it starts without discovery."""
        twin = Server(self.transport, self.client, self._reporter)
        twin.tools, twin.before_restart = self.tools, self.before_restart
        twin._handshake, twin._lists_tools = self._handshake.twin(), lists_tools
        if self._twins is None:
            self._twins = WeakSet()
        twin._twins, twin._closed, twin._refusal = self._twins, self._refusal is not None, self._refusal
        self._twins.add(twin)
        return twin

    def withdraw(self, refusal: FerruleError) -> None:
        """Close it and its twins, whose calls then raise `refusal`."""
        for server in (self, *(self._twins or ())):
            server._refusal = refusal
            background.start(server._close())

    async def catch_up(self) -> None:
        """List the tools again if their time is up. A slow or failing server is left to the background."""
        if time.monotonic() >= self.tools_expire and (link := self.link) is not None:
            self.tools_expire = time.monotonic() + _LONGEST_RELIST_PAUSE
            try:
                async with asyncio.timeout(_CATCH_UP):
                    await self._update_tools(link)
            except (FerruleError, TimeoutError):
                self._notified(_TOOLS_CHANGED)

    async def live_link(self) -> Link:
        """The link, from any loop, after starting or restarting the server if need be."""
        link = self.link
        try:
            if link is not None and link.connection.ending is None:
                return link
        except Failure as failure:
            raise translate(failure, self.spec.id, "a request") from None
        return await background.run(self._connect_once())

    async def relist(self) -> None:
        """Read the tools again now, from any loop."""
        await background.run(self._update_tools(await self.live_link()))

    async def close(self) -> None:
        """From any loop, any number of times. Returns when the process is gone."""
        await background.run(self._close())

    async def _connect_once(self) -> Link:
        if self._closed:
            raise self._closed_error()
        if self._connecting is None or self._connecting.done():
            if self.link is not None and self.link.connection.ending is None:
                return self.link
            self._connecting = background.start(self._connect())
        # Shared by all who wait, so one of them leaving does not stop it.
        await asyncio.wait([connecting := self._connecting])
        if connecting.cancelled():
            raise self._closed_error()
        return connecting.result()

    async def _connect(self) -> Link:
        if self._started_at:
            if time.monotonic() - self._started_at > _HEALTHY + self._backoff:
                self._backoff = 0
            await asyncio.sleep(self._backoff)
            self._backoff = min(max(self._backoff * 2, _FIRST_BACKOFF), _LONGEST_BACKOFF)
        if self.before_restart is not None:
            await self.before_restart()
        if self._handshake.connection is not None:
            await self._handshake.connection.close()
        # A person who is signing in is under no connect timeout, and holds no slot.
        link = await self.client.signed_in(self.transport, self._discover_in_turn)
        self._reporter.report("connected", self.spec.id, protocol=link.version, summary=self.transport.launch.summary)
        return link

    async def _discover_in_turn(self) -> Link:
        async with self._discovery_slot() if self._lists_tools else nullcontext():
            self._started_at = time.monotonic()
            if self._twins is not None:
                return await self._discover()
            self._watching = asyncio.get_running_loop().call_later(_SLOW_START, self._show_stderr, "")
            try:
                return await self._discover()
            finally:
                self._watching.cancel()

    def _show_stderr(self, shown: str) -> None:
        said = self._handshake.connection.stderr if self._handshake.connection else ""
        # Both are the end of one text, so what is new follows their overlap.
        overlap = next(length for length in range(len(shown), -1, -1) if said.startswith(shown[len(shown) - length :]))
        if new := said[overlap:].strip():
            lines = "".join(f"\n  | {line}" for line in new.splitlines())
            logging.getLogger("ferrule").warning("%s is still starting, and says:%s", self.spec.id, lines)
        self._watching = asyncio.get_running_loop().call_later(_SLOW_START / 4, self._show_stderr, said)

    async def _discover(self) -> Link:
        try:
            async with asyncio.timeout(self.spec.connect_timeout_seconds):
                link = await self._open()
                self.start_seconds = time.monotonic() - self._started_at
                attending = background.start(self._attend(link))
                if self._lists_tools:
                    await self._update_tools(link)
                    self.list_seconds = time.monotonic() - self._started_at - self.start_seconds
        except BaseException as error:
            connection = self._handshake.connection
            if connection is not None:
                connection.close()
            if not isinstance(error, Exception) or isinstance(error, ConnectError | DeniedError | UsageError):
                raise
            raise self._connect_error(error) from None
        self.link, self._attending = link, attending
        self.epoch += 1
        return link

    async def _open(self) -> Link:
        try:
            link = await self._handshake.open()
        except (Failure, ConnectError):
            if not self.transport.has_other_way(self._handshake.connection):
                raise
            link = await self._handshake.open()
        await self.transport.started(link.connection)
        return link

    def _connect_error(self, error: Exception) -> FerruleError:
        launch, connection = self.transport.launch, self._handshake.connection
        ending = connection and connection.ending
        if isinstance(error, Failure):
            lost = error.args[1]["reason"] if error.args[0] in ("lost", "http") else None
            error = translate(error, self.spec.id, "the opening request")
            if isinstance(error, DeniedError | ConnectError):
                return error
            why = lost or error.message
        elif isinstance(error, FerruleError):
            why = error.message
        elif isinstance(error, TimeoutError):
            why = f"no answer within {self.spec.connect_timeout_seconds:g} s (connect_timeout_seconds)"
            # It may be the probe that it choked on.
            self._handshake.legacy = True
        else:
            why = repr(error)
        if connection and connection.oddity:
            why += f"; {connection.oddity}"
        return ConnectError(
            f"cannot connect to {launch.summary}: {why}",
            server=self.spec.id,
            exit_status=ending["exit_status"] if ending else None,
            stderr=connection.stderr if connection else "",
        )

    async def _attend(self, link: Link) -> None:
        await listen(link, self.client, self._notified)
        if ending := link.connection.ending:
            self._reporter.report("exited", self.spec.id, reason=ending["reason"], status=ending["exit_status"])

    def _notified(self, method: str) -> None:
        if method == _SESSION_RENEWED:
            self.epoch += 1
            self._reporter.report("exited", self.spec.id, reason="its session expired, and any state in it is lost")
        if method.endswith(("/list_changed", "/updated")):
            self.epoch += 1
        if method == _TOOLS_CHANGED and self._lists_tools and not self._closed:
            self._stale = True
            if self._relisting is None or self._relisting.done():
                self._relisting = background.start(self._follow_changes())

    async def _follow_changes(self) -> None:
        pause = _RELIST_PAUSE
        while self._stale:
            # The server may have been restarted since the last round, and the news be from its new link.
            if self._connecting is not None:
                await asyncio.wait([self._connecting])
            self._stale = False
            if (link := self.link) is None or link.connection.ending is not None:
                continue
            try:
                async with asyncio.timeout(self.spec.connect_timeout_seconds):
                    await self._update_tools(link)
                pause = _RELIST_PAUSE
            except (FerruleError, TimeoutError) as error:
                self._stale, pause = True, min(pause * 2, _LONGEST_RELIST_PAUSE)
                self.list_problem = error.message if isinstance(error, FerruleError) else "no answer came in time"
                self.on_tools()
            await asyncio.sleep(pause)

    async def _update_tools(self, link: Link) -> None:
        ttls = [math.inf]

        async def fetch(params: dict[str, Any]) -> dict[str, Any]:
            try:
                page = await link.request("tools/list", params, depth=LISTING_DEPTH)
            except Failure as failure:
                raise translate(failure, self.spec.id, "tools/list") from None
            # 0 is what SDKs send by default, and says little of a server that announces its changes.
            announces = as_dict(link.capabilities.get("tools")).get("listChanged")
            if isinstance(ttl := page.get("ttlMs"), int | float) and (ttl > 0 or not announces):
                ttls.append(max(_LEAST_TTL, min(ttl, 1e12) / 1000))
            return page

        # Asked even of a server that declares no tools: some forget to.
        try:
            tools = ToolList.of(await read_pages(fetch, "tools", "name", self.transport.options.limits, self.spec.id))
        except RpcError as error:
            if "tools" in link.capabilities and error.code != METHOD_NOT_FOUND:
                raise
            tools = ToolList()
        self.transport.listed(tools, link.modern)
        self.tools_expire = time.monotonic() + min(ttls)
        if tools != self.tools or self.list_problem:
            self.tools, self.list_problem = tools, None
            self.on_tools()

    async def _close(self) -> None:
        self._closed = True
        running = [task for task in (self._connecting, self._relisting) if task is not None]
        for task in running:
            task.cancel()
        if self._handshake.connection is not None:
            await self._handshake.connection.close()
        if unfinished := [task for task in (*running, self._attending) if task is not None and not task.done()]:
            await asyncio.wait(unfinished)
        if self.transport.auth is not None:
            await self.transport.auth.settle()

    def _closed_error(self) -> FerruleError:
        if self._refusal is not None:
            return self._refusal.with_traceback(None)
        return UsageError("this server was closed: its session ended, or its declaration changed", server=self.spec.id)

    def _discovery_slot(self) -> asyncio.Semaphore:
        most = self.transport.options.max_discovery
        return _discovery_slots.setdefault((background.loop(), most), asyncio.Semaphore(most))
