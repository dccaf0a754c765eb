"""One declared server over time: started, listed, restarted after it dies, and closed.

Its state changes only on the background loop. `link` and `tools` may be read from anywhere.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

from ferrule import background
from ferrule._core import Failure
from ferrule.errors import ConnectError, DeniedError, FerruleError, RpcError, UsageError
from ferrule.policy.events import Reporter
from ferrule.protocol.client import METHOD_NOT_FOUND, Client
from ferrule.protocol.failures import translate
from ferrule.protocol.handshake import Handshake
from ferrule.protocol.link import Link
from ferrule.protocol.listener import listen
from ferrule.protocol.listing import LISTING_DEPTH, ToolList, read_pages
from ferrule.protocol.transport import Transport

_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.1, 5.0
#: A server that lasted this many seconds is restarted without delay.
_HEALTHY = 10.0
#: The least time between two listings, so that a burst of changes costs one.
_RELIST_PAUSE = 0.1
#: What the core says after it has replaced an HTTP session that the server forgot.
_SESSION_RENEWED = "ferrule/session_renewed"

_discovery_slots: dict[tuple[asyncio.AbstractEventLoop, int], asyncio.Semaphore] = {}


class Server:
    def __init__(self, transport: Transport, client: Client, reporter: Reporter) -> None:
        self.spec = transport.spec
        self.transport = transport
        self.client = client
        self.link: Link | None = None
        self.tools = ToolList()
        #: Goes up whenever what the server listed before may be out of date.
        self.epoch = 0
        #: Whether a remote server has forgotten a session, which the core then replaced on the same link.
        self.lost_session = False
        #: Called after `tools` has changed.
        self.on_tools: Callable[[], None] = lambda: None
        #: Called before a restart, which it may refuse by raising.
        self.before_restart: Callable[[], None] = lambda: None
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
        self._started_at = 0.0
        self._backoff = 0.0

    def twin(self, *, lists_tools: bool = False) -> Server:
        """Another, unstarted, under the same approval. Unless it lists tools itself, it starts without discovery."""
        twin = Server(self.transport, self.client, self._reporter)
        twin.tools, twin.before_restart = self.tools, self.before_restart
        twin._handshake, twin._lists_tools = self._handshake.twin(), lists_tools
        return twin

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
        self.before_restart()
        if self._handshake.connection is not None:
            await self._handshake.connection.close()
        # A person who is signing in is under no connect timeout, and holds no slot.
        link = await self.client.signed_in(self.transport, self._discover_in_turn)
        self._reporter.report("connected", self.spec.id, protocol=link.version, summary=self.transport.launch.summary)
        return link

    async def _discover_in_turn(self) -> Link:
        async with self._discovery_slot() if self._lists_tools else nullcontext():
            self._started_at = time.monotonic()
            return await self._discover()

    async def _discover(self) -> Link:
        try:
            async with asyncio.timeout(self.spec.connect_timeout_seconds):
                link = await self._handshake.open()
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
            self.lost_session = True
            self.epoch += 1
            self._reporter.report("exited", self.spec.id, reason="its session expired, and any state in it is lost")
        if method.endswith(("/list_changed", "/updated")):
            self.epoch += 1
        if method == "notifications/tools/list_changed" and self._lists_tools:
            self._stale = True
            if self._relisting is None or self._relisting.done():
                self._relisting = background.start(self._follow_changes())

    async def _follow_changes(self) -> None:
        while self._stale:
            # The server may have been restarted since the last round, and the news be from its new link.
            if self._connecting is not None:
                await asyncio.wait([self._connecting])
            self._stale = False
            if (link := self.link) is None or link.connection.ending is not None:
                continue
            # On failure the last good list stays.
            with suppress(FerruleError, TimeoutError):
                async with asyncio.timeout(self.spec.connect_timeout_seconds):
                    await self._update_tools(link)
            await asyncio.sleep(_RELIST_PAUSE)

    async def _update_tools(self, link: Link) -> None:
        async def fetch(params: dict[str, Any]) -> dict[str, Any]:
            try:
                return await link.request("tools/list", params, depth=LISTING_DEPTH)
            except Failure as failure:
                raise translate(failure, self.spec.id, "tools/list") from None

        # Asked even of a server that declares no tools: some forget to.
        try:
            tools = ToolList.of(await read_pages(fetch, "tools", "name", self.transport.options.limits, self.spec.id))
        except RpcError as error:
            if "tools" in link.capabilities and error.code != METHOD_NOT_FOUND:
                raise
            tools = ToolList()
        self.transport.listed(tools, link.modern)
        if tools != self.tools:
            self.tools = tools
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
        return UsageError("this server was closed: its session ended, or its declaration changed", server=self.spec.id)

    def _discovery_slot(self) -> asyncio.Semaphore:
        most = self.transport.options.max_discovery
        return _discovery_slots.setdefault((background.loop(), most), asyncio.Semaphore(most))
