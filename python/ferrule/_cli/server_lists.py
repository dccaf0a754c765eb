"""What `ferrule resources` and `ferrule prompts` share: opening one server or all, and printing their lists."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

from ferrule._cli.common import chosen_source, make_host, opened
from ferrule._cli.output import exit_code, say, show, show_json, table
from ferrule._config.names import server_prefix
from ferrule._session.session import Session, backend_of
from ferrule.errors import FerruleError, UsageError

Item = dict[str, Any]
#: Reads one list of the server with this id.
Lister = Callable[[str], Awaitable[list[Item]]]


def opened_for(source: str, server: str | None, flags: dict[str, Any]) -> AbstractAsyncContextManager[Session]:
    """With a `server`, as few others start as for a call to one of its tools."""
    if server is None:
        return opened(source, flags)
    declared = backend_of(make_host(flags).session(chosen_source(source, flags))).source.load()
    specs = {spec.id: spec for spec in declared.servers if spec.enabled}
    if server not in specs:
        raise UsageError(f"no enabled server is named {server!r}; there are: {', '.join(specs) or 'none'}")
    if specs[server].prefixed:
        return opened(source, flags, for_tool=server_prefix(specs[server]))
    return opened(source, flags | {"lazy": flags["lazy"] is not False})


async def read_lists(session: Session, server: str | None, *listers: Lister) -> tuple[list[Item], int]:
    """The items of one server or all, each with its `server`, and the exit code. Every failure has been reported."""
    failures: list[FerruleError] = []

    async def read(name: str, lister: Lister) -> list[Item]:
        try:
            return [item | {"server": name} for item in await lister(name)]
        except FerruleError as error:
            failures.append(error)
            return []

    said_at_opening = {str(diagnostic) for diagnostic in session.diagnostics}
    names = [server] if server else [spec.id for spec in backend_of(session).declarations.servers if spec.enabled]
    lists = await asyncio.gather(*(read(name, lister) for name in names for lister in listers))
    for message in sorted(set(map(str, failures)) - said_at_opening):
        say(f"error: {message}")
    return [item for items in lists for item in items], min(map(exit_code, failures), default=0)


def show_list(
    items: list[Item], headings: Sequence[str], row: Callable[[Item], Sequence[str]], *, as_json: bool
) -> None:
    if as_json:
        show_json(items)
    elif items:
        show(table([headings, *map(row, items)]))
    else:
        say("none were listed")
