"""OpenAI's Responses API, without state: every request carries the conversation, and its reasoning encrypted."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Iterable

from ferrule._core import dumps
from ferrule._support.lenient import as_dict, as_list, as_text
from ferrule.agent._apis.calls import arguments_text, unfinished, with_valid_ids
from ferrule.agent._apis.failures import generation_failed
from ferrule.agent._apis.remote import SCHEMA, OnText, RemoteProvider, count, with_tools
from ferrule.agent._apis.settings import CHAT_ONLY, Json, for_responses, without_tool_settings
from ferrule.agent._errors import InputError
from ferrule.agent._messages import Message, ToolCall, flagged_text, image_url, interleaved, parse_arguments, tool_call
from ferrule.agent._provider import Completion, Finish, Request, Usage
from ferrule.agent._schemas import adapt
from ferrule.agent._toolset import Described, definition
from ferrule.errors import ProtocolError

NATIVE = "openai-responses"

_ENCRYPTED = "reasoning.encrypted_content"
_INCOMPLETE: dict[str, Finish] = {"max_output_tokens": "length", "content_filter": "refusal", "": "incomplete"}
_ENDINGS = ("response.completed", "response.incomplete", "response.failed")
_ID = re.compile(".{1,64}")
#: How endpoints name what they refuse, of the things that a request can do without.
_OPTIONAL = {
    _ENCRYPTED: re.compile(r"encrypted.content|(['`]|\.|parameter:? )include\b", re.IGNORECASE),
    SCHEMA: re.compile("text.format|response.format|json.schema|grammar", re.IGNORECASE),
}


def tool_definition(tool: Described, losses: list[str] | None = None) -> Json:
    """Strict mode, the default here, would make every optional argument required."""
    return {"type": "function", **definition(tool, adapt(tool.input_schema, losses), "parameters"), "strict": False}


def wire_items(messages: Iterable[Message]) -> list[Json]:
    items: list[Json] = []
    for message in messages:
        if message["role"] == "assistant":
            items += _own_items(message)
        elif message["role"] == "user":
            items.append({"role": "user", "content": _content(message["content"], message)})
        else:
            output = _content(flagged_text(message), message)
            items.append({"type": "function_call_output", "call_id": message["tool_call_id"], "output": output})
    return items


class ResponsesProvider(RemoteProvider):
    path = "/responses"
    translate = staticmethod(for_responses)

    def body(self, request: Request, avoid: Collection[str] = ()) -> bytes:
        fields: Json = {
            "model": self._model,
            "store": False,
            "input": wire_items(with_valid_ids(request.messages, _ID)),
        }
        if request.instructions:
            fields["instructions"] = request.instructions
        if request.on_text:
            fields["stream"] = True
        if (lacking := request.options.keys() & CHAT_ONLY) and self._origin.endswith("api.openai.com"):
            raise InputError(f"OpenAI's Responses API has no {min(lacking)}; remove it, or use openai-chat")
        fields |= self._settings(request)
        if _ENCRYPTED not in avoid and _ENCRYPTED not in (included := fields.get("include", ())):
            fields["include"] = [*included, _ENCRYPTED]
        if request.output_schema and SCHEMA not in avoid:
            schema = {"type": "json_schema", "name": "answer", "schema": request.output_schema, "strict": False}
            fields["text"] = {"format": schema} | as_dict(fields.get("text"))
        if not request.tools:
            return dumps(without_tool_settings(fields))
        return with_tools(fields, request.tools.encoded(tool_definition))

    def rejected(self, reason: str, request: Request) -> set[str]:
        return {name for name, words in _OPTIONAL.items() if words.search(reason)}

    @staticmethod
    def parse(reply: Json) -> Completion:
        if not isinstance(output := reply.get("output"), list):
            raise ProtocolError("it is not a response; check the provider and the base URL")
        items, finish = list(map(as_dict, output)), "stop"
        if (status := reply.get("status") or "completed") != "completed":
            finish = _finish(str(status), as_text(as_dict(reply.get("incomplete_details")).get("reason")))
        message: Message = {"role": "assistant", "content": "", "native": {NATIVE: items}}
        said, calls = _messages_and_calls(items)
        if said:
            message["content"] = _text(parts := _answer(said))
            for part in parts:
                finish = "refusal" if part.get("refusal") else finish
                if logprobs := part.get("logprobs"):
                    message["logprobs"] = message.get("logprobs", []) + as_list(logprobs)
            if any(map(_has_logprobs, said)):
                message["native"] = {NATIVE: list(map(_without_logprobs, items))}
        if calls and finish != "refusal":
            message["tool_calls"] = [_call(call, is_cut=finish != "stop" and call is items[-1]) for call in calls]
        return Completion(message, _usage(as_dict(reply.get("usage"))), finish)

    async def assemble(self, events: AsyncIterator[Json], on_text: OnText) -> Json | None:
        """Only finished items count, so no fragment can become a call."""
        done: dict[str, Json] = {}
        arguments: dict[str, list[str]] = defaultdict(list)
        response, speaker = None, None
        async for event in events:
            if (kind := event.get("type")) in ("response.output_text.delta", "response.refusal.delta"):
                if speaker not in (None, speaker := event.get("output_index")):
                    on_text("\n\n")
                on_text(as_text(event.get("delta")))
            elif kind == "response.output_item.done":
                item = as_dict(event.get("item"))
                done[f"{event.get('output_index')} {item.get('id')} {item.get('call_id')}"] = item
            elif kind == "response.function_call_arguments.delta":
                arguments[str(event.get("item_id") or event.get("output_index"))].append(as_text(event.get("delta")))
            elif kind in _ENDINGS:
                response = {"status": kind.removeprefix("response.")} | as_dict(event.get("response"))
        # OpenAI says to use the items as each finished. Some servers give them only then, and some only at the end.
        items = max(list(done.values()), as_list(as_dict(response).get("output")), key=len)
        for place, item in enumerate(map(as_dict, items)):
            if item.get("type") == "function_call" and item.get("arguments") in (None, "", "{}"):
                item["arguments"] = "".join(arguments.get(str(item.get("id"))) or arguments.get(str(place)) or "{}")
        return response and response | {"output": items}


def _finish(status: str, reason: str) -> Finish:
    if status in ("failed", "cancelled", "queued", "in_progress"):
        raise generation_failed(f"its status is {status}")
    return _INCOMPLETE.get(reason, reason) if status == "incomplete" else status


def _messages_and_calls(items: Iterable[Json]) -> tuple[list[Json], list[Json]]:
    said, calls = [], []
    for item in items:
        if (kind := item.get("type")) == "message":
            said.append(item)
        elif kind == "function_call":
            calls.append(item)
    return said, calls


def _answer(said: list[Json]) -> list[Json]:
    """The parts of what the model wrote. Where it has answered, its commentary on the way is no part of that."""
    if len(said) > 1:
        said = [item for item in said if item.get("phase") != "commentary"] or said
    parts: list[Json] = []
    for item in said:
        if parts:
            parts.append({"text": "\n\n"})
        parts += map(as_dict, as_list(item.get("content")))
    return parts


def _has_logprobs(item: Json) -> bool:
    return any(as_dict(part).get("logprobs") for part in as_list(item.get("content")))


def _without_logprobs(item: Json) -> Json:
    """Nothing needs them back, and a secret could not be found in them. A copy: an adapter's caller owns the reply."""
    if not _has_logprobs(item):
        return item
    parts = [part | {"logprobs": []} if as_dict(part).get("logprobs") else part for part in item["content"]]
    return item | {"content": parts}


