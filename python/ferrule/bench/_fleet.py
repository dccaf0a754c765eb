"""Every copy of every server in a run, and how each has fared."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ferrule._core import Connection
from ferrule._servers.pool import Pool
from ferrule._servers.supervisor import Server
from ferrule._support import background
from ferrule.errors import FerruleError


@dataclass(slots=True, eq=False)
class Member:
    #: Its place in the fleet, where the copies of one server stand together.
    index: int
    name: str
    server: Server
    #: None while it is not running.
    connection: Connection | None = None
    start_ms: float | None = None
    list_ms: float | None = None
    deaths: int = 0
    #: Why it did not start, or how it last died.
    problem: str | None = None

    @property
    def pid(self) -> int | None:
        return self.connection and self.connection.pid


class Fleet:
    def __init__(self, pools: Iterable[Pool], copies: int) -> None:
        """The first server of each pool is its first copy, and is left running."""
        self.pools, self.copies = list(pools), copies
        self.members: list[Member] = []
        for pool in self.pools:
            for copy in range(copies):
                server = pool.add(lists_tools=True) if copy else pool.first
                server.holders.add(self)
                name = f"{server.spec.id}#{copy + 1}" if copies > 1 else server.spec.id
                self.members.append(Member(len(self.members), name, server))
        #: Called with a member that is running again.
        self.on_restart: Callable[[Member], None] | None = None
        self._restarts: dict[Member, asyncio.Task[None]] = {}

    @property
    def running(self) -> int:
        return sum(member.connection is not None for member in self.members)

    def group(self, index: int) -> list[Member]:
        """The copies of one server."""
        return self.members[index * self.copies : (index + 1) * self.copies]

    async def start(self) -> None:
        async def start_all() -> None:
            await asyncio.gather(*map(self._start, self.members))

        await background.run(start_all())

    def count_deaths(self) -> None:
        for member in self.members:
            if member.connection is not None and (ending := member.connection.ending):
                member.connection, member.problem = None, ending.reason
                member.deaths += 1

    def restart_dead(self) -> None:
        self.count_deaths()
        for member in self.members:
            if member.deaths and member.connection is None and member not in self._restarts:
                self._restarts[member] = asyncio.create_task(self._start(member))

    async def close(self) -> None:
        for task in self._restarts.values():
            task.cancel()
        for pool in self.pools:
            pool.first.holders.discard(self)
        copies = ((pool, [each.server for each in self.group(index)[1:]]) for index, pool in enumerate(self.pools))
        await asyncio.gather(*(pool.remove(*servers) for pool, servers in copies))

    async def _start(self, member: Member) -> None:
        try:
            member.connection = (await member.server.start()).connection
        except FerruleError as error:
            member.problem = error.message
        else:
            if not member.deaths:
                member.start_ms, member.list_ms = member.server.start_seconds * 1e3, member.server.list_seconds * 1e3
            elif self.on_restart is not None:
                self.on_restart(member)
        finally:
            self._restarts.pop(member, None)
