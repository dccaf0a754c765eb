"""A stdio MCP server that behaves, or misbehaves, on request. Flags shape its start; tools, the rest."""

import json
import os
import signal
import subprocess
import sys
import threading
import time

MODERN = "2026-07-28"
FLAGS = dict(flag[2:].partition("=")[::2] for flag in sys.argv[1:] if flag.startswith("--"))
received = []
answers = {}
gathered = []
arrived = threading.Condition()
writing = threading.Lock()
tools = {}
listing = None


def emit(data):
    with writing:
        sys.stdout.buffer.write(data if isinstance(data, bytes) else json.dumps(data).encode() + b"\n")
        sys.stdout.buffer.flush()


def reply(request, result):
    emit({"jsonrpc": "2.0", "id": request["id"], "result": result})


def refuse(request, code, message="refused", **more):
    emit({"jsonrpc": "2.0", "id": request["id"], "error": {"code": code, "message": message, **more}})


def tell(method, **params):
    emit({"jsonrpc": "2.0", "method": method, "params": params})


def tool(function):
    """A tool returns its text, a value to send as structured content, or None once it has answered by itself."""
    tools[function.__name__] = function
    return function


@tool
def echo(request, text="", seconds=0):
    time.sleep(seconds)
    return text


@tool
def arguments(request, **given):
    return given


@tool
def about(request):
    return {"pid": os.getpid(), "env": dict(os.environ), "cwd": os.getcwd(), "argv": sys.argv, "received": received}


@tool
def result(request, value):
    reply(request, value)


@tool
def raw(request, data, pad=0):
    """Writes `data` as Latin-1, with the request's id for @ID and `pad` bytes for @PAD."""
    emit(data.replace("@ID", str(request["id"])).replace("@PAD", "x" * pad).encode("latin-1"))


@tool
def hang(request, progress=None):
    if progress:
        tell("notifications/progress", progressToken=request["params"]["_meta"]["progressToken"], **progress)


@tool
def count(request, to):
    for number in range(1, to + 1):
        tell("notifications/progress", progressToken=request["params"]["_meta"]["progressToken"], progress=number)
    return "counted"


@tool
def touch(request, path, seconds=0):
    open(path, "a").close()
    return echo(request, "touched", seconds)


@tool
def together(request, count):
    """Answers `count` calls in one write, oldest first."""
    with arrived:
        gathered.append(request["id"])
        if len(gathered) == count:
            replies = ({"jsonrpc": "2.0", "id": each, "result": {"content": []}} for each in sorted(gathered))
            emit("".join(json.dumps(each) + "\n" for each in replies).encode())


@tool
def crash(request, status=3, mark=None, last_words="", answer_first=False):
    if mark:
        with open(mark, "a") as file:
            file.write("ran\n")
    if answer_first:
        reply(request, {"content": [{"type": "text", "text": "bye"}]})
    os.write(2, last_words.encode())
    os._exit(status)


@tool
def stderr(request, parts, times=1):
    for part in parts * times:
        sys.stderr.buffer.write(part.encode())
        sys.stderr.flush()
    return "written"


@tool
def ask(request, method, params=None):
    """Sends a request of its own, under the same id as the call, and returns the host's answer."""
    emit({"jsonrpc": "2.0", "id": request["id"], "method": method, "params": params or {}})
    with arrived:
        arrived.wait_for(lambda: request["id"] in answers)
    return answers.pop(request["id"])


@tool
def relist(request, definitions, times=1, failures=0):
    """Adds `definitions` to the listing, in place of any with the same names."""
    global listing
    FLAGS["failures"] = failures
    names = {definition["name"] for definition in definitions}
    listing = [old for old in listed() if old["name"] not in names] + definitions
    for _ in range(times):
        tell("notifications/tools/list_changed")
    return "changed"


@tool
def grandchild(request):
    """One that holds the pipes open and ignores SIGTERM."""
    return str(subprocess.Popen(["/bin/sh", "-c", "trap '' TERM; exec sleep 100"]).pid)


