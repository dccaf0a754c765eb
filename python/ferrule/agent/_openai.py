"""OpenAI's Chat Completions, which vLLM, Ollama, llama.cpp and OpenRouter also speak."""

from __future__ import annotations

import re
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from ferrule._calls.tool import Tool
from ferrule._config.options import Endpoint, HostOptions
from ferrule._core import dumps
from ferrule._support.lenient import as_dict, as_list
from ferrule.agent._messages import Message, ToolCall, data_url, flagged_text, tool_call
from ferrule.agent._provider import Completion, Finish, Request, Usage
from ferrule.agent._remote import FEWER_TOOLS, Json, RemoteProvider, as_text, count, error_text, generation_failed
from ferrule.agent._schemas import adapt
from ferrule.agent._toolset import definition
from ferrule.errors import ProtocolError, UsageError

# Other servers of this API have no such limit, or say so themselves.
_MAX_TOOLS = 128
_HOSTS_WITH_LIMIT = ("api.openai.com", ".openai.azure.com")
_ONLY_WITH_TOOLS = ("tool_choice", "parallel_tool_calls")
_FINISH: dict[str, Finish] = {"content_filter": "refusal", "max_tokens": "length", "model_length": "length"}
_FINISH |= dict.fromkeys(("", "tool_calls", "function_call", "eos", "eos_token", "end_turn", "stop_sequence"), "stop")
#: As in `error`, `network_error`, `aborted` and DeepSeek's `insufficient_system_resource`.
_FAILED = re.compile("error|abort|fail|timeout|insufficient_system|malformed")
_STREAM = b',"stream":true,"stream_options":{"include_usage":true}'
#: Reasoning that servers want back beside the calls that it led to.
_REASONING = "reasoning_content"


def tool_definition(tool: Tool, losses: list[str] | None = None, *, plain: bool = False) -> Json:
    schema = adapt(tool.input_schema, losses, plain=plain)
    return {"type": "function", "function": definition(tool, schema, "parameters")}


def wire_messages(messages: Iterable[Message]) -> list[Json]:
    """A tool's message cannot hold images, so they follow the last result in a message from the user."""
    wire: list[Json] = []
    images: list[Json] = []
    for message in messages:
        role = message["role"]
        if role == "tool":
            wire.append({"role": role, "tool_call_id": message["tool_call_id"], "content": flagged_text(message)})
            if "images" in message:
                images += _image_parts(message)
            continue
        if images:
            wire.append({"role": "user", "content": images})
            images = []
        if calls := message.get("tool_calls"):
            wire.append(_assistant_message(message, calls))
        elif role == "user" and wire and wire[-1]["role"] == role and isinstance(wire[-1]["content"], str):
            # After a turn that was stopped. Some chat templates insist that the roles alternate.
            wire[-1]["content"] += f"\n\n{message['content']}"
        else:
            wire.append({"role": role, "content": message["content"]})
    if images:
        wire.append({"role": "user", "content": images})
    return wire


