"""Anthropic's Messages API."""

from __future__ import annotations

import re
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from ferrule._calls.tool import Tool
from ferrule._config.options import Endpoint, HostOptions
from ferrule._core import dumps
from ferrule._support.lenient import as_dict, as_list
from ferrule.agent._messages import Message, tool_call
from ferrule.agent._provider import Completion, Finish, Request, Usage
from ferrule.agent._remote import Json, RemoteProvider, as_text, count, generation_failed
from ferrule.agent._schemas import adapt
from ferrule.agent._toolset import definition
from ferrule.errors import ModelError, ProtocolError

_VERSION = "2026-10-21"
#: The API has no default of its own.
_MAX_TOKENS = 8192
_FINISH: dict[str, Finish] = {"max_tokens": "length", "model_context_window_exceeded": "length", "refusal": "refusal"}
_FINISH |= dict.fromkeys(("", "end_turn", "stop_sequence", "tool_use"), "stop")
_INPUT_TOKENS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
_THINKING = ("thinking", "redacted_thinking")
#: The member of a delta, and the member of the block that it adds to.
_DELTAS = {"text": "text", "partial_json": "input", "thinking": "thinking", "signature": "signature"}
_ARGUMENT_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_NOT_IN_AN_ID = re.compile(r"[^A-Za-z0-9_-]")


def tool_definition(tool: Tool, losses: list[str] | None = None) -> Json:
    schema = adapt(tool.input_schema, losses)
    # A name such as `$filter` or `ids[]` fails the whole request, so such arguments are described in words.
    properties = schema["properties"]
    if unsafe := {name: properties.pop(name) for name in list(properties) if not _ARGUMENT_NAME.fullmatch(name)}:
        required = schema.get("required", [])
        rest = dumps({"properties": unsafe, "required": [name for name in required if name in unsafe]}).decode()
        schema["description"] = f"{as_text(schema.get('description'))} It also takes these arguments: {rest}".strip()
        schema |= {"required": [name for name in required if name not in unsafe], "additionalProperties": True}
    return definition(tool, schema)


def wire_messages(messages: Iterable[Message]) -> list[Json]:
    """Results are blocks of one message from the user, and no message may be empty."""
    wire: list[Json] = []
    ids = _CallIds()
    for message in messages:
        role = "assistant" if message["role"] == "assistant" else "user"
        blocks = [_result(message, ids)] if message["role"] == "tool" else _blocks(message, ids)
        if wire and wire[-1]["role"] == role:
            wire[-1]["content"] += blocks
        elif blocks:
            wire.append({"role": role, "content": blocks})
    return wire


