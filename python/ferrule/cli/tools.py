"""`ferrule tools`"""

from __future__ import annotations

import asyncio
import os
from collections.abc import Sequence
from typing import Any

import click

from ferrule.cli.common import WHERE_SERVERS_ARE, host_flags, opened, source_argument
from ferrule.cli.output import inert, say, show, show_json
from ferrule.declarations.names import unmatched_filters
from ferrule.tools.base import Tool


@click.command("tools", epilog="\b\nExample:\n  ferrule tools mcp.json --json")
@source_argument
@click.option("--json", "as_json", is_flag=True, help="Print names, servers, descriptions and schemas as JSON.")
@host_flags
def command(source: str, as_json: bool, **flags: Any) -> None:
    """List the tools that SOURCE offers."""
    tools = asyncio.run(_list(source, flags))
    if as_json:
        fields = ("name", "server", "description", "input_schema")
        show_json([{field: getattr(tool, field) for field in fields} for tool in tools])
    elif tools:
        show(table(tools))
    else:
        say(f"{source} offers no tools")


async def _list(source: str, flags: dict[str, Any]) -> Sequence[Tool]:
    async with opened(source, flags) as session:
        for name, server in session.servers.items():
            for entry in unmatched_filters(server.spec, list(server.tools.definitions)):
                say(f"warning: {name}: the filter entry {entry!r} matches no tool")
        if not session.tools:
            for spec in session.declarations.servers:
                if not spec.enabled:
                    say(f"note: {spec.id} is disabled")
            if not session.declarations.servers and os.path.isdir(source):
                say(f"note: {WHERE_SERVERS_ARE}")
        return session.tools


def table(tools: Sequence[Tool]) -> str:
    """One line a tool. Names are never cut, so that they can be copied."""
    from shutil import get_terminal_size

    from rich.cells import cell_len, set_cell_size

    rows = [("TOOL", "FROM", "DESCRIPTION")]
    rows += ((tool.name, inert(tool.server or tool.kind), inert(" ".join(tool.description.split()))) for tool in tools)
    names, sources = (max(cell_len(row[column]) for row in rows) for column in (0, 1))
    room = max(get_terminal_size((120, 0)).columns - names - sources - 4, 20)
    return "\n".join(
        f"{name:{names}}  {set_cell_size(source, sources)}  "
        + (about if cell_len(about) <= room else set_cell_size(about, room - 1) + "…")
        for name, source, about in rows
    )
