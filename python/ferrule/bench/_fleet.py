"""Every copy of every server: started, watched, restarted when it dies, and closed."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ferrule._mcp.link import Link
from ferrule._servers.supervisor import Server
from ferrule._support import background
from ferrule.bench._logins import Login
from ferrule.errors import FerruleError


@dataclass(slots=True, eq=False)
class Member:
    #: Its place in the fleet, where the copies of one server stand together.
    index: int
    name: str
    server: Server
    #: None while it is not running.
    link: Link | None = None
    start_ms: float | None = None
    list_ms: float | None = None
    deaths: int = 0
    #: Why it did not start, or how it last died.
    problem: str | None = None

    @property
    def pid(self) -> int | None:
        return self.link.connection.pid if self.link else None


class Fleet:
    def __init__(self, servers: Iterable[Server], copies: int) -> None:
        """Each of `servers` is its own first copy, and is left running."""
        self.originals = list(servers)
        self.copies = copies
        self.members: list[Member] = []
        for server in self.originals:
            for copy in range(copies):
                name = f"{server.spec.id}#{copy + 1}" if copies > 1 else server.spec.id
                self.members.append(Member(len(self.members), name, server.twin(lists_tools=True) if copy else server))
        #: Called with a member that is running again.
        self.on_restart: Callable[[Member], None] | None = None
        #: One for each declared server that is signed in to with OAuth.
        self.logins: list[Login] = []
        self._restarts: dict[Member, asyncio.Task[None]] = {}

    @property
    def running(self) -> int:
        return sum(member.link is not None for member in self.members)

    async def start(self) -> None:
        async def start_all() -> None:
            await asyncio.gather(*map(self._start, self.members))

        await background.run(start_all())
        for group, server in enumerate(self.originals):
            if (auth := server.transport.auth) and auth.current:
                self.logins.append(Login(auth, group, self.members[group * self.copies : (group + 1) * self.copies]))

    def count_deaths(self) -> None:
        for member in self.members:
            if member.link is not None and (ending := member.link.connection.ending):
                member.link, member.problem = None, ending["reason"]
                member.deaths += 1

    def restart_the_dead(self) -> None:
        self.count_deaths()
        for member in self.members:
            if member.deaths and member.link is None and member not in self._restarts:
                self._restarts[member] = asyncio.create_task(self._restart(member))

    async def close(self) -> None:
        async def close_all() -> None:
            # Tasks of their own, so that cancelling the caller cannot leave some running.
            twins = (member.server for member in self.members if member.index % self.copies)
            if closing := [background.start(twin.close()) for twin in twins]:
                await asyncio.wait(closing)

        for task in self._restarts.values():
            task.cancel()
        await background.run(close_all())

    async def _start(self, member: Member) -> None:
        try:
            member.link = await member.server.live_link()
        except FerruleError as error:
            member.problem = error.message
        else:
            member.start_ms, member.list_ms = member.server.start_seconds * 1e3, member.server.list_seconds * 1e3

    async def _restart(self, member: Member) -> None:
        try:
            member.link = await member.server.live_link()
        except FerruleError as error:
            member.problem = error.message
        else:
            if self.on_restart is not None:
                self.on_restart(member)
        finally:
            del self._restarts[member]
