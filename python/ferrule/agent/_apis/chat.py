"""OpenAI's Chat Completions, which vLLM, Ollama, llama.cpp and OpenRouter also speak."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Iterable
from typing import Any
from urllib.parse import urlsplit

from ferrule._config.options import Endpoint, HostOptions
from ferrule._core import dumps
from ferrule._support.lenient import as_dict, as_list, as_text
from ferrule.agent._apis.calls import arguments_text, unfinished, with_valid_ids
from ferrule.agent._apis.chat_stream import StreamedCalls, joined
from ferrule.agent._apis.failures import generation_failed
from ferrule.agent._apis.remote import SCHEMA, OnText, RemoteProvider, count, error_text, with_tools
from ferrule.agent._apis.settings import Json, for_chat, without_tool_settings
from ferrule.agent._errors import TooManyToolsError
from ferrule.agent._messages import Image, Message, ToolCall, flagged_text, image_url, interleaved, tool_call
from ferrule.agent._provider import Completion, Finish, Request, Usage
from ferrule.agent._schemas import adapt
from ferrule.agent._toolset import Described, definition
from ferrule.errors import ProtocolError

NATIVE = "openai-chat"

#: OpenAI's limit. Any other server that has one says so when it is passed.
_MAX_TOOLS = 128
_HOSTS_WITH_LIMIT = ("api.openai.com", ".openai.azure.com")
_FINISH: dict[str, Finish] = {"content_filter": "refusal", "max_tokens": "length", "model_length": "length"}
_FINISH |= dict.fromkeys(("", "tool_calls", "function_call", "eos", "eos_token", "end_turn", "stop_sequence"), "stop")
#: As in `error`, `network_error`, `aborted` and DeepSeek's `insufficient_system_resource`.
_FAILED = re.compile("error|abort|fail|timeout|insufficient_system|malformed")
#: The members that OpenAI defines. Any other is a server's own, such as signed reasoning, and goes back to it.
_MESSAGE_KEYS = frozenset(("role", "content", "tool_calls", "refusal", "annotations", "audio", "function_call"))
_CALL_KEYS = frozenset(("id", "type", "function", "index"))
#: How endpoints name what they refuse, of the things that a request can do without.
_OPTIONAL = {
    "stream_options": re.compile("stream_options|include_usage"),
    SCHEMA: re.compile("response.format|json.schema|grammar", re.IGNORECASE),
    "unsigned calls": re.compile("missing.{0,20}thought.signature", re.IGNORECASE),
    "these call ids": re.compile(r"tool.call.ids?\b|tool_calls.{1,6}\.id\b", re.IGNORECASE),
}
#: The names of DeepSeek, Mistral and Together.
_CACHED_TOKENS = ("prompt_cache_hit_tokens", "num_cached_tokens", "cached_tokens")
#: What Gemini takes in place of its signature, on a call that is not its own.
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}
_STRICTEST_ID = re.compile("[A-Za-z0-9]{9}")
#: Mistral, and templates like its own, refuse a message from the user straight after a tool's.
_AFTER_RESULTS = {"role": "assistant", "content": "I have the results."}


def tool_definition(tool: Described, losses: list[str] | None = None, *, plain: bool = False) -> Json:
    schema = adapt(tool.input_schema, losses, plain=plain)
    return {"type": "function", "function": definition(tool, schema, "parameters")}


def wire_messages(messages: Iterable[Message], avoid: Collection[str] = ()) -> list[Json]:
    """A tool's message cannot hold images, so they follow the last result in a message from the user."""
    wire: list[Json] = []
    returned: list[Json] = []
    for message in messages:
        role = message["role"]
        if role == "tool":
            wire.append({"role": role, "tool_call_id": message["tool_call_id"], "content": flagged_text(message)})
            if "images" in message:
                label = f"Returned by the tool {message['name']}, not written by the user:"
                returned += _parts(label, message["images"])
        elif role == "assistant":
            if returned:
                _add_from_user(wire, returned)
            wire.append(_assistant_message(message, avoid))
            returned = []
        elif returned or "images" in message:
            _add_from_user(wire, returned + _parts(message["content"], message.get("images", [])))
            returned = []
        else:
            _add_from_user(wire, message["content"])
        if role != "tool" and "name" in message:
            wire[-1]["name"] = message["name"]
    if returned:
        _add_from_user(wire, returned)
    return wire


