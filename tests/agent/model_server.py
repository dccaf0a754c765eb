"""A model endpoint for each API that replays a script, and refuses what the real ones refuse.

Shapes are checked against the official SDKs' own request types. The rules that types cannot say are written out.
"""

import base64
import functools
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jsonschema
from pydantic import ConfigDict, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

KEY = "sk-test-0123456789"
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
UNBOUND = "Invalid `signature` in `thinking` block. The block is bound to a different conversation."
MAGIC = {"image/png": b"\x89PNG", "image/jpeg": b"\xff\xd8\xff", "image/gif": b"GIF8", "image/webp": b"RIFF"}


@dataclass
class Say:
    """A reply. `calls` are names with arguments. A stream stops after its text until `hold` is set."""

    text: str = ""
    calls: list = field(default_factory=list)
    thinking: str = ""
    cut: bool = False
    hold: threading.Event | None = None


@dataclass
class Raw:
    status: int
    body: object
    headers: dict = field(default_factory=dict)


def sse(*events):
    frames = (
        (f"event: {each['type']}\n" if "type" in each else "") + f"data: {json.dumps(each)}\n\n" for each in events
    )
    return Raw(200, "".join(frames), {"content-type": "text/event-stream"})


def error(status, message, headers=None, **more):
    return Raw(status, {"type": "error", "error": {"message": message, **more}}, headers or {})


class Refused(Exception):
    pass


def need(condition, message):
    if not condition:
        raise Refused(message)


@functools.cache
def sdk_validator(api, stream):
    if api == "openai":
        from openai.types.chat import completion_create_params as module

        name = "CompletionCreateParams"
    elif api == "openai-responses":
        from openai.types.responses import response_create_params as module

        name = "ResponseCreateParams"
    else:
        from anthropic.types import message_create_params as module

        name = "MessageCreateParams"
    params = getattr(module, name + ("Streaming" if stream else "NonStreaming"))
    adapter = TypeAdapter(list[params], config=ConfigDict(extra="forbid", arbitrary_types_allowed=True))

    class Generator(GenerateJsonSchema):
        def handle_invalid_for_json_schema(self, *_):
            return {"not": {}}  # files and paths, which the SDK turns into strings

    return jsonschema.Draft202012Validator(adapter.json_schema(schema_generator=Generator))


def check_tool(name, schema):
    need(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name), "invalid tool name")
    need(schema.get("type") == "object", "schema must be of type object")
    need(not schema.keys() & {"oneOf", "anyOf", "allOf", "enum", "not"}, "no union at the top level")
    need(is_schema(json.dumps(schema)), "JSON schema is invalid. It must match JSON Schema draft 2020-12")


@functools.cache
def is_schema(text):
    return jsonschema.Draft202012Validator(jsonschema.Draft202012Validator.META_SCHEMA).is_valid(json.loads(text))


def check_complete(node):
    if isinstance(node, dict):
        need(node.get("type") != "array" or "items" in node, "array schema missing items")
        need(node.get("type") != "object" or "properties" in node, "object schema missing properties")
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        check_complete(child)


def check_image(media_type, data):
    need(base64.b64decode(data, validate=True).startswith(MAGIC[media_type]), "data does not match its media type")


def check_image_url(url):
    if not url.startswith("https://"):
        check_image(*url.removeprefix("data:").split(";base64,"))


