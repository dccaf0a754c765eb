"""Anthropic's Messages API."""

from __future__ import annotations

import re
from collections.abc import AsyncIterator, Collection, Iterable, Mapping

from ferrule._core import dumps
from ferrule._support.lenient import as_dict, as_list, as_text
from ferrule.agent._apis.calls import unfinished, with_valid_ids
from ferrule.agent._apis.failures import generation_failed
from ferrule.agent._apis.remote import OnText, RemoteProvider, count, with_tools
from ferrule.agent._apis.settings import Json, for_anthropic, without_tool_settings
from ferrule.agent._messages import Image, Message, ToolCall, flagged_text, interleaved, parse_arguments, tool_call
from ferrule.agent._provider import Completion, Finish, Request, Usage
from ferrule.agent._schemas import adapt
from ferrule.agent._toolset import Described, definition
from ferrule.errors import ModelError, ProtocolError

NATIVE = "anthropic"

_VERSION = "2026-10-21"
#: The version that still has these settings. Only older models obey them; the others say so.
_SAMPLING_VERSION, _SAMPLING = "2023-06-01", frozenset(("temperature", "top_p", "top_k"))
#: The API has no default of its own. A longer reply is streamed, or its connection could be dropped as idle.
_MAX_TOKENS = 8192
_CACHE = {"type": "ephemeral"}
#: In characters. Shorter instructions are not worth one of a request's four cache marks.
_LONG_INSTRUCTIONS = 1024
_FINISH: dict[str, Finish] = {"max_tokens": "length", "model_context_window_exceeded": "length", "refusal": "refusal"}
_FINISH |= dict.fromkeys(("", "end_turn", "stop_sequence", "tool_use"), "stop")
_INPUT_TOKENS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
_THINKING = ("thinking", "redacted_thinking")
#: The member of a delta, and the member of the block that it adds to.
_DELTAS = {"partial_json": "input"} | {member: member for member in ("text", "thinking", "signature", "content")}
_ARGUMENT_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_ID = re.compile(r"[A-Za-z0-9_-]+")


def tool_definition(tool: Described, losses: list[str] | None = None) -> Json:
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
    for message in messages:
        role = "assistant" if message["role"] == "assistant" else "user"
        blocks = [_result(message)] if message["role"] == "tool" else _blocks(message)
        if wire and wire[-1]["role"] == role:
            wire[-1]["content"] += blocks
        elif blocks:
            wire.append({"role": role, "content": blocks})
    return wire


