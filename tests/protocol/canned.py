"""`canned.py REPLIES.json`: a modern stdio server for what the SDK would not send. A list is replies in turn.

Its tool `seen` returns the requests so far, and `exit` ends it.
"""

import json
import sys

with open(sys.argv[1]) as file:
    replies = {
        "server/discover": {"supportedVersions": ["2026-07-28"], "capabilities": {}},
        "tools/list": {"tools": [{"name": "seen"}, {"name": "exit"}]},
    } | json.load(file)
seen = []

for request in map(json.loads, sys.stdin):
    if "id" not in request:
        continue
    method, params = request["method"], request["params"]
    key = " ".join([method, *(params[name] for name in ("cursor", "name", "uri") if name in params)])
    reply = replies.get(key, replies.get(method, {"error": {"code": -32601, "message": "no such method"}}))
    if isinstance(reply, list):
        reply = reply.pop(0) if len(reply) > 1 else reply[0]
    if key == "tools/call exit":
        break
    if key == "tools/call seen":
        reply = {"structuredContent": seen}
    elif "inputResponses" in params and "echo" in reply:
        reply = {"structuredContent": params["inputResponses"]}
    elif method not in ("server/discover", "tools/list"):
        seen.append(key)
    outcome = reply if "error" in reply else {"result": reply}
    print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **outcome}), flush=True)
