"""Reads one server's resources and prompts. It runs on the background loop, and knows nothing of the gate."""

from __future__ import annotations

from functools import partial
from typing import Any

from ferrule._core import dumps
from ferrule._mcp.client import METHOD_NOT_FOUND
from ferrule._mcp.listing import read_pages
from ferrule._servers.cache import ResultCache
from ferrule._servers.exchange import Exchange
from ferrule._servers.supervisor import Server
from ferrule.errors import RpcError, UsageError

_INVALID_PARAMS = -32602
#: Each list's member, and what identifies an item in it.
_LISTS = {
    "resources/list": ("resources", "uri"),
    "resources/templates/list": ("resourceTemplates", "uriTemplate"),
    "prompts/list": ("prompts", "name"),
}


class Reader:
    def __init__(self, server: Server) -> None:
        self.server = server
        self._cache = ResultCache()

    async def list_all(self, method: str, timeout: float | None) -> list[dict[str, Any]]:
        """A server that has no such list has an empty one."""
        server, fetch = self.server, partial(self.request, method, timeout=timeout)
        read = partial(read_pages, fetch, *_LISTS[method], server.transport.options.limits, server.spec.id)
        try:
            items = await read()
        except RpcError as error:
            if error.code == METHOD_NOT_FOUND:
                return []
            if error.code != _INVALID_PARAMS:
                raise
            # A cursor has gone stale, and with it the pages before.
            self._cache.clear()
            items = await read()
        return [item for item in items if isinstance(item, dict)]

    async def request(self, method: str, params: dict[str, Any], timeout: float | None) -> dict[str, Any]:
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise UsageError(f"a timeout must be a number of seconds above 0, not {timeout!r}")
        try:
            key = dumps([method, params])
        except (TypeError, ValueError) as error:
            raise UsageError(f"cannot send {method}: {error}", server=self.server.spec.id) from None
        # Taken first: a change that is announced while the request is under way may be missing from its result.
        stamp = self._stamp()
        if (fresh := self._cache.get(key, stamp)) is not None:
            return fresh
        sendings: list[None] = []
        exchange = Exchange(self.server, method, params, timeout=timeout, check=partial(sendings.append, None))
        result = (await exchange.run()).value()
        # After several rounds, a result depends on more than its params.
        if len(sendings) == 1 and method != "prompts/get":
            self._cache.put(key, stamp, result)
        return result

    def _stamp(self) -> object:
        link, auth = self.server.link, self.server.transport.auth
        return self.server.epoch, link is not None and link.connection.ending is None, auth and auth.current