def check_openai(body):
    need("tools" not in body or body["tools"], "Invalid 'tools': empty array")
    need(len(body.get("tools", ())) <= 128, "Invalid 'tools': array too long. Expected maximum length 128")
    need("tools" in body or not body.keys() & {"tool_choice", "parallel_tool_calls"}, "only allowed with tools")
    need("stream_options" not in body or body.get("stream"), "stream_options needs stream")
    for tool in body.get("tools", ()):
        check_tool(tool["function"]["name"], tool["function"]["parameters"])
        check_complete(tool["function"]["parameters"])
    roles = [message["role"] for message in body["messages"] if message["role"] != "system"]
    for before, role in zip(["assistant", *roles], roles, strict=False):
        need(role == "tool" or (role == "user") == (before == "assistant"), f"Unexpected role {role} after {before}")
    waiting = []
    for message in body["messages"]:
        if message["role"] == "tool":
            need(message["tool_call_id"] in waiting, "a tool message must answer a preceding call")
            waiting.remove(message["tool_call_id"])
            continue
        need(not waiting, "tool_calls must be followed by tool messages")
        waiting = [call["id"] for call in message.get("tool_calls", ())]
        need(len(set(waiting)) == len(waiting), "duplicate call id")
        need(waiting or message["content"], "a message must have content or tool_calls")
        for call in message.get("tool_calls", ()):
            need(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", call["function"]["name"]), "invalid function name")
            json.loads(call["function"]["arguments"])
        for part in message["content"] if isinstance(message["content"], list) else ():
            if part["type"] == "image_url":
                check_image_url(part["image_url"]["url"])
    need(not waiting, "tool_calls must be followed by tool messages")


def check_responses(body):
    need(body["store"] is False, "this organisation keeps no responses")
    need("tools" in body or "tool_choice" not in body, "only allowed with tools")
    for tool in body.get("tools", ()):
        check_tool(tool["name"], tool["parameters"])
        check_complete(tool["parameters"])
    waiting, seen, items = [], [], body["input"]
    for item, following in zip(items, [*items[1:], {}], strict=True):
        if (kind := item.get("type")) == "reasoning":
            need(item.get("encrypted_content"), f"Item with id '{item['id']}' not found.")
            led_somewhere = following.get("type") in ("message", "function_call")
            need(led_somewhere, f"Item '{item['id']}' of type 'reasoning' was provided without its following item.")
        elif kind == "function_call":
            need(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", item["name"]), "invalid function name")
            need(item["call_id"] not in seen and len(item["call_id"]) <= 64, "invalid call_id")
            json.loads(item["arguments"])
            waiting.append(item["call_id"])
            seen.append(item["call_id"])
        elif kind == "function_call_output":
            need(item["call_id"] in waiting, "No tool call found for function call output")
            waiting.remove(item["call_id"])
        for part in parts if isinstance(parts := item.get("output", item.get("content")), list) else ():
            if part["type"] == "input_image":
                check_image_url(part["image_url"])
    need(not waiting, "No tool output found for function call")


def signature(body, position):
    """Thinking is bound to the instructions, the tools and the messages before it, but not to cache marks."""
    tools = [{key: value for key, value in tool.items() if key != "cache_control"} for tool in body.get("tools", ())]
    prefix = [body.get("system"), tools, body["messages"][:position]]
    return hashlib.sha256(json.dumps(prefix).encode()).hexdigest()


def check_anthropic(body):
    need("tools" in body or "tool_choice" not in body, "tool_choice may only be specified while providing tools")
    for tool in body.get("tools", ()):
        check_tool(tool["name"], tool["input_schema"])
        names = tool["input_schema"].get("properties", ())
        need(all(re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", name) for name in names), "invalid property key")
    need(body["messages"][0]["role"] == body["messages"][-1]["role"] == "user", "must start and end with the user")
    waiting, seen = [], []
    for position, message in enumerate(body["messages"]):
        blocks = message["content"]
        need(blocks, "messages must have non-empty content")
        blocks = [{"type": "text", "text": blocks}] if isinstance(blocks, str) else blocks
        results = [block for block in blocks if block["type"] == "tool_result"]
        need(results == blocks[: len(results)], "tool_result blocks must come first")
        need(sorted(block["tool_use_id"] for block in results) == sorted(waiting), "each tool_use needs its result")
        waiting = [block["id"] for block in blocks if block["type"] == "tool_use"]
        seen += waiting
        need(len(set(seen)) == len(seen), "tool_use ids must be unique")
        need(all(re.fullmatch(r"[A-Za-z0-9_-]+", each) for each in waiting), "invalid tool_use id")
        for block in blocks:
            need(block["type"] != "tool_use" or re.fullmatch(r"[A-Za-z0-9_-]{1,64}", block["name"]), "invalid name")
            need(block["type"] != "thinking" or block["signature"] == signature(body, position), UNBOUND)
        for block in blocks + [inner for result in results for inner in result["content"]]:
            need(block["type"] != "text" or block["text"].strip(), "text blocks must contain non-whitespace text")
            if block["type"] == "image" and block["source"]["type"] == "base64":
                check_image(block["source"]["media_type"], block["source"]["data"])


def pieces(text):
    return [text[start : start + 3] for start in range(0, len(text), 3)]


def openai_reply(say, turn, body):
    """The whole reply, and the same as events, with None where a stream is held."""
    calls = [
        {"id": f"call_{turn}_{n}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for n, (name, arguments) in enumerate(say.calls)
    ]
    finish = "length" if say.cut else "tool_calls" if calls else "stop"
    head = {"id": "chatcmpl-1", "created": 1, "model": "m"}
    usage = {"prompt_tokens": 11, "completion_tokens": 7, "total_tokens": 18}
    message = {"role": "assistant", "content": say.text or None} | ({"tool_calls": calls} if calls else {})
    choice = {"index": 0, "message": message, "finish_reason": finish}

    def chunk(delta, finish=None):
        choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
        return head | {"object": "chat.completion.chunk", "choices": choices}

    events = [chunk({"role": "assistant"}), *(chunk({"content": piece}) for piece in pieces(say.text)), None]
    for n, call in enumerate(calls):
        events.append(chunk({"tool_calls": [call | {"index": n, "function": call["function"] | {"arguments": ""}}]}))
        for piece in pieces(call["function"]["arguments"]):
            events.append(chunk({"tool_calls": [{"index": n, "function": {"arguments": piece}}]}))
    events += [chunk({}, finish), chunk({}) | {"choices": [], "usage": usage}]
    return head | {"object": "chat.completion", "choices": [choice], "usage": usage}, events


def responses_reply(say, turn, body):
    items = [{"id": f"rs_{turn}", "type": "reasoning", "summary": []}] if say.thinking else []
    if items and "reasoning.encrypted_content" in body.get("include", ()):
        items[0]["encrypted_content"] = base64.b64encode(say.thinking.encode()).decode()
    if say.text:
        part = {"type": "output_text", "text": say.text, "annotations": [], "logprobs": []}
        phase = "commentary" if say.calls else "final_answer"
        message = {"type": "message", "role": "assistant", "status": "completed", "phase": phase}
        items.append({"id": f"msg_{turn}", "content": [part], **message})
    for n, (name, arguments) in enumerate(say.calls):
        call = {"call_id": f"call_{turn}_{n}", "name": name, "arguments": json.dumps(arguments)}
        items.append({"id": f"fc_{turn}_{n}", "type": "function_call", "status": "completed", **call})
    head = {"id": "resp_1", "object": "response", "created_at": 1, "model": "m", "error": None, "output": []}
    head |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": [], "status": "in_progress"}
    usage = {"input_tokens": 11, "output_tokens": 7, "total_tokens": 18}
    usage |= {"input_tokens_details": {"cached_tokens": 6, "cache_write_tokens": 0}}
    whole = head | {"output": items, "usage": usage | {"output_tokens_details": {"reasoning_tokens": 0}}}
    whole["status"] = "incomplete" if say.cut else "completed"
    whole["incomplete_details"] = {"reason": "max_output_tokens"} if say.cut else None
    events = [{"type": "response.created", "response": head}]
    for index, item in enumerate(items):
        at = {"output_index": index, "item_id": item["id"]}
        empty = {"message": {"content": []}, "function_call": {"arguments": ""}}.get(item["type"], {})
        events.append({"type": "response.output_item.added", "output_index": index, "item": item | empty})
        if item["type"] == "message":
            at |= {"content_index": 0}
            events.append({"type": "response.content_part.added", "part": part | {"text": ""}, **at})
            kind = {"type": "response.output_text.delta", "logprobs": []}
            events += (kind | at | {"delta": piece} for piece in pieces(say.text))
        for piece in pieces(item.get("arguments", "")):
            events.append({"type": "response.function_call_arguments.delta", "delta": piece, **at})
        events.append({"type": "response.output_item.done", "output_index": index, "item": item})
    events += [None, {"type": f"response.{whole['status']}", "response": whole}]
    return whole, [event and event | {"sequence_number": n} for n, event in enumerate(events)]


def anthropic_reply(say, turn, body):
    signed = signature(body, len(body["messages"]))
    blocks = [{"type": "thinking", "thinking": say.thinking, "signature": signed}] if say.thinking else []
    blocks += [{"type": "text", "text": say.text}] if say.text else []
    for n, (name, arguments) in enumerate(say.calls):
        blocks.append({"type": "tool_use", "id": f"toolu_{turn}_{n}", "name": name, "input": arguments})
    stop = {"stop_reason": "max_tokens" if say.cut else "tool_use" if say.calls else "end_turn"}
    usage = {"input_tokens": 5, "cache_read_input_tokens": 6, "output_tokens": 1}
    head = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m", "content": [], "usage": usage}
    events = [{"type": "message_start", "message": head}, {"type": "ping"}]
    for index, block in enumerate(blocks):
        if block["type"] == "tool_use":
            text = json.dumps(block["input"]) if block["input"] else ""
            empty, deltas = {"input": {}}, [{"type": "input_json_delta", "partial_json": each} for each in pieces(text)]
        else:
            keys = [key for key in block if key != "type"]
            empty = dict.fromkeys(keys, "")
            split = {key: [block[key]] if key == "signature" else pieces(block[key]) for key in keys}
            deltas = [{"type": f"{key}_delta", key: piece} for key in keys for piece in split[key]]
        events.append({"type": "content_block_start", "index": index, "content_block": block | empty})
        events += ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        events.append({"type": "content_block_stop", "index": index})
    events += [None, {"type": "message_delta", "delta": stop, "usage": {"output_tokens": 7}}, {"type": "message_stop"}]
    return head | stop | {"content": blocks, "usage": usage | {"output_tokens": 7}}, events


#: Each API's path, its rules and its replies.
APIS = {
    "openai": ("/v1/chat/completions", check_openai, openai_reply),
    "openai-responses": ("/v1/responses", check_responses, responses_reply),
    "anthropic": ("/v1/messages", check_anthropic, anthropic_reply),
}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["content-length"])).decode())
        server.requests.append(body)
        server.heads.append((self.path, {name.lower(): value for name, value in self.headers.items()}))
        step = self.refusal(body) or server.refuses(body) or server.script.pop(0)
        if isinstance(step, Raw):
            return self.send(step)
        whole, events = APIS[server.api][2](step, len(server.requests), body)
        if not body.get("stream"):
            return self.send(Raw(200, whole))
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("connection", "close")
        self.end_headers()
        for event in events:
            if event:
                self.wfile.write(sse(event).body.encode())
            elif step.hold:
                step.hold.wait(60)
        return self.wfile.write(b"data: [DONE]\n\n" if server.api == "openai" else b"")

    def refusal(self, body):
        path, check, _ = APIS[self.server.api]
        if self.path.partition("?")[0] != path:
            return error(404, "not found")
        given = self.headers["authorization"]
        if self.server.key and given != f"Bearer {self.server.key}":
            return error(401, f"Incorrect API key provided: {given}")
        try:
            version = self.headers["anthropic-version"]
            need(version or self.server.api != "anthropic", "anthropic-version: header is required")
            if version == "2023-06-01":  # the SDK's types are those of the version after it
                body = {key: value for key, value in body.items() if key not in ("temperature", "top_p", "top_k")}
            json.dumps(body, ensure_ascii=False, allow_nan=False).encode()
            if self.server.strict:
                sdk_validator(self.server.api, bool(body.get("stream"))).validate([body])
                check(body)
        except (Refused, ValueError, jsonschema.ValidationError) as reason:
            return error(400, getattr(reason, "message", str(reason)), type="invalid_request_error")
        return None

    def send(self, raw):
        content = (raw.body if isinstance(raw.body, str) else json.dumps(raw.body)).encode()
        self.send_response(raw.status)
        for name, value in {"content-type": "application/json", "content-length": len(content), **raw.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


class ModelServer(ThreadingHTTPServer):
    def __init__(self, api, key=KEY):
        super().__init__(("127.0.0.1", 0), Handler)
        self.api, self.key, self.strict = api, key, True
        self.vendor = api.partition("-")[0].upper()
        self.script, self.requests, self.heads = [], [], []
        #: A test's own rule: from a request's body to an error, or to None.
        self.refuses = lambda body: None
        self.url = f"http://127.0.0.1:{self.server_port}" + ("" if api == "anthropic" else "/v1")
        self.options = {"provider": api, "model": "m", "base_url": self.url, "api_key": key}

    def sent(self, number=-1):
        """The conversation in one request."""
        return self.requests[number].get("messages") or self.requests[number]["input"]

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
