"""The host: the operator's options and callbacks, shared by any number of sessions."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ferrule._config import Source
from ferrule._config.options import load_options, secrets_of, source_of
from ferrule._mcp.client import Client, Elicitor, Login
from ferrule._policy.approval import Approver
from ferrule._policy.gate import Gate
from ferrule._session.context import Context, InputReader
from ferrule._session.session import Session
from ferrule._support import background
from ferrule._support.audit import Event, Reporter
from ferrule.errors import UsageError

if TYPE_CHECKING:
    from ferrule.agent import Provider

SourceLike = str | os.PathLike[str] | Mapping[str, Any]


class Host:
    def __init__(
        self,
        *,
        approve: Approver | None = None,
        elicit: Elicitor | None = None,
        login: Login | None = None,
        read_input: InputReader | None = None,
        on_event: Callable[[Event], object] | None = None,
        tools: Sequence[Callable[..., Any]] = (),
        provider: str | Provider | None = None,
        clock: Callable[[], float] = time.monotonic,
        **options: Any,
    ) -> None:
        """`options` are the host options, such as `workspace` and `allow_private`; they override `config.yaml`."""
        self.options = load_options(provider=provider if isinstance(provider, str) else None, **options)
        self._secrets = secrets_of(self.options)
        self._provider = None if isinstance(provider, str) else provider
        self._approve = approve
        self._elicit = elicit
        self._login = login
        self._read_input = read_input
        self._on_event = on_event
        self._functions = _listed(tools)
        self._clock = clock

    def session(self, source: SourceLike, *, tools: Sequence[Callable[..., Any]] = ()) -> Session:
        """A session, which connects when it is entered. `tools` are Python functions to offer beside the host's."""
        return Session(self.source(source), self._context, (*self._functions, *_listed(tools)))

    async def login(self, source: SourceLike, server: str, *, scopes: Sequence[str] = ()) -> None:
        """Sign in to one remote server now, by way of the `login` callback. `scopes` are asked for as well."""
        from ferrule._session.login import log_in

        files = self.source(source)
        await background.run(log_in(files, self._context(files), server, scopes))

    async def logout(self, source: SourceLike, server: str) -> bool:
        """Delete and revoke one remote server's tokens. Returns whether there were any."""
        from ferrule._session.login import log_out

        files = self.source(source)
        return await background.run(log_out(files, self._context(files), server))

    def source(self, source: SourceLike) -> Source:
        """The files, as this host reads them."""
        return source_of(source, self.options)

    def _context(self, source: Source) -> Context:
        gate = Gate(self._approve, Reporter(self.options.home, source.path, self._on_event))
        client = Client(self._elicit, self._login)
        return Context(self.options, gate, client, self._read_input, self._clock, self._provider)


def connect(source: SourceLike, **options: Any) -> Session:
    """Short for `Host(**options).session(source)`."""
    return Host(**options).session(source)


def _listed(tools: Sequence[Callable[..., Any]]) -> tuple[Callable[..., Any], ...]:
    if callable(tools):
        raise UsageError("tools= takes a list of functions")
    return tuple(tools)
