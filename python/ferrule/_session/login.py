"""Signing in to one server, or out of it. It passes the connect gate, and no other server is started."""

from __future__ import annotations

from collections.abc import Sequence

from ferrule._config import Source
from ferrule._mcp.oauth import Authoriser
from ferrule._policy.authority import Authority
from ferrule._session.context import Context
from ferrule._session.entry import Entry
from ferrule._trust.store import TrustStore
from ferrule.errors import UsageError


async def log_in(source: Source, context: Context, server: str, scopes: Sequence[str]) -> None:
    """Ends by connecting, so that a token which the server refuses is no success."""
    entry, auth = await _admitted(source, context, server)
    try:
        await auth.sign_in(context.client.open_login, scopes=scopes)
        assert entry.server is not None
        await entry.server.live_link()
    finally:
        await entry.close()


async def log_out(source: Source, context: Context, server: str) -> bool:
    _, auth = await _admitted(source, context, server)
    return await auth.sign_out()


async def _admitted(source: Source, context: Context, server: str) -> tuple[Entry, Authoriser]:
    declarations = source.load()
    remote = {spec.id: spec for spec in declarations.servers if spec.enabled and spec.url is not None}
    if server not in remote:
        raise UsageError(f"no enabled remote server is named {server!r}; there are: {', '.join(remote) or 'none'}")
    authority = context.gate.authority = Authority.of(declarations, context.options)
    entry = Entry(remote[server], authority.terms(remote[server]), context, lambda: None)
    if not await entry.admit(declarations, TrustStore(context.options.home, declarations.root)):
        raise entry.diagnostics[0].error
    assert entry.server is not None
    if (auth := entry.server.transport.auth) is None:
        raise UsageError("its declaration has credentials of its own; remove them to use OAuth", server=server)
    return entry, auth
