"""Keeps one server's list of tools up to date: when the server announces a change, and when the list's time is up."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from functools import partial

from ferrule._core import Failure
from ferrule._mcp.client import METHOD_NOT_FOUND
from ferrule._mcp.failures import translate
from ferrule._mcp.link import Link
from ferrule._mcp.listing import Listing, read_pages
from ferrule._support import background
from ferrule._support.lenient import as_dict
from ferrule.errors import FerruleError, RpcError

#: The least time between two listings, so that a burst of changes costs one.
_RELIST_PAUSE, _LONGEST_RELIST_PAUSE = 0.1, 10.0
#: A list is kept at least this long, whatever its `ttlMs`, and a refresh waits at most this long for a new one.
_LEAST_TTL = _CATCH_UP = 1.0


class ToolList:
    def __init__(self, listing: Listing, live_link: Callable[[], Awaitable[Link | None]]) -> None:
        """`live_link` gives the link once any start has ended, and starts nothing."""
        self.listing = listing
        #: When, by `time.monotonic`, the server has said that the listing goes out of date.
        self.expires = math.inf
        #: Why it may be out of date, while listing again keeps failing.
        self.problem: str | None = None
        #: Called after `listing` or `problem` has changed.
        self.on_change: Callable[[], None] = lambda: None
        self.following: asyncio.Task[None] | None = None
        self._live_link = live_link
        self._stale = False

    async def read(self, link: Link) -> None:
        server, limits = link.transport.spec.id, link.transport.options.limits
        try:
            # Asked even of a server that declares no tools: some forget to.
            listing, ttls = await read_pages(partial(link.request, "tools/list"), "tools", "name", limits, server)
        except Failure as failure:
            error = translate(failure, server, "tools/list")
            if not isinstance(error, RpcError) or ("tools" in link.capabilities and error.code != METHOD_NOT_FOUND):
                raise error from None
            listing, ttls = Listing(), []
        listing.instructions = link.instructions
        link.transport.listed(listing, link.modern)
        # 0 is what SDKs send by default, and says little of a server that announces its changes.
        announces = as_dict(link.capabilities.get("tools")).get("listChanged")
        ttl = min((each for each in ttls if each > 0 or (each <= 0 and not announces)), default=math.inf)
        self.expires = time.monotonic() + max(_LEAST_TTL, ttl / 1000)
        if listing != self.listing or self.problem:
            self.listing, self.problem = listing, None
            self.on_change()

    async def catch_up(self, link: Link | None) -> None:
        """Read it again, as its time is up. A slow or failing server is left to the background."""
        self.expires = time.monotonic() + _LONGEST_RELIST_PAUSE if link else math.inf
        try:
            if link is not None:
                await asyncio.wait_for(self.read(link), _CATCH_UP)
        except (FerruleError, TimeoutError):
            self.changed()

    def failed(self, problem: str) -> None:
        self.problem = problem
        self.on_change()

    def changed(self) -> None:
        self._stale = True
        if self.following is None or self.following.done():
            self.following = background.start(self._follow())

    async def _follow(self) -> None:
        pause = _RELIST_PAUSE
        while self._stale:
            # The server may have been restarted since the last round, and the news be from its new link.
            link, self._stale = await self._live_link(), False
            if link is None:
                return
            try:
                async with asyncio.timeout(link.transport.spec.connect_timeout_seconds):
                    await self.read(link)
                pause = _RELIST_PAUSE
            except (FerruleError, TimeoutError) as error:
                self._stale, pause = True, min(pause * 2, _LONGEST_RELIST_PAUSE)
                self.failed(error.message if isinstance(error, FerruleError) else "no answer came in time")
            await asyncio.sleep(pause)
