"""A general HTTP client on the core's pool, for OAuth and model endpoints."""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from ferrule._config.egress import guard
from ferrule._config.options import HostOptions
from ferrule._core import Failure, HttpStream
from ferrule._core import HttpClient as CoreClient
from ferrule.errors import CallTimeoutError, ConnectError, EgressError, FerruleError, ProtocolError, UsageError

_ERRORS = {"refused": EgressError, "lost": ConnectError, "timeout": CallTimeoutError, "invalid": ProtocolError}


@dataclass(slots=True)
class Response:
    status: int
    #: Names are in lower case. A repeated header is joined with commas.
    headers: dict[str, str] = field(repr=False)
    body: bytes = field(repr=False)


class Event(NamedTuple):
    event: str
    data: str


@dataclass(slots=True)
class StreamedResponse:
    """A response whose body is still arriving."""

    status: int
    headers: dict[str, str] = field(repr=False)
    _body: HttpStream = field(repr=False)

    async def read(self) -> bytes:
        try:
            return await self._body.read()
        except (Failure, ValueError) as failure:
            raise _error(failure) from None

    async def events(self) -> AsyncIterator[Event]:
        """The body as server-sent events."""
        try:
            while batch := await self._body.events():
                for name, data in batch:
                    yield Event(name, data)
        except (Failure, ValueError) as failure:
            raise _error(failure) from None


class HttpClient:
    """Usable from any event loop, and needs no closing. Cancelling the awaiting task aborts the request.

    Any status is a response. A failure is an EgressError, a ConnectError, a CallTimeoutError or, for a body that is
    too large or cannot be decoded, a ProtocolError; none quotes more of a URL than its scheme, host and port.
    """

    def __init__(self, client: CoreClient) -> None:
        self._client = client

    @classmethod
    def guarded(cls, options: HostOptions) -> HttpClient:
        """For URLs that a declaration or a server chose: the guard checks every request and hop."""
        return cls(CoreClient(guard(options), trusted=False))

    @classmethod
    def trusted(cls, options: HostOptions) -> HttpClient:
        """For the operator's own endpoints: any address, by way of the proxy variables."""
        return cls(CoreClient(guard(options), trusted=True))

    async def request(
        self,
        method: str,
        url: str,
        *,
        headers: Mapping[str, str],
        body: bytes = b"",
        timeout: float,
        follow_redirects: bool = True,
    ) -> Response:
        """`timeout` covers the whole exchange."""
        try:
            return Response(*await self._client.request((method, url, dict(headers), body, follow_redirects), timeout))
        except (Failure, ValueError) as failure:
            raise _error(failure) from None

    @asynccontextmanager
    async def stream(
        self,
        method: str,
        url: str,
        *,
        headers: Mapping[str, str],
        body: bytes = b"",
        timeout: float,
        follow_redirects: bool = True,
    ) -> AsyncIterator[StreamedResponse]:
        """`timeout` covers each wait: for the head, for the next event, for `read`."""
        try:
            head = await self._client.stream((method, url, dict(headers), body, follow_redirects), timeout)
        except (Failure, ValueError) as failure:
            raise _error(failure) from None
        stream = head[2]
        try:
            yield StreamedResponse(*head)
            stream.close(drain=True)
        finally:
            stream.close(drain=False)


def _error(failure: Exception) -> FerruleError:
    if isinstance(failure, ValueError):
        return UsageError(str(failure))
    kind, details = failure.args
    return _ERRORS[kind](details["reason"])
