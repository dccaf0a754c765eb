"""`sdk_server.py MODE [PEM]`: the official SDK's server on a loopback port, which it prints. PEM turns on HTTP/2."""

import asyncio
import socket
import sys
from typing import Annotated

from mcp.server.mcpserver import Context, MCPServer
from pydantic import Field

server = MCPServer("sdk", log_level="WARNING")


@server.tool()
async def echo(message: str) -> str:
    return f"Echo: {message}"


@server.tool()
async def route(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})], context: Context) -> dict:
    request = context.request_context.request
    return {"http": request.scope["http_version"], "region": region, "headers": dict(request.headers)}


mode, *pem = sys.argv[1:]
if mode == "sse":
    app = server.sse_app()
else:
    stateless = mode == "stateless"
    app = server.streamable_http_app(stateless_http=stateless, json_response=stateless, host="mcp.test")


async def without_discovery(scope, receive, send):
    """Turns the probe away, as an older server would, so that the SDK serves its legacy sessions."""
    if (b"mcp-method", b"server/discover") in scope.get("headers", ()):
        await send({"type": "http.response.start", "status": 400, "headers": []})
        await send({"type": "http.response.body"})
    else:
        await app(scope, receive, send)


listener = socket.create_server(("127.0.0.1", 0))
print("port", listener.getsockname()[1], flush=True)
served = app if mode == "modern" else without_discovery
if pem:
    import hypercorn.asyncio

    config = hypercorn.Config.from_mapping(bind=[f"fd://{listener.detach()}"], certfile=pem[0], keyfile=pem[0])
    asyncio.run(hypercorn.asyncio.serve(served, config))
else:
    import uvicorn

    uvicorn.Server(uvicorn.Config(served, log_level="warning")).run([listener])