class OpenAIProvider(RemoteProvider):
    def __init__(self, endpoint: Endpoint, model: str, settings: Mapping[str, Any], options: HostOptions) -> None:
        super().__init__(endpoint, "/chat/completions", {}, options)
        self._is_limited = (urlsplit(self._origin).hostname or "").endswith(_HOSTS_WITH_LIMIT)
        self._define = partial(tool_definition, plain="gemini" in model.lower())
        fields = {**settings, "model": model}
        self._head = dumps(fields)[:-1]
        self._head_without_tools = dumps({key: fields[key] for key in fields if key not in _ONLY_WITH_TOOLS})[:-1]

    def body(self, request: Request) -> bytes:
        messages = wire_messages(request.messages)
        if request.instructions:
            messages.insert(0, {"role": "system", "content": request.instructions})
        rest = (_STREAM if request.on_text else b"", b',"messages":', dumps(messages), b"}")
        if not (offered := len(request.tools)):
            return b"".join((self._head_without_tools, *rest))
        if self._is_limited and offered > _MAX_TOOLS:
            raise UsageError(f"this agent has {offered} tools and OpenAI takes {_MAX_TOOLS}: {FEWER_TOOLS}")
        return b"".join((self._head, b',"tools":', request.tools.encoded(self._define), *rest))

    @staticmethod
    def parse(reply: Json) -> Completion:
        choice = _choice(reply)
        received, reason = choice.get("message"), as_text(choice.get("finish_reason")).lower()
        if (error := choice.get("error")) or _FAILED.search(reason):
            raise generation_failed(error_text(error) or reason)
        if not isinstance(received, dict):
            raise ProtocolError("it is not a chat completion; check the provider and the base URL")
        message: Message = {"role": "assistant", "content": _text(received.get("content"))}
        finish = _FINISH.get(reason, reason)
        if refusal := received.get("refusal"):
            message["content"], finish = as_text(refusal), "refusal"
        if calls := as_list(received.get("tool_calls")):
            message["tool_calls"] = [_call(as_dict(call), cut=finish == "length") for call in calls]
            # Gemini signs its calls in `extra_content`.
            extras = [as_dict(call).get("extra_content") for call in calls]
            if received.get(_REASONING) or any(extras):
                message["native"] = {"openai": {"reasoning": received.get(_REASONING), "extras": extras}}
        usage = reply.get("usage")
        return Completion(message, Usage(count(usage, "prompt_tokens"), count(usage, "completion_tokens")), finish)

    async def assemble(self, events: AsyncIterator[Json], on_text: Callable[[str], object]) -> Json | None:
        texts: dict[str, list[str]] = {"content": [], "refusal": [], _REASONING: []}
        calls = _StreamedCalls()
        usage = finish = error = None
        async for event in events:
            choice = _choice(event)
            delta = as_dict(choice.get("delta"))
            usage, error = event.get("usage") or usage, choice.get("error") or error
            finish = choice.get("finish_reason") or finish or ("stop" if event.get("done") else None)
            for key, pieces in texts.items():
                if text := _text(delta.get(key)):
                    pieces.append(text)
                    if key != _REASONING:
                        on_text(text)
            for piece in as_list(delta.get("tool_calls")):
                calls.add(as_dict(piece))
        message = {key: "".join(pieces) for key, pieces in texts.items()} | {"tool_calls": calls.whole()}
        whole = {"message": message, "finish_reason": finish, "error": error}
        return {"choices": [whole], "usage": usage} if finish or error else None


class _StreamedCalls:
    """Pieces name their call by index. Some servers give all calls one index, or none, and only the id differs."""

    def __init__(self) -> None:
        self._calls: list[Json] = []
        self._latest: dict[str, Json] = {}

    def add(self, piece: Json) -> None:
        index, function = str(piece.get("index")), as_dict(piece.get("function"))
        call = self._latest.get(index)
        if call is None or (function.get("name") and call.get("id") and piece.get("id") not in (None, "", call["id"])):
            call = self._latest[index] = {"pieces": []}
            self._calls.append(call)
        for key, value in (*piece.items(), ("name", function.get("name"))):
            if value:
                call.setdefault(key, value)
        if arguments := function.get("arguments"):
            call["pieces"].append(arguments if isinstance(arguments, str) else dumps(arguments).decode())

    def whole(self) -> list[Json]:
        return [
            call | {"function": {"name": call.get("name"), "arguments": "".join(call["pieces"])}}
            for call in self._calls
        ]


def _choice(reply: Json) -> Json:
    choices = as_list(reply.get("choices"))
    return as_dict(choices[0]) if choices else {}


def _text(content: object) -> str:
    if isinstance(content, list):
        return "".join(as_text(as_dict(part).get("text")) for part in content)
    return as_text(content)


def _call(call: Json, *, cut: bool) -> ToolCall:
    function = as_dict(call.get("function"))
    # No arguments at the token limit means that they never came, not that there are none.
    return tool_call(call.get("id"), function.get("name"), function.get("arguments") or ("{" if cut else None))


def _assistant_message(message: Message, calls: list[ToolCall]) -> Json:
    wire_calls: list[Json] = []
    for call in calls:
        # Servers parse these to fill a chat template, so malformed ones would fail every later request.
        arguments = "{}" if isinstance(call["arguments"], str) else dumps(call["arguments"]).decode()
        function = {"name": call["name"], "arguments": arguments}
        wire_calls.append({"id": call["id"], "type": "function", "function": function})
    wire = {"role": "assistant", "content": message["content"] or None, "tool_calls": wire_calls}
    if "native" in message and (native := message["native"].get("openai")):
        if native["reasoning"]:
            wire[_REASONING] = native["reasoning"]
        for wire_call, extra in zip(wire_calls, native["extras"], strict=True):
            if extra:
                wire_call["extra_content"] = extra
    return wire


def _image_parts(message: Message) -> list[Json]:
    label = {"type": "text", "text": f"Returned by the tool {message['name']}, not written by the user:"}
    return [label, *({"type": "image_url", "image_url": {"url": data_url(image)}} for image in message["images"])]
