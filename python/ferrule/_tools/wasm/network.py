"""A guest's only way out: the import `ferrule:tool/http`, which goes through the egress guard.

WASI's sockets and HTTP offer no place for that guard, so they are never opened.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from wasmtime.component import Variant

from ferrule._config.options import HostOptions, Limits
from ferrule._mcp.http import HttpClient
from ferrule._support import background
from ferrule.errors import FerruleError


def send(network: dict[str, Any] | None, method: str, url: str, headers: list[tuple[str, str]], body: str) -> Variant:
    """`network` holds the declared origins and the operator's options."""
    # Compared as text, so that no two parsers can disagree about the host.
    starts = [origin.lower().rstrip("/") + end for origin in network["origins"] for end in "/?"] if network else []
    if not network or not f"{url.lower()}/".startswith(tuple(starts)):
        return Variant("err", "this origin is not listed under `network` in the tool's settings")
    options = HostOptions(**network["options"], limits=Limits(max_message_bytes=network["max_bytes"]))
    try:
        request = HttpClient.guarded(options).request(
            method, url, headers=dict(headers), body=body.encode(), timeout=network["timeout"], follow_redirects=False
        )
        reply = background.wait(request)
    except FerruleError as error:
        return Variant("err", str(error))
    text = reply.body.decode(errors="replace")
    return Variant("ok", SimpleNamespace(status=reply.status, headers=list(reply.headers.items()), body=text))
