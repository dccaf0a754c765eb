"""One connection, and what was agreed on it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ferrule._core import Connection, Failure, Template
from ferrule._mcp.transport import Transport

META = "io.modelcontextprotocol/"


@dataclass(slots=True, eq=False)
class Link:
    connection: Connection
    transport: Transport
    version: str
    #: What every request carries in the modern era. Empty in the legacy one.
    meta: dict[str, Any]
    capabilities: dict[str, Any] = field(default_factory=dict)
    info: dict[str, Any] = field(default_factory=dict)
    instructions: str = ""

    @property
    def modern(self) -> bool:
        return bool(self.meta)

    def template(
        self, method: str, params: dict[str, Any], *, timeout: float | None = None, in_turn: bool = False
    ) -> Template:
        headers = self.transport.headers(method, params, self.version if self.modern else None)
        return Template(method, params, self.meta, headers=headers, timeout=timeout, in_turn=in_turn)

    async def request(self, method: str, params: dict[str, Any], *, depth: int | None = None) -> dict[str, Any]:
        """One plain exchange on this very connection. Raises the core's Failure."""
        attempt = 0
        while True:
            try:
                return (await self.connection.request(self.template(method, params))).value(depth)
            except Failure as failure:
                if not await self.transport.recover(self.connection, failure, attempt):
                    raise
            attempt += 1

    def notify(self, method: str) -> None:
        self.connection.notify({"jsonrpc": "2.0", "method": method})
