"""Paginated lists, and the tool definitions in them."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from ferrule._config.options import Limits
from ferrule._core import Reply, finite
from ferrule._mcp.failures import quoted
from ferrule.errors import ProtocolError

#: Pages that add nothing new. A server that keeps sending them would never finish.
_MOST_IDLE_PAGES = 100


@dataclass(slots=True)
class Listing:
    """What a server lists, by its own names. Each item stays as JSON until someone reads it."""

    items: dict[str, bytes] = field(default_factory=dict)
    #: Why each unusable tool was left out.
    rejected: dict[str, str] = field(default_factory=dict)
    #: The server's instructions for a model, which are stored and pinned along with its tools.
    instructions: str = ""


async def read_pages(
    fetch: Callable[[dict[str, Any]], Awaitable[Reply]], member: str, key: str, limits: Limits, server: str
) -> tuple[Listing, list[float]]:
    """Every item under `member`, once for each value of its `key`; and the `ttlMs` of each page."""
    listing, ttls = Listing(), []
    cursors: set[str] = set()
    params: dict[str, Any] = {}
    idle_pages = size = count = 0
    while True:
        reply = await fetch(params)
        items, faulty, cursor = reply.page(member, key)
        if items is None:
            raise ProtocolError(f"its list of {member} is not a JSON array", server=server)
        for name in faulty:
            item, place = items.pop(name), f"#{count + name + 1}" if isinstance(name, int) else None
            if member != "tools":
                items[place or name] = item
            elif name not in listing.items:
                why = "it has no name" if place else "its inputSchema is not a JSON object"
                listing.rejected[place or quoted(name)] = why
        if listing.items:
            listing.items |= {name: item for name, item in items.items() if name not in listing.items}
        else:
            listing.items = items
        before, count = count, len(listing.items) + len(listing.rejected)
        if count > limits.max_tools:
            raise ProtocolError(f"it lists more than {limits.max_tools} {member} (limits.max_tools)", server=server)
        idle_pages += count == before
        ttls.append(reply.ttl_ms)
        if (cursor := finite(cursor)) is None or repr(cursor) in cursors or idle_pages > _MOST_IDLE_PAGES:
            return listing, ttls
        if (size := size + reply.size) > limits.max_message_bytes:
            excess = f"its pages of {member} add up to more than {limits.max_message_bytes} bytes"
            raise ProtocolError(f"{excess} (limits.max_message_bytes)", server=server)
        cursors.add(repr(cursor))
        params = {"cursor": cursor}
