"""Keeps OAuth tokens valid under load, and keeps the calls that an old token lost out of the errors.

The core's load loop renews nothing, so its count of 401s is watched from here.
"""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from ferrule._core import Failure, HttpFailure, Load, Reply
from ferrule.errors import FerruleError

if TYPE_CHECKING:
    from ferrule._core import _Figures, _Totals
    from ferrule._mcp.oauth import Authoriser
    from ferrule.bench._fleet import Fleet, Member

#: A token is renewed this many seconds before it expires, or half way there if it is shorter-lived.
_AHEAD_SECONDS = 30
#: Between renewals for a server that refuses every token, and between tries at an issuer that has failed.
_PROBE_SECONDS, _ISSUER_SECONDS = 1, 5
#: Calls sent with the old token have all come back once none is refused for this long. Asked at most so many times.
_QUIET_SECONDS, _QUIET_TRIES = 0.5, 6

#: A list in the core's totals, and a place in it.
Place = tuple[str, int]


class Login:
    """The token that all copies of one server send."""

    def __init__(self, auth: Authoriser, group: int, copies: Sequence[Member]) -> None:
        self.group, self.copies, self.name = group, copies, copies[0].server.spec.id
        self.was_renewed = False
        self._auth, self._sent = auth, auth.current
        self._renew_at: float | None = None
        self._next_try = 0.0

    async def renew(self, failures: Sequence[Reply | Failure]) -> bool:
        """Whether the token was replaced. `failures` are examples of 401s, if there have been new ones."""
        if time.monotonic() < self._next_try:
            return False
        try:
            if failures:
                await self._recover(failures)
            # Another process may have stored a newer one.
            if await self._auth.header() == self._sent and self._is_nearly_over():
                await self._renew_early()
        except FerruleError as error:
            self.copies[0].problem = error.message
            self._next_try = time.monotonic() + _ISSUER_SECONDS
        if (header := self._auth.current) is None or header == self._sent:
            return False
        self._sent, self._renew_at, self.was_renewed = header, None, True
        for connection in filter(None, (copy.connection for copy in self.copies)):
            connection.authorize(header)
        return True

    async def _recover(self, failures: Sequence[Reply | Failure]) -> None:
        for failure in failures:
            if isinstance(failure, HttpFailure) and failure.authorization == self._sent:
                await self._auth.challenged(failure.challenge, self._sent, 0)
                return

    def _is_nearly_over(self) -> bool:
        if self._renew_at is None and (expiry := self._auth.expiry()) is not None:
            self._renew_at = expiry - min(_AHEAD_SECONDS, (expiry - time.time()) / 2)
        return self._renew_at is not None and time.time() >= self._renew_at

    async def _renew_early(self) -> None:
        # If this fails the token still works, and it is tried again when half of what is left has passed.
        self._renew_at = None
        with suppress(FerruleError):
            await self._auth.challenged(None, self._sent, 0)


def logins_of(fleet: Fleet) -> list[Login]:
    """One for each declared server that is signed in to with OAuth."""
    auths = enumerate(pool.first.transport.auth for pool in fleet.pools)
    return [Login(auth, group, fleet.group(group)) for group, auth in auths if auth and auth.current]


class Refusals:
    """The 401s of one phase that began shortly before a token was replaced, and ended with that."""

    def __init__(self, logins: Sequence[Login], groups: Sequence[int]) -> None:
        """`groups` has the declared server of each entry in the mix."""
        self.count = 0
        self._logins, self._groups = logins, groups
        #: The counts as far as they have been explained, and the part of them that tokens explain.
        self._seen: dict[Login, Counter[Place]] = {login: Counter() for login in logins}
        self._refused: Counter[Place] = Counter()
        self._next_probe = dict.fromkeys(logins, 0.0)

    async def poll(self, load: Load, *, is_last: bool = False) -> None:
        if self._logins:
            await asyncio.gather(*(self._poll_login(login, load, is_last) for login in self._logins))

    def leave_out(self, totals: _Totals) -> None:
        for place, figures in _places(totals):
            _subtract(figures, self._refused[place])
        _subtract(totals["overall"], self.count)

    async def _poll_login(self, login: Login, load: Load, is_last: bool) -> None:
        seen = self._seen[login]
        may_probe = is_last or time.monotonic() >= self._next_probe[login]
        now = self._errors(login, load) if may_probe else seen
        if now != seen:
            self._next_probe[login] = time.monotonic() + _PROBE_SECONDS
        elif is_last:
            return
        if await login.renew(self._examples(login, load) if now != seen else ()):
            for _ in range(_QUIET_TRIES):
                before = self._errors(login, load)
                await asyncio.sleep(0 if is_last else _QUIET_SECONDS)
                if (now := self._errors(login, load)) == before:
                    self._refused += now - seen
                    self.count += (now - seen)["groups", login.group]
                    break
        self._seen[login] = now

    def _examples(self, login: Login, load: Load) -> list[Reply | Failure]:
        examples = load.examples().items()
        return [
            each for (entry, kind), each in examples if kind == "unauthorized" and self._groups[entry] == login.group
        ]

    def _errors(self, login: Login, load: Load) -> Counter[Place]:
        """The server's 401s so far, in each place that counts them."""
        # Working out the totals holds up the load, so a run without errors is spared it.
        if not self._examples(login, load):
            return Counter()
        own = {("groups", login.group), *(("servers", copy.index) for copy in login.copies)}
        own.update(("entries", entry) for entry, group in enumerate(self._groups) if group == login.group)
        return Counter(
            {place: each["errors"].get("unauthorized", 0) for place, each in _places(load.totals()) if place in own}
        )


def _places(totals: _Totals) -> Iterator[tuple[Place, _Figures]]:
    for name in ("groups", "servers", "entries"):
        yield from (((name, index), figures) for index, figures in enumerate(totals[name]))


def _subtract(figures: _Figures, count: int) -> None:
    if left := figures["errors"].pop("unauthorized", 0) - count:
        figures["errors"]["unauthorized"] = left