def _text(parts: list[Json]) -> str:
    return "".join([as_text(part.get("text") or part.get("refusal")) for part in parts])


def _call(item: Json, *, is_cut: bool) -> ToolCall:
    call = tool_call(item.get("call_id"), item.get("name"), item.get("arguments"))
    return unfinished(call) if is_cut or item.get("status") == "incomplete" else call


def _usage(counts: Json) -> Usage:
    usage = Usage(count(counts, "input_tokens"), count(counts, "output_tokens"))
    if read := counts.get("input_tokens_details"):
        usage.cached_tokens, usage.cache_write_tokens = count(read, "cached_tokens"), count(read, "cache_write_tokens")
    if written := counts.get("output_tokens_details"):
        usage.reasoning_tokens = count(written, "reasoning_tokens")
    return usage


def _own_items(message: Message) -> list[Json]:
    """The items as they came, unless the message has been edited since, or is from another API."""
    calls, native = message.get("tool_calls", ()), message["native"].get(NATIVE, ()) if "native" in message else ()
    said, made = _messages_and_calls(native)
    if len(made) != len(calls) or (_text(_answer(said)) if said else "") != message["content"]:
        text = [{"type": "message", "role": "assistant", "content": message["content"]}] if message["content"] else []
        return text + [_call_item(call, {"type": "function_call"}) for call in calls]
    items, unplaced = [], iter(calls)
    for item in native:
        # A reply may have nulls where a request may not.
        if None in item.values():
            item = {key: value for key, value in item.items() if value is not None}
        items.append(_call_item(next(unplaced), item) if item.get("type") == "function_call" else item)
    # Reasoning that was cut off before it led to anything is refused.
    while items and items[-1].get("type") == "reasoning":
        items.pop()
    return items


def _call_item(call: ToolCall, item: Json) -> Json:
    text, written = arguments_text(call), item.get("arguments")
    if text != written and written and isinstance(written, str) and isinstance(call["arguments"], dict):
        text = written if parse_arguments(written) == call["arguments"] else text
    return item | {"call_id": call["id"], "name": call["name"], "arguments": text}


def _content(text: str, message: Message) -> str | list[Json]:
    if "images" not in message:
        return text
    return [
        {"type": "input_text", "text": part}
        if isinstance(part, str)
        else {"type": "input_image", "image_url": image_url(part), "detail": part.get("detail", "auto")}
        for part in interleaved(text, message["images"])
    ]
