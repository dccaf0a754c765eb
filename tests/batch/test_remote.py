"""Rows on a remote server, where a row's state is an MCP session."""

import json
import secrets
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ferrule.batch import Batch
from support import config


class Counting(BaseHTTPRequestHandler):
    """Each call answers with how many its session has had. After `forget`, the session is gone."""

    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["content-length"])))
        sessions, session = self.server.sessions, self.headers["mcp-session-id"]
        if message["method"] == "initialize":
            sessions[session := secrets.token_hex()] = 0
            result = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}
        elif session not in sessions or "id" not in message:
            return self.answer(202 if session in sessions else 404 if session else 400)
        elif message["method"] == "tools/list":
            result = {"tools": [{"name": "count"}, {"name": "forget"}]}
        else:
            sessions[session] += 1
            result = {"content": [{"type": "text", "text": str(sessions[session])}]}
            if message["params"]["name"] == "forget":
                del sessions[session]
        return self.answer(200, json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}), session)

    def answer(self, status, body="", session=None):
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", len(body))
        self.send_header("connection", "close")
        if session:
            self.send_header("mcp-session-id", session)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def remote():
    with ThreadingHTTPServer(("127.0.0.1", 0), Counting) as server:
        server.sessions = {}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


async def test_a_session_that_expires_is_an_error_only_once_the_row_has_used_it(remote, scripted):
    source = config(s={"url": f"http://127.0.0.1:{remote.server_port}/mcp"})
    rows = [json.dumps([[f"s__{name}", {}] for name in ("count", middle, "count")]) for middle in ("count", "forget")]
    async with Batch(source, rows, provider=scripted, concurrency=1, allow_private=["127.0.0.1"]) as batch:
        remote.sessions.clear()
        whole, parted = [record async for record in batch]
    assert whole["output"] == '["1", "2", "3"]'
    assert (parted["error"]["kind"], parted["error"]["type"]) == ("infrastructure", "ServerLostError")