class AnthropicProvider(RemoteProvider):
    def __init__(self, endpoint: Endpoint, model: str, settings: Mapping[str, Any], options: HostOptions) -> None:
        headers = {"anthropic-version": _VERSION}
        if endpoint.api_key:
            # The header that the SDK sent until lately, which some gateways still want.
            headers["x-api-key"] = endpoint.api_key
        base_url = (endpoint.base_url or "").rstrip("/").removesuffix("/v1")
        super().__init__(replace(endpoint, base_url=base_url), "/v1/messages", headers, options)
        self._fields = {"max_tokens": _MAX_TOKENS, **settings, "model": model}

    def body(self, request: Request) -> bytes:
        fields = self._fields | {"messages": wire_messages(request.messages)}
        if request.instructions.strip():
            fields["system"] = request.instructions
        if request.on_text:
            fields["stream"] = True
        if not request.tools:
            fields.pop("tool_choice", None)
            return dumps(fields)
        return b"".join((dumps(fields)[:-1], b',"tools":', request.tools.encoded(tool_definition), b"}"))

    @staticmethod
    def parse(reply: Json) -> Completion:
        if not isinstance(reply.get("content"), list):
            raise ProtocolError("it is not a message; check the provider and the base URL")
        if reply.get("stop_reason") == "schema_enforcement_failed":
            raise ModelError("the model's reply did not match the schema in model_options")
        blocks = list(map(as_dict, reply["content"]))
        if "error" in (reason := as_text(reply.get("stop_reason"))):
            raise generation_failed(reason)
        finish = _FINISH.get(reason, reason)
        message: Message = {"role": "assistant", "content": "".join(as_text(block.get("text")) for block in blocks)}
        if finish == "refusal" and (why := as_text(as_dict(reply.get("stop_details")).get("explanation"))):
            message["content"] = f"{message['content']}\n\n{why}".strip()
        if finish != "refusal" and (uses := [block for block in blocks if block.get("type") == "tool_use"]):
            calls = message["tool_calls"] = [
                tool_call(use.get("id"), use.get("name"), use.get("input")) for use in uses
            ]
            # At the token limit the API closes the unfinished input, and half of a call must not run.
            if finish == "length" and uses[-1] is blocks[-1] and isinstance(partial := calls[-1]["arguments"], dict):
                calls[-1]["arguments"] = dumps(partial).decode()[:-1]
        if thinking := [block for block in blocks if block.get("type") in _THINKING]:
            message["native"] = {"anthropic": thinking}
        usage = reply.get("usage")
        return Completion(message, Usage(count(usage, *_INPUT_TOKENS), count(usage, "output_tokens")), finish)

    async def assemble(self, events: AsyncIterator[Json], on_text: Callable[[str], object]) -> Json | None:
        blocks: dict[str, Json] = {}
        pieces: dict[tuple[str, str], list[str]] = {}
        usage: Json = {}
        stop: Json = {}
        async for event in events:
            index, delta = str(event.get("index")), as_dict(event.get("delta"))
            counts = as_dict(as_dict(event.get("message", event)).get("usage"))
            usage |= {key: tokens for key, tokens in counts.items() if tokens is not None}
            stop = delta if delta.get("stop_reason") else stop
            if event.get("type") == "content_block_start":
                blocks[index] = as_dict(event.get("content_block"))
                delta = blocks[index]
            for member, target in _DELTAS.items():
                if index in blocks and (piece := as_text(delta.get(member))):
                    pieces.setdefault((index, target), []).append(piece)
                    if target == "text":
                        on_text(piece)
        for (index, target), texts in pieces.items():
            blocks[index][target] = "".join(texts)
        return stop | {"content": list(blocks.values()), "usage": usage} if stop else None


class _CallIds:
    """A conversation may have begun with another provider, whose ids are freer and can repeat from step to step."""

    def __init__(self) -> None:
        self._used: set[str] = set()
        self._latest: dict[str, str] = {}

    def for_call(self, call_id: str) -> str:
        safe = _NOT_IN_AN_ID.sub("_", call_id)
        while safe in self._used:
            safe += f"_{len(self._used)}"
        self._used.add(safe)
        self._latest[call_id] = safe
        return safe

    def for_result(self, call_id: str) -> str:
        return self._latest.get(call_id, call_id)


def _blocks(message: Message, ids: _CallIds) -> list[Json]:
    blocks: list[Json] = [{"type": "text", "text": message["content"]}] if message["content"].strip() else []
    for call in message.get("tool_calls", ()):
        call_id = ids.for_call(call["id"])
        blocks.append({"type": "tool_use", "id": call_id, "name": call["name"], "input": as_dict(call["arguments"])})
    return as_list(message.get("native", {}).get("anthropic")) + blocks if blocks else []


def _result(message: Message, ids: _CallIds) -> Json:
    content: list[Json] = [{"type": "text", "text": message["content"] if message["content"].strip() else "{}"}]
    block = {"type": "tool_result", "tool_use_id": ids.for_result(message["tool_call_id"]), "content": content}
    if message.get("is_error"):  # an error may hold only text
        return block | {"is_error": True}
    content += ({"type": "image", "source": {"type": "base64", **image}} for image in message.get("images", ()))
    return block