class AnthropicProvider(RemoteProvider):
    path = "/v1/messages"
    translate = staticmethod(for_anthropic)

    @staticmethod
    def root(base_url: str) -> str:
        return base_url.removesuffix("/v1")

    def headers(self, request: Request) -> Mapping[str, str]:
        version = _VERSION if _SAMPLING.isdisjoint(self._settings(request)) else _SAMPLING_VERSION
        # Some gateways read the key only from this header.
        key = {"x-api-key": self._endpoint.api_key} if self._endpoint.api_key else {}
        return {"anthropic-version": version, **key, **self._headers}

    def is_streamed(self, request: Request) -> bool:
        return request.on_text is not None or count(dict(self._settings(request)), "max_tokens") > _MAX_TOKENS

    def body(self, request: Request, avoid: Collection[str] = ()) -> bytes:
        messages = wire_messages(with_valid_ids(request.messages, _ID))
        fields = {"model": self._model, "max_tokens": _MAX_TOKENS, "messages": messages, **self._settings(request)}
        # This mark moves along with the conversation. The others let conversations share their tools and instructions.
        if cache := fields.pop("cache_control", None if "cache_control" in avoid else _CACHE):
            fields["cache_control"] = cache
        if cache and len(request.instructions) >= _LONG_INSTRUCTIONS:
            fields["system"] = [{"type": "text", "text": request.instructions, "cache_control": cache}]
        elif request.instructions.strip():
            fields["system"] = request.instructions
        if self.is_streamed(request):
            fields["stream"] = True
        if not request.tools:
            return dumps(without_tool_settings(fields))
        tools, mark = request.tools.encoded(tool_definition), b',"cache_control":' + dumps(cache) if cache else b""
        return with_tools(fields, tools.removesuffix(b"}]") + mark + b"}]")

    def rejected(self, reason: str, request: Request) -> set[str]:
        return {"cache_control"} if "cache_control" in reason else set()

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
        message: Message = {"role": "assistant", "content": _text(blocks)}
        if finish == "refusal" and (why := as_text(as_dict(reply.get("stop_details")).get("explanation"))):
            message["content"] = f"{message['content']}\n\n{why}".strip()
        if finish != "refusal" and (uses := [block for block in blocks if block.get("type") == "tool_use"]):
            calls = message["tool_calls"] = [
                tool_call(use.get("id"), use.get("name"), use.get("input")) for use in uses
            ]
            if finish == "length" and uses[-1] is blocks[-1]:
                calls[-1] = unfinished(calls[-1])
        if blocks != _blocks(message):
            message["native"] = {NATIVE: blocks}
        return Completion(message, _usage(as_dict(reply.get("usage"))), finish)

    async def assemble(self, events: AsyncIterator[Json], on_text: OnText) -> Json | None:
        blocks: dict[str, tuple[Json, dict[str, list[str]]]] = {}
        by_index: dict[str, tuple[Json, dict[str, list[str]]]] = {}
        usage: Json = {}
        stop: Json = {}
        async for event in events:
            index, delta = str(event.get("index")), as_dict(event.get("delta"))
            counts = as_dict(as_dict(event.get("message", event)).get("usage"))
            usage |= {key: tokens for key, tokens in counts.items() if tokens is not None}
            stop = delta if delta.get("stop_reason") else stop
            if event.get("type") == "content_block_start":
                delta = as_dict(event.get("content_block"))
                # A call whose start is repeated is still one call.
                by_index[index] = blocks.setdefault(f"{index} {delta.get('id') or len(blocks)}", (delta, {}))
            if index not in by_index:
                if delta.get("partial_json"):
                    raise generation_failed("it streamed arguments that belong to no call")
                continue
            block, pieces = by_index[index]
            if "citation" in delta:
                block["citations"] = [*as_list(block.get("citations")), delta["citation"]]
            for member, target in _DELTAS.items():
                if piece := as_text(delta.get(member)):
                    pieces.setdefault(target, []).append(piece)
                    if target == "text":
                        on_text(piece)
        for block, pieces in blocks.values():
            block |= {target: "".join(texts) for target, texts in pieces.items()}
            if "input" in pieces:
                block["input"] = parse_arguments(block["input"])
        return stop | {"content": [block for block, _ in blocks.values()], "usage": usage} if stop else None


def _text(blocks: list[Json]) -> str:
    return "".join([as_text(block.get("text")) for block in blocks])


def _usage(counts: Json) -> Usage:
    return Usage(
        count(counts, *_INPUT_TOKENS),
        count(counts, "output_tokens"),
        count(counts, "cache_read_input_tokens"),
        count(counts, "cache_creation_input_tokens"),
        count(counts.get("output_tokens_details"), "thinking_tokens"),
    )


def _blocks(message: Message) -> list[Json]:
    """The blocks as they came. If the message says something else, it is put together anew after its thinking."""
    calls, native = message.get("tool_calls", []), as_list(message.get("native", {}).get(NATIVE))
    uses = sum(block.get("type") == "tool_use" for block in native)
    if not native or uses != len(calls) or _text(native) != message["content"]:
        thinking = [block for block in native if block.get("type") in _THINKING]
        said = interleaved(message["content"], message.get("images", []))
        parts = ({"type": "text", "text": part} if isinstance(part, str) else _image(part) for part in said)
        native = [*thinking, *parts, *[{"type": "tool_use"}] * len(calls)]
    unplaced = iter(calls)
    return [
        _tool_use(next(unplaced), block) if block.get("type") == "tool_use" else block
        for block in native
        if block.get("type") != "text" or as_text(block.get("text")).strip()
    ]


def _tool_use(call: ToolCall, block: Json) -> Json:
    arguments = as_dict(call["arguments"])
    # Equal arguments stay in their own order.
    edited = {} if block.get("input") == arguments else {"input": arguments}
    return block | {"id": call["id"], "name": call["name"], **edited}


def _result(message: Message) -> Json:
    content: list[Json] = [{"type": "text", "text": message["content"] if message["content"].strip() else "{}"}]
    block = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": content}
    if not message.get("is_error"):
        content += map(_image, message.get("images", ()))
    elif "images" not in message:
        return block | {"is_error": True}
    else:  # a result that is marked as an error may hold only text
        content[:] = {"type": "text", "text": flagged_text(message)}, *map(_image, message["images"])
    return block


def _image(image: Image) -> Json:
    if "url" in image:
        return {"type": "image", "source": {"type": "url", "url": image["url"]}}
    return {"type": "image", "source": {"type": "base64", "media_type": image["media_type"], "data": image["data"]}}