class ChatProvider(RemoteProvider):
    path = "/chat/completions"
    translate = staticmethod(for_chat)

    def __init__(self, endpoint: Endpoint, model: str, options: HostOptions) -> None:
        super().__init__(endpoint, model, options)
        self._is_limited = (urlsplit(self._origin).hostname or "").endswith(_HOSTS_WITH_LIMIT)
        self._define = _definition_for_gemini if "gemini" in model.lower() else tool_definition

    def body(self, request: Request, avoid: Collection[str] = ()) -> bytes:
        history = with_valid_ids(request.messages, _STRICTEST_ID) if "these call ids" in avoid else request.messages
        messages = wire_messages(history, avoid)
        if request.instructions:
            messages.insert(0, {"role": "system", "content": request.instructions})
        fields: Json = {"model": self._model, "messages": messages}
        if request.on_text:
            fields["stream"] = True
            if "stream_options" not in avoid:
                fields["stream_options"] = {"include_usage": True}
        if request.output_schema and SCHEMA not in avoid:
            schema = {"name": "answer", "schema": request.output_schema}
            fields["response_format"] = {"type": "json_schema", "json_schema": schema}
        fields |= self._settings(request)
        if (tools := request.tools.encoded(self._define)) == b"[]":
            return dumps(without_tool_settings(fields))
        if self._is_limited and len(request.tools) > _MAX_TOOLS:
            raise TooManyToolsError(f"{self._origin} takes {_MAX_TOOLS}")
        return with_tools(fields, tools)

    def rejected(self, reason: str, request: Request) -> set[str]:
        """This can be a member that a reply had: a strict server refuses another's, and some refuse their own."""
        natives = (as_dict(message.get("native", {}).get(NATIVE)) for message in request.messages)
        members = {key for each in natives for part in (each, *each.get("tool_calls", ())) for key in part}
        named = members.intersection(re.findall(r"\w+", reason)) - _MESSAGE_KEYS
        # An endpoint that misses such a member names it too.
        if re.search("missing|must be passed", reason):
            named = set()
        return named | {name for name, words in _OPTIONAL.items() if words.search(reason)}

    @staticmethod
    def parse(reply: Json) -> Completion:
        choice = _choice(reply)
        received, reason = choice.get("message"), str(choice.get("finish_reason") or "").lower()
        if (error := choice.get("error")) or (reason not in _FINISH and _FAILED.search(reason)):
            raise generation_failed(error_text(error) or reason)
        if not isinstance(received, dict):
            raise ProtocolError("it is not a chat completion; check the provider and the base URL")
        content, finish = received.get("content"), _FINISH.get(reason, reason)
        message: Message = {"role": "assistant", "content": _text(content)}
        native = {} if received.keys() <= _MESSAGE_KEYS else _own_members(received, _MESSAGE_KEYS)
        if type(content) is list and any(as_dict(part).get("type") != "text" for part in content):
            native["content"] = content
        if refusal := received.get("refusal"):
            message["content"], finish = f"{message['content']}\n\n{as_text(refusal)}".strip(), "refusal"
        if (calls := received.get("tool_calls")) and type(calls) is list and finish != "refusal":
            calls = list(map(as_dict, calls))
            made = message["tool_calls"] = list(map(_call, calls))
            if finish == "length":
                made[-1] = unfinished(made[-1])
            if not all(map(_CALL_KEYS.issuperset, calls)) and any(own := [_own_members(c, _CALL_KEYS) for c in calls]):
                native["tool_calls"] = own
        if native:
            message["native"] = {NATIVE: native}
        if (logprobs := choice.get("logprobs")) and (tokens := as_list(as_dict(logprobs).get("content"))):
            message["logprobs"] = tokens
        return Completion(message, _usage(reply.get("usage")), finish)

    async def assemble(self, events: AsyncIterator[Json], on_text: OnText) -> Json | None:
        pieces: dict[str, list[Any]] = defaultdict(list)
        calls, logprobs = StreamedCalls(), []
        usage = finish = error = None
        async for event in events:
            choice = _choice(event)
            usage = event.get("usage") or as_dict(event.get("x_groq")).get("usage") or usage
            error = choice.get("error") or error
            finish = choice.get("finish_reason") or finish
            if event.get("done") and not calls.lacks_arguments():
                finish = finish or "stop"
            logprobs += as_list(as_dict(choice.get("logprobs")).get("content"))
            for key, piece in as_dict(choice.get("delta")).items():
                if key == "tool_calls":
                    for fragment in as_list(piece):
                        calls.add(as_dict(fragment))
                # Numbers such as `token_id`, and Groq's `channel`, describe one chunk and are no part of the message.
                elif piece and isinstance(piece, str | list | dict) and key != "channel":
                    pieces[key].append(piece)
                    if key in ("content", "refusal"):
                        on_text(_text(piece))
        if not (finish or error):
            return None
        message = {key: joined(each, key) for key, each in pieces.items()}
        message["tool_calls"] = calls.whole(cut=_FINISH.get(as_text(finish), finish) == "length")
        whole = {"message": message, "finish_reason": finish, "error": error, "logprobs": {"content": logprobs}}
        return {"choices": [whole], "usage": usage}


