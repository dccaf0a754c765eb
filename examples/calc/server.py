"""A calculator served over MCP's stdio transport: one JSON-RPC message a line, and no dependencies."""

import json
import operator
import sys
from typing import Any

Json = dict[str, Any]

PROTOCOL_VERSION = "2025-11-25"
METHOD_NOT_FOUND, INVALID_PARAMS = -32601, -32602

TOOLS = {
    "add": ("Add two numbers.", operator.add),
    "multiply": ("Multiply two numbers.", operator.mul),
    "divide": ("Divide a by b.", operator.truediv),
}
TWO_NUMBERS = {
    "type": "object",
    "properties": {"a": {"type": "number"}, "b": {"type": "number"}},
    "required": ["a", "b"],
}


def text_result(text: str, *, is_error: bool = False) -> Json:
    return {"content": [{"type": "text", "text": text}], "isError": is_error}


def calculate(tool: str, arguments: Json) -> Json:
    """A tool's failure is a result rather than a protocol error, so that the model can read it and try again."""
    _, operation = TOOLS[tool]
    a, b = arguments.get("a"), arguments.get("b")
    if not {type(a), type(b)} <= {int, float}:
        return text_result("a and b must both be numbers", is_error=True)
    try:
        return text_result(str(operation(a, b)).removesuffix(".0"))
    except (ArithmeticError, ValueError) as error:
        return text_result(str(error), is_error=True)


def answer(method: str, params: Json) -> Json:
    """The `result` or `error` member of the reply."""
    match method:
        case "initialize":
            about = {"name": "calc", "version": "1.0.0"}
            return {"result": {"protocolVersion": PROTOCOL_VERSION, "capabilities": {"tools": {}}, "serverInfo": about}}
        case "ping":
            return {"result": {}}
        case "tools/list":
            tools = [
                {"name": name, "description": description, "inputSchema": TWO_NUMBERS}
                for name, (description, _) in TOOLS.items()
            ]
            return {"result": {"tools": tools}}
        case "tools/call" if params.get("name") in TOOLS:
            return {"result": calculate(params["name"], params.get("arguments") or {})}
        case "tools/call":
            return {"error": {"code": INVALID_PARAMS, "message": f"Unknown tool: {params.get('name')}"}}
        case _:
            return {"error": {"code": METHOD_NOT_FOUND, "message": f"Unknown method: {method}"}}


def main() -> None:
    for line in sys.stdin.buffer:
        request = json.loads(line)
        if "id" in request:  # A message without one is a notification, which gets no reply.
            reply = answer(request["method"], request.get("params") or {})
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)


if __name__ == "__main__":
    main()
