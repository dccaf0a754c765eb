"""A lease holds copies of servers for one piece of work, such as a batch's row, and notices if their state is lost."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from ferrule._core import Connection
from ferrule._servers.pool import Pool
from ferrule._servers.supervisor import Server, State
from ferrule._support import background
from ferrule.errors import ServerLostError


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
            loan.server.holders.add(self)
        if loan.connection is None:
            if (connection := loan.server.connection) is None:
                with self.waiting():
                    connection = (await loan.server.start()).connection
            loan.connection = connection if pool.isolates else None
        loan.check_unbroken()
        return loan

    async def release(self) -> None:
        """Returns once its own copies are gone. They go even if this is cancelled."""
        for loan in self._loans.values():
            loan.server.holders.discard(self)
        if removals := [pool.remove(loan.server) for pool, loan in self._loans.items() if pool.isolates]:
            await asyncio.wait(map(background.start, removals))
