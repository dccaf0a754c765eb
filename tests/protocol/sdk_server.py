"""`sdk_server.py http | modern | legacy`: the official SDK's server, with all that a client can be offered.

Over HTTP it prints its port, and `?legacy` on the URL picks that era. The other two are stdio.
"""

import itertools
import json
import socket
import sys
from typing import Annotated

import mcp_types as types
import uvicorn
from mcp.server.caching import CacheHint
from mcp.server.mcpserver import Context, Elicit, ElicitationResult, MCPServer, Resolve
from pydantic import BaseModel

MODERN = "2026-07-28"
server = MCPServer("sdk", log_level="CRITICAL", cache_hints={"resources/read": CacheHint(ttl_ms=600_000)})
reads = itertools.count(1)


class Guest(BaseModel):
    name: str
    seats: int = 2


class Confirmation(BaseModel):
    sure: bool


def ask_guest():
    return Elicit("Who is coming?", Guest)


def ask_again(guest: Annotated[Guest, Resolve(ask_guest)]):
    return Elicit(f"Really {guest.name}?", Confirmation)


@server.tool()
def book(guest: Annotated[ElicitationResult[Guest], Resolve(ask_guest)]) -> str:
    return f"{guest.data.name} x{guest.data.seats}" if guest.action == "accept" else guest.action


@server.tool()
def book_carefully(answer: Annotated[Confirmation, Resolve(ask_again)]) -> str:
    return f"sure: {answer.sure}"


@server.tool()
async def count(to: int, context: Context) -> Confirmation:
    for step in range(1, to + 1):
        await context.report_progress(step, to, f"step {step}")
    return Confirmation(sure=True)


@server.tool()
async def grow(name: str, context: Context) -> str:
    server.add_tool(lambda: name, name=name)
    modern = context.protocol_version == MODERN
    await (context.notify_tools_changed() if modern else context.session.send_tool_list_changed())
    return "grown"


@server.tool()
async def announce(context: Context) -> str:
    await context.notify_resources_changed()
    return "announced"


@server.resource("note://reads")
def read_count() -> str:
    return str(next(reads))


@server.resource("note://logo", mime_type="image/png")
def logo() -> bytes:
    return b"\x89PNG"


@server.resource("greeting://{name}")
def greeting(name: str) -> str:
    return f"Hello, {name}"


@server.resource("private://{name}")
def private(name: str, context: Context) -> str | types.InputRequiredResult:
    if not context.input_responses:
        form = types.ElicitRequestFormParams(message="Who reads?", requested_schema=Guest.model_json_schema())
        return types.InputRequiredResult(input_requests={"who": types.ElicitRequest(params=form)})
    return f"{name} for {context.input_responses['who'].content['name']}"


@server.prompt()
def review(code: str) -> str:
    """Ask for a review."""
    return f"Review this: {code}"


def serve_http():
    app = server.streamable_http_app()

    async def by_era(scope, receive, send):
        if scope.get("query_string") == b"legacy" and (b"mcp-method", b"server/discover") in scope["headers"]:
            await send({"type": "http.response.start", "status": 400, "headers": []})
            await send({"type": "http.response.body"})
        else:
            await app(scope, receive, send)

    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(by_era, log_level="critical")).run([listener])


def turn_probe_away():
    with open(0, "rb", buffering=0, closefd=False) as stdin:
        probe = json.loads(stdin.readline())
    print(json.dumps({"jsonrpc": "2.0", "id": probe["id"], "error": {"code": -32601, "message": "no"}}), flush=True)


if sys.argv[1] == "http":
    serve_http()
else:
    if sys.argv[1] == "legacy":
        turn_probe_away()
    server.run()
