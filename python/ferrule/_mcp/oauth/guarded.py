"""Gives the SDK an HTTP client that has no sockets of its own."""

from __future__ import annotations

import httpx2

from ferrule._core import VERSION
from ferrule._mcp.http import HttpClient

#: The core writes these itself.
_CONNECTION_HEADERS = ("host", "connection", "content-length", "accept-encoding")


class _Guarded(httpx2.AsyncBaseTransport):
    def __init__(self, http: HttpClient) -> None:
        self._http = http

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        response = await self._http.request(
            request.method,
            str(request.url),
            headers={name: value for name, value in request.headers.items() if name not in _CONNECTION_HEADERS},
            body=await request.aread(),
            timeout=request.extensions["timeout"]["read"],
            # The SDK follows them, and only within one origin.
            follow_redirects=False,
        )
        headers = [(name.encode(), value.encode()) for name, value in response.headers.items()]
        return httpx2.Response(response.status, headers=headers, stream=httpx2.ByteStream(response.body))


def sdk_client(http: HttpClient) -> httpx2.AsyncClient:
    return httpx2.AsyncClient(transport=_Guarded(http), trust_env=False, headers={"User-Agent": f"ferrule/{VERSION}"})
