"""A one-tool MCP server to start from. It reads a JSON-RPC message from each line of stdin."""

import json
import sys

GREET = {
    "name": "greet",
    "description": "Greet someone by name.",
    "inputSchema": {"type": "object", "properties": {"name": {"type": "string"}}},
}
ABOUT = {
    "protocolVersion": "2025-11-25",
    "capabilities": {"tools": {}},
    "serverInfo": {"name": "hello", "version": "1"},
}

for line in sys.stdin.buffer:
    request = json.loads(line)
    if "id" not in request:
        continue
    reply = {"jsonrpc": "2.0", "id": request["id"]}
    if request["method"] == "initialize":
        reply["result"] = ABOUT
    elif request["method"] == "tools/list":
        reply["result"] = {"tools": [GREET]}
    elif request["method"] == "tools/call":
        name = request["params"].get("arguments", {}).get("name", "stranger")
        reply["result"] = {"content": [{"type": "text", "text": f"Hello, {name}!"}]}
    else:
        reply["error"] = {"code": -32601, "message": "Method not found"}
    print(json.dumps(reply), flush=True)
