"""Paginated lists, and the tool definitions in them."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from ferrule._config.options import Limits
from ferrule._core import finite
from ferrule._mcp.failures import quoted
from ferrule.errors import ProtocolError

#: Pages that add nothing new. A server that keeps sending them would never finish.
_MOST_IDLE_PAGES = 100
#: A result, its list and each tool in it. Converting the schemas below took half the time of connecting.
LISTING_DEPTH = 3


async def read_pages(
    fetch: Callable[[dict[str, Any]], Awaitable[dict[str, Any]]], member: str, key: str, limits: Limits, server: str
) -> list[Any]:
    """Every item under `member`, once for each value of its `key`."""
    items: dict[object, Any] = {}
    cursors: set[str] = set()
    params: dict[str, Any] = {}
    idle_pages = size = 0
    while True:
        page = await fetch(params)
        listed, before = page.get(member) or [], len(items)
        if not isinstance(listed, list):
            raise ProtocolError(f"its list of {member} is not a JSON array", server=server)
        for item in listed:
            name = item.get(key) if isinstance(item, dict) else None
            items.setdefault(name if isinstance(name, str) else len(items), item)
        if len(items) > limits.max_tools:
            raise ProtocolError(f"it lists more than {limits.max_tools} {member} (limits.max_tools)", server=server)
        idle_pages += len(items) == before
        cursor = finite(page.get("nextCursor"))
        if cursor is None or repr(cursor) in cursors or idle_pages > _MOST_IDLE_PAGES:
            return list(items.values())
        # An estimate, and taken only here, so that a list of one page pays nothing for it.
        if (size := size + len(repr(page))) > limits.max_message_bytes:
            excess = f"its pages of {member} add up to more than {limits.max_message_bytes} bytes"
            raise ProtocolError(f"{excess} (limits.max_message_bytes)", server=server)
        cursors.add(repr(cursor))
        params = {"cursor": cursor}


@dataclass(slots=True)
class ToolList:
    """A server's tools by its own names, as it defined them. Read one through `expanded`."""

    definitions: dict[str, dict[str, Any]] = field(default_factory=dict)
    #: Why each unusable definition was left out.
    rejected: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, listed: list[Any]) -> ToolList:
        tools = cls()
        for place, definition in enumerate(listed, 1):
            name = definition.get("name") if isinstance(definition, dict) else None
            if not name or not isinstance(name, str):
                tools.rejected[f"#{place}"] = "it has no name"
            elif (schema := definition.get("inputSchema")) and not (type(schema) is bytes and schema[:1] == b"{"):
                tools.rejected[quoted(name)] = "its inputSchema is not a JSON object"
            else:
                tools.definitions[name] = definition
        return tools
