"""Resources and prompts, behind the gate. Each request is governed as a call to its server."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ferrule._mcp.failures import FORKED
from ferrule._servers.reader import Reader
from ferrule._session.catalog import CLOSED, Catalog
from ferrule._session.entry import Entry
from ferrule._session.states import State
from ferrule._support.lenient import as_list
from ferrule.errors import UsageError


@dataclass(slots=True)
class _Shelf:
    """What lasts until a server is replaced."""

    reader: Reader
    approved: set[str] = field(default_factory=set)


class Library:
    """Runs on the background loop."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._pid = os.getpid()
        self._shelves: dict[str, _Shelf] = {}

    async def list_all(self, server: str, method: str, timeout: float | None) -> list[dict[str, Any]]:
        return await (await self._permit(server, method, {})).list_all(method, timeout)

    async def read_resource(self, server: str, uri: str, timeout: float | None) -> list[dict[str, Any]]:
        result = await self._request(server, "resources/read", {"uri": str(uri)}, timeout)
        return [part for part in as_list(result.get("contents")) if isinstance(part, dict)]

    async def get_prompt(
        self, server: str, name: str, arguments: Mapping[str, str] | None, timeout: float | None
    ) -> dict[str, Any]:
        if not isinstance(arguments := arguments or {}, Mapping):
            raise UsageError(f"a prompt's arguments must be a mapping, not {type(arguments).__name__}")
        result = await self._request(server, "prompts/get", {"name": name, "arguments": dict(arguments)}, timeout)
        return {"description": result.get("description"), "messages": as_list(result.get("messages"))}

    async def _request(self, server: str, method: str, params: dict[str, Any], timeout: float | None) -> dict[str, Any]:
        return await (await self._permit(server, method, params)).request(method, params, timeout)

    async def _permit(self, server: str, method: str, params: dict[str, Any]) -> Reader:
        gate = self._catalog.registry.gate
        # No tool's name has a colon, so no approval of one can count for this.
        name = f"{server}:{method}"
        while True:
            entry, shelf = self._find(server)
            await gate.permit_call(name, server, entry.terms.call, params, shelf.approved)
            # While the approver was thinking, the server may have been replaced, or the policy tightened.
            if self._find(server)[1] is shelf:
                gate.needs_approval(name, entry.terms.call, server, name)
                return shelf.reader

    def _find(self, server: str) -> tuple[Entry, _Shelf]:
        entries = self._catalog.entries
        if self._pid != os.getpid():
            raise UsageError(FORKED)
        if self._catalog.closed:
            raise UsageError(CLOSED)
        if (entry := entries.get(server)) is None:
            raise UsageError(f"no server is named {server!r}; there are: {', '.join(entries) or 'none'}")
        if entry.state is not State.READY or entry.server is None:
            reasons = [each.error.with_traceback(None) for each in entry.diagnostics]
            raise reasons[0] if reasons else UsageError("it is still connecting", server=server)
        shelf = self._shelves.get(server)
        if shelf is None or shelf.reader.server is not entry.server:
            self._shelves = {name: kept for name, kept in self._shelves.items() if name in entries}
            shelf = self._shelves[server] = _Shelf(Reader(entry.server))
        return entry, shelf
