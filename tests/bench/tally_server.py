"""A stdio server that appends each call to a ledger before it answers, so that counts can be checked from outside."""

import json
import os
import subprocess
import sys
import time

TOOLS = ["ok", "other", "fail", "refuse", "hang", "slow", "stall", "die", "more", "hog"]
HOG = "import sys; ballast = b'x' * (64 << 20); print(flush=True)\nwhile True: pass"
ledger = os.open(sys.argv[1], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
hog = None


def note(event):
    os.write(ledger, f"{os.getpid()} {event}\n".encode())


def call(name, arguments, number):
    global hog
    note(name)
    if name == "refuse":
        return {"error": {"code": -32000, "message": "not today"}}
    if name == "hang":
        return None
    if name == "die" and number == 20:
        os._exit(3)
    if name == "slow" or (name == "stall" and number == 20):
        time.sleep(arguments["seconds"])
    if name == "hog" and hog is None:
        hog = subprocess.Popen([sys.executable, "-S", "-c", HOG], stdout=subprocess.PIPE)
        hog.stdout.readline()
    more = {"resultType": "input_required"} if name == "more" else {}
    return {
        "result": {"content": [{"type": "text", "text": arguments.get("text", "")}], "isError": name == "fail", **more}
    }


note("start")
if "--once" in sys.argv:
    os.mkdir(sys.argv[1] + ".lock")
calls = 0
for line in sys.stdin:
    request = json.loads(line)
    match request["method"]:
        case "initialize":
            answer = {"result": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}}
        case "tools/list":
            time.sleep(0.2 if "--slow-list" in sys.argv else 0)
            description = str(os.getpid()) if "--shifty" in sys.argv else ""
            answer = {"result": {"tools": [{"name": name, "description": description} for name in TOOLS]}}
        case "tools/call":
            calls += 1
            answer = call(request["params"]["name"], request["params"]["arguments"], calls)
        case "notifications/cancelled":
            note("cancelled")
        case _:
            answer = {"error": {"code": -32601, "message": "no such method"}}
    if "id" in request and answer:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