@tool
def flood(request, data, times):
    for _ in range(times):
        emit(data.encode() * 1024)
    return "flooded"


@tool
def close(request, descriptor):
    os.close(descriptor)


def listed():
    if listing is not None:
        return listing
    if "tools" in FLAGS:
        with open(FLAGS["tools"]) as file:
            return json.load(file)
    return [{"name": name, "description": name, "inputSchema": {"type": "object"}} for name in tools]


def list_tools(request):
    cursor = request["params"].get("cursor")
    if FLAGS.get("failures"):
        FLAGS["failures"] -= 1
        return refuse(request, -32603, "busy")
    if FLAGS.get("pages") == "endless":
        fresh = [{"name": f"t{request['id']}-{n}"} for n in range(int(FLAGS.get("per-page", 0)))]
        return reply(request, {"tools": fresh, "nextCursor": str(request["id"])})
    if "pages" in FLAGS:
        names, following = json.loads(FLAGS["pages"])["first" if cursor is None else cursor]
        return reply(request, {"tools": [{"name": name} for name in names], "nextCursor": following})
    return reply(request, {"tools": listed()} | ({"ttlMs": int(FLAGS["ttl"])} if "ttl" in FLAGS else {}))


def call(request):
    params = request["params"]
    answer = tools.get(params["name"], lambda *_, **__: params["name"])(request, **params["arguments"])
    if isinstance(answer, str):
        reply(request, {"content": [{"type": "text", "text": answer}]})
    elif answer is not None:
        reply(request, {"content": [], "structuredContent": answer})


def instructions():
    if "instructions" not in FLAGS:
        return {}
    with open(FLAGS["instructions"]) as file:
        return {"instructions": json.load(file)}


def discover(request):
    match FLAGS.get("discover", "-32601"):
        case "modern":
            capabilities = {"tools": {"listChanged": True}}
            reply(request, {"supportedVersions": [MODERN], "capabilities": capabilities, **instructions()})
        case "legacy-result":
            reply(request, {"supportedVersions": ["2025-06-18"], "capabilities": {}})
        case "future":
            refuse(request, -32022, data={"supported": ["2099-01-01"]})
        case "null-id":
            refuse({"id": None}, -32600)
        case "die":
            os._exit(1)
        case "ignore":
            pass
        case code:
            refuse(request, int(code))


def handle(message):
    method = message.get("method")
    if method is None:
        with arrived:
            answers[message["id"]] = message
            arrived.notify_all()
    elif method == "server/discover":
        discover(message)
    elif method == "initialize" and FLAGS.get("discover") == "modern":
        refuse(message, -32022, data={"supported": [MODERN]})
    elif method == "initialize":
        version = FLAGS.get("version", "2025-11-25")
        reply(message, {"protocolVersion": version, "capabilities": {"tools": {}}, **instructions()})
    elif method == "tools/list":
        list_tools(message)
    elif method == "tools/call":
        threading.Thread(target=call, args=(message,), daemon=True).start()
    elif "id" in message and method != "subscriptions/listen":
        refuse(message, -32601)


def main():
    if "mark" in FLAGS:
        with open(FLAGS["mark"], "a") as file:
            file.write(f"{os.getpid()}\n")
    if "stubborn" in FLAGS:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    emit(FLAGS.get("banner", "").encode())
    os.write(2, FLAGS.get("say", "").encode())
    if "exit" in FLAGS:
        sys.exit(FLAGS["exit"])
    while "wait-for" in FLAGS and not os.path.exists(FLAGS["wait-for"]):
        time.sleep(0.01)
    time.sleep(float(FLAGS.get("slow", 0)))
    for line in sys.stdin.buffer:
        message = json.loads(line)
        if len(line) < 4096:
            received.append(message)
        handle(message)
    while "stubborn" in FLAGS:
        time.sleep(100)


main()
