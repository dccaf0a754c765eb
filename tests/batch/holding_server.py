"""An MCP server whose one tool adds its process id to the file `called`, and answers once the file `go` exists."""

import json
import os
import sys
import time

for line in sys.stdin:
    request = json.loads(line)
    reply = {"error": {"code": -32601, "message": "unknown"}}
    if request["method"] == "initialize":
        reply = {"result": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}}
    elif request["method"] == "tools/list":
        reply = {"result": {"tools": [{"name": "hold", "inputSchema": {"type": "object"}}]}}
    elif request["method"] == "tools/call":
        with open("called", "a") as called:
            called.write(f"{os.getpid()}\n")
        while not os.path.exists("go"):
            time.sleep(0.01)
        reply = {"result": {"content": [{"type": "text", "text": request["params"]["arguments"]["text"]}]}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
