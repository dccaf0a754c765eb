"""FastMCP behind its own authorisation server, which consents at once. It prints its URL."""

import os
import socket

os.environ["FASTMCP_CHECK_FOR_UPDATES"] = "off"

import uvicorn
from fastmcp import FastMCP
from fastmcp.server.auth.providers.in_memory import InMemoryOAuthProvider
from mcp.server.auth.settings import ClientRegistrationOptions

listener = socket.create_server(("127.0.0.1", 0))
origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
issuer = InMemoryOAuthProvider(base_url=origin, client_registration_options=ClientRegistrationOptions(enabled=True))
server = FastMCP("protected", auth=issuer)


@server.tool
def expire() -> str:
    """Returns the access token, which then stops working. Its refresh token still does."""
    return issuer.access_tokens.popitem()[0]


print(f"{origin}/mcp", flush=True)
uvicorn.Server(uvicorn.Config(server.http_app(), log_level="critical")).run([listener])
