"""The loopback address to which a person's browser returns with the authorisation code."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from ferrule.errors import ConnectError, UsageError

#: Seconds that a person has for signing in.
PATIENCE = 300
_DONE = b"HTTP/1.0 200 OK\r\nContent-Type: text/plain\r\n\r\nferrule has the answer. You can close this tab.\n"
_NOT_FOUND = b"HTTP/1.0 404 Not Found\r\n\r\n"


class Callback:
    #: The redirect URI, with the port that is really open.
    uri: str

    def __init__(self) -> None:
        self._state: str | None = None
        self._arrived: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._visitors: set[asyncio.StreamWriter] = set()

    @classmethod
    @asynccontextmanager
    async def listening(cls, uri: str) -> AsyncIterator[Callback]:
        """Without a port in `uri`, a free one is taken."""
        callback, parts = cls(), urlsplit(uri)
        if parts.scheme != "http" or parts.hostname not in ("127.0.0.1", "localhost", "::1"):
            raise UsageError("oauth.redirect_uri must start with http://127.0.0.1, http://localhost or http://[::1]")
        address = "::1" if parts.hostname == "::1" else "127.0.0.1"
        try:
            server = await asyncio.start_server(callback._serve, address, parts.port or 0)
        except (OSError, ValueError) as error:
            raise ConnectError(f"cannot listen on oauth.redirect_uri: {error}") from None
        host = "[::1]" if address == "::1" else parts.hostname
        callback.uri = parts._replace(netloc=f"{host}:{server.sockets[0].getsockname()[1]}").geturl()
        try:
            yield callback
        finally:
            server.close()
            for visitor in tuple(callback._visitors):
                visitor.close()

    async def wait(self, state: str, opening: Awaitable[object]) -> str:
        """The address that the browser ended on: as it arrives here, or as `opening` returns it."""
        self._state = state
        opened = asyncio.ensure_future(opening)
        either: list[asyncio.Future[Any]] = [opened, self._arrived]
        try:
            async with asyncio.timeout(PATIENCE):
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
                if not self._arrived.done() and isinstance(pasted := opened.result(), str) and pasted.strip():
                    return pasted
                return await self._arrived
        except TimeoutError:
            raise ConnectError(f"nobody signed in within {PATIENCE} s") from None
        finally:
            opened.cancel()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._visitors.add(writer)
        with suppress(OSError, EOFError, ValueError, asyncio.LimitOverrunError):
            _, target, _ = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").split(" ", 2)
            # Any page or program can knock here. Only the issuer knows the state.
            expected = ("state", self._state) in parse_qsl(target.partition("?")[2])
            writer.write(_DONE if expected else _NOT_FOUND)
            if expected and not self._arrived.done():
                self._arrived.set_result(target)
        writer.close()
        self._visitors.discard(writer)
