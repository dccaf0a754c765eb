"""A general HTTP client on the core's pool, for OAuth and model endpoints."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from ferrule._config.egress import guard
from ferrule._config.options import HostOptions
from ferrule._core import Failure, HttpStream
from ferrule._core import HttpClient as CoreClient
from ferrule._mcp.failures import translate
from ferrule.errors import FerruleError, UsageError


@dataclass(slots=True)
class Response:
    status: int
    #: Names are in lower case. A repeated header is joined with commas.
    headers: dict[str, str] = field(repr=False)
    body: bytes = field(repr=False)


class SseEvent(NamedTuple):
    event: str
    data: str


@dataclass(slots=True)
class StreamedResponse:
    """A response whose body is still arriving."""

    status: int
    headers: dict[str, str] = field(repr=False)
    _body: HttpStream = field(repr=False)
    _timeout: float

    async def read(self) -> bytes:
        with _translated(self._timeout):
            return await self._body.read()

    async def events(self) -> AsyncIterator[SseEvent]:
        """The body as server-sent events."""
        with _translated(self._timeout):
            while batch := await self._body.events():
                for name, data in batch:
                    yield SseEvent(name, data)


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
        # Not `with _translated`, which would take a thirtieth of a batch row's time.
        try:
            return Response(*await self._client.request((method, url, dict(headers), body, follow_redirects), timeout))
        except (ValueError, Failure) as error:
            raise _translation(error, timeout) from None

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
        with _translated(timeout):
            head = await self._client.stream((method, url, dict(headers), body, follow_redirects), timeout)
        stream = head[2]
        try:
            yield StreamedResponse(*head, timeout)
            stream.close(drain=True)
        finally:
            stream.close(drain=False)


@contextmanager
def _translated(timeout: float) -> Iterator[None]:
    try:
        yield
    except (ValueError, Failure) as error:
        raise _translation(error, timeout) from None


def _translation(error: ValueError | Failure, timeout: float) -> FerruleError:
    if isinstance(error, Failure):
        return translate(error, None, "the request", f"{timeout:g} s")
    return UsageError(str(error))
