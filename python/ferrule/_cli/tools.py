"""`ferrule tools`"""

from __future__ import annotations

import asyncio
import os
from collections.abc import Mapping, Sequence
from typing import Any

import click

from ferrule._calls.tool import Tool
from ferrule._cli.common import WHERE_SERVERS_ARE, host_flags, opened, source_argument
from ferrule._cli.output import inert, say, show, show_json
from ferrule._session.session import backend_of


@click.command("tools", epilog="\b\nExample:\n  ferrule tools mcp.json --json")
@source_argument
@click.option("--json", "as_json", is_flag=True, help="Print names, servers, descriptions and schemas as JSON.")
@host_flags
def command(source: str, as_json: bool, **flags: Any) -> None:
    """List the tools that SOURCE offers."""
    tools, hidden = asyncio.run(_list(source, flags))
    if as_json:
        fields = ("name", "server", "description", "input_schema")
        rows = [{field: getattr(tool, field) for field in fields} for tool in tools]
        show_json([row | {"hidden": hidden[row["name"]]} if row["name"] in hidden else row for row in rows])
    elif tools:
        show(table(tools, hidden))
    else:
        say(f"{source} offers no tools")


async def _list(source: str, flags: dict[str, Any]) -> tuple[Sequence[Tool], Mapping[str, str]]:
    async with opened(source, flags) as session:
        backend = backend_of(session)
        if not session.tools:
            for spec in backend.declarations.servers:
                if not spec.enabled:
                    say(f"note: {spec.id} is disabled")
            if not backend.declarations.servers and os.path.isdir(source):
                say(f"note: {WHERE_SERVERS_ARE}")
        if unstarted := [name for name, pool in backend.pools.items() if pool.first.is_asleep]:
            say(f"note: as last listed, and not started: {', '.join(unstarted)}; --no-lazy starts every server")
        return session.tools, backend.registry.routes.hidden


def table(tools: Sequence[Tool], hidden: Mapping[str, str]) -> str:
    """One line a tool. Names are never cut, so that they can be copied."""
    from shutil import get_terminal_size

    from rich.cells import cell_len, set_cell_size

    rows = [("TOOL", "FROM", "DESCRIPTION")]
    for tool in tools:
        mark = [f"[{hidden[tool.name]}]"] if tool.name in hidden else []
        rows.append((tool.name, inert(tool.server or tool.kind), inert(" ".join(mark + tool.description.split()))))
    names, sources = (max(cell_len(row[column]) for row in rows) for column in (0, 1))
    room = max(get_terminal_size((120, 0)).columns - names - sources - 4, 20)
    return "\n".join(
        f"{name:{names}}  {set_cell_size(source, sources)}  "
        + (about if cell_len(about) <= room else set_cell_size(about, room - 1) + "…")
        for name, source, about in rows
    )