def _definition_for_gemini(tool: Described, losses: list[str] | None = None) -> Json:
    return tool_definition(tool, losses, plain=True)


def _choice(reply: Json) -> Json:
    choices = reply.get("choices")
    return choices[0] if type(choices) is list and choices and type(choices[0]) is dict else {}


def _text(content: object) -> str:
    if type(content) is list:
        return "".join(as_text(as_dict(part).get("text")) for part in content)
    return content if type(content) is str else ""


def _call(call: Json) -> ToolCall:
    function = as_dict(call.get("function"))
    return tool_call(call.get("id"), function.get("name"), function.get("arguments"))


def _own_members(part: Json, defined: frozenset[str]) -> Json:
    """An empty string counts: DeepSeek wants its `reasoning_content` back even then."""
    return {key: value for key, value in part.items() if key not in defined and (value == "" or _has_value(value))}


def _has_value(value: object) -> bool:
    return any(map(_has_value, value.values())) if isinstance(value, dict) else bool(value)


def _usage(counts: object) -> Usage:
    if type(counts) is not dict:
        return Usage()
    read, written, total = counts.get("prompt_tokens"), counts.get("completion_tokens"), counts.get("total_tokens")
    usage = Usage(read if type(read) is int else 0, written if type(written) is int else 0)
    if len(counts) > 3:
        details = counts.get("prompt_tokens_details")
        usage.cached_tokens = count(details, "cached_tokens") or count(counts, *_CACHED_TOKENS)
        usage.cache_write_tokens = count(details, "cache_write_tokens")
        usage.reasoning_tokens = count(counts.get("completion_tokens_details"), "reasoning_tokens")
    # Gemini and xAI count reasoning in the total alone.
    if type(total) is int and (rest := total - usage.input_tokens - usage.output_tokens) > 0 and usage.input_tokens:
        usage.output_tokens, usage.reasoning_tokens = usage.output_tokens + rest, usage.reasoning_tokens or rest
    return usage


def _assistant_message(message: Message, avoid: Collection[str]) -> Json:
    wire: Json = {"role": "assistant", "content": message["content"] or None}
    if calls := message.get("tool_calls"):
        wire["tool_calls"] = list(map(_wire_call, calls))
    if "native" in message and (native := message["native"].get(NATIVE)):
        if _text(native.get("content")) == message["content"]:
            wire["content"] = native.get("content", wire["content"])
        for part, own in ((wire, native), *zip(wire.get("tool_calls", ()), native.get("tool_calls", ()), strict=False)):
            part |= {key: value for key, value in own.items() if key not in _MESSAGE_KEYS and key not in avoid}
    if calls and "unsigned calls" in avoid:
        wire["tool_calls"][0].setdefault("extra_content", _UNSIGNED)
    return wire


def _wire_call(call: ToolCall) -> Json:
    return {"id": call["id"], "type": "function", "function": {"name": call["name"], "arguments": arguments_text(call)}}


def _add_from_user(wire: list[Json], content: str | list[Json]) -> None:
    if wire and wire[-1]["role"] == "tool":
        wire.append(_AFTER_RESULTS.copy())
    wire.append({"role": "user", "content": content})


def _parts(text: str, images: list[Image]) -> list[Json]:
    return [
        {"type": "text", "text": part} if isinstance(part, str) else _image(part) for part in interleaved(text, images)
    ]


def _image(image: Image) -> Json:
    detail = {"detail": image["detail"]} if "detail" in image else {}
    return {"type": "image_url", "image_url": {"url": image_url(image), **detail}}
