"""The copies of one declared server, and the leases that hold them for a piece of work, such as a batch's row."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from ferrule._core import Connection
from ferrule._servers.supervisor import Server, State
from ferrule._support import background
from ferrule.errors import FerruleError, ServerLostError


class Pool:
    """At first it has one server, which every caller shares."""

    def __init__(self, first: Server) -> None:
        self.first = first
        self.isolates = False
        self._servers = {first}
        #: Those that leases choose from: the replicas, or the spares that no lease has had yet.
        self._on_offer: deque[Server] = deque()
        self._spares = self._most_spares = 0
        self._listing = first.tools.listing
        self._refusal: FerruleError | None = None

    @property
    def lends(self) -> bool:
        """Whether a call goes to its lease's copy."""
        return self.isolates or len(self._on_offer) > 1

    def add(self, *, lists_tools: bool = False) -> Server:
        """Another copy, unstarted."""
        if self._refusal is not None:
            raise self._refusal.with_traceback(None)
        self._servers.add(copy := self.first.copy(self._listing, lists_tools=lists_tools))
        return copy

    def replicate(self, count: int) -> None:
        """From now on a lease gets the least busy of so many copies."""
        self._listing = self.first.tools.listing
        self._on_offer = deque([self.first, *(self.add() for _ in range(count - 1))])

    def isolate(self, most_spares: int) -> None:
        """From now on a lease gets a copy that no other has had."""
        self.replicate(1)
        self.isolates, self._spares, self._most_spares = True, min(1, most_spares), most_spares

    def take(self) -> Server:
        if not self.isolates:
            return min(self._on_offer, key=lambda server: len(server.users))
        server = self._on_offer.popleft() if self._on_offer else self.add()
        # One more spare each time that a lease has to wait, so a server that nobody calls gets none.
        if server.connection is None:
            self._spares = min(self._spares + 1, self._most_spares)
            background.start(server.start())
        while len(self._on_offer) < self._spares:
            self._on_offer.append(spare := self.add())
            background.start(spare.start())
        return server

    async def remove(self, *servers: Server) -> None:
        """Returns when their processes are gone. Cancelling it leaves none of them running."""

        async def close_all() -> None:
            await asyncio.wait([background.start(server.close(self._refusal)) for server in servers])
            self._servers.difference_update(servers)

        if servers:
            await background.run(close_all())

    async def close(self, refusal: FerruleError | None = None) -> None:
        """Calls to any of its servers then raise `refusal`."""
        self._refusal = self._refusal or refusal
        await self.remove(*self._servers)


@dataclass(slots=True)
class Loan:
    """One lease's use of one server."""

    server: Server
    #: If the server is the lease's alone: the connection that its calls have gone to.
    connection: Connection | None = None
    #: How often that connection's session had been forgotten when the first call was answered.
    renewals: int | None = None

    def check_unbroken(self) -> None:
        """A restart would lose the lease's state, and its work would go on to a wrong answer."""
        if self.connection and (ending := self.connection.ending) and self.server.state is not State.CLOSED:
            message = f"the row's server was lost between two calls, and its state with it: {ending.reason}"
            raise ServerLostError(
                message, server=self.server.spec.id, exit_status=ending.exit_status, stderr=ending.stderr
            )

    def check_answered(self) -> None:
        if self.connection is None:
            return
        # A spare's session may have expired while it waited, when it held nothing of the lease's.
        before, self.renewals = self.renewals, self.connection.renewals
        if before is not None and self.renewals > before:
            self.renewals = before
            message = "the server forgot the row's session, and its state with it"
            raise ServerLostError(message, server=self.server.spec.id)
        if self.server.link is None or self.server.link.connection is not self.connection:
            self.check_unbroken()


class Lease:
    """It takes a copy at its first call to each server, so it pays nothing for those that it leaves alone."""

    __slots__ = ("_loans", "waiting")

    def __init__(self, waiting: Callable[[], AbstractContextManager[object]] = nullcontext) -> None:
        #: Entered while a copy starts.
        self.waiting = waiting
        self._loans: dict[Pool, Loan] = {}

    async def borrow(self, pool: Pool) -> Loan:
        if (loan := self._loans.get(pool)) is None:
            loan = self._loans[pool] = Loan(pool.take())
            loan.server.users.add(self)
        if loan.connection is None:
            if (connection := loan.server.connection) is None:
                with self.waiting():
                    connection = (await loan.server.start()).connection
            loan.connection = connection if pool.isolates else None
        loan.check_unbroken()
        return loan

    async def release(self) -> None:
        """Returns once its own copies are gone."""
        for pool, loan in self._loans.items():
            loan.server.users.discard(self)
            if pool.isolates:
                await pool.remove(loan.server)
