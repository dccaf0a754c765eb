"""Reads an earlier conversation, in ferrule's shape or OpenAI's, into one in which every call has one result."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

from ferrule._core import dumps, finite
from ferrule._support.lenient import as_dict, as_list
from ferrule.agent._errors import InputError
from ferrule.agent._images import read_image
from ferrule.agent._messages import Image, Message, ToolCall, tool_call, with_unique_ids

_INTERRUPTED = "The call was interrupted before its result came. It may or may not have taken effect."
_SYSTEM = ("system", "developer")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "resource")
_KEYS = Message.__required_keys__ | Message.__optional_keys__
_KINDS = {"tool_calls": list, "images": list, "left_out": list, "native": dict}
#: What servers add to a Chat Completions message and want back. A dataset's own members, such as a label, are not sent.
_REASONING = re.compile("reasoning|thinking|signature|extra_content")
#: What a reply is made of. Other items could give the endpoint tools that do not pass the gate.
_REPLY_PART = re.compile(r"message|text|reasoning|(redacted_)?thinking|compaction|\w*tool_use|\w+_(call|tool_result)")


class History(NamedTuple):
    messages: list[Message]
    #: The texts of its system messages.
    system: list[str]
    #: What had to be left out of it.
    notices: list[str]
    #: The last that was given is the assistant's: an answer, or a call that has no result.
    is_answered: bool


def read_history(given: object, name: str) -> History:
    if not isinstance(given, Sequence) or isinstance(given, str | bytes):
        raise InputError(f"{name} must be a list, such as an earlier answer.messages, not {type(given).__name__}")
    read = [_message(each, f"{name}[{position}]") for position, each in enumerate(given)]
    system = [message["content"] for message in read if message["role"] in _SYSTEM]
    spoken = [cast("Message", message) for message in read if message["role"] not in _SYSTEM]
    messages, orphans = _answered(spoken)
    notices = [f"results that answer no call were left out of the conversation: {orphans}"] if orphans else []
    if unsafe := [message for message in messages if not all(map(_is_reply, _native_parts(message)))]:
        notices.append(f"`native` members that hold more than a reply were left out: {len(unsafe)}")
        for message in unsafe:
            message["left_out"] = [*message.get("left_out", ()), "native"]
    return History(messages, system, notices, bool(spoken) and spoken[-1]["role"] == "assistant")


def _message(given: Any, place: str) -> dict[str, Any]:
    given = given.model_dump() if hasattr(given, "model_dump") else given
    if not isinstance(given, Mapping) or given.get("role") not in ("user", "assistant", "tool", *_SYSTEM):
        raise InputError(f"{place} must be a dict with the `role` user, assistant, tool or system")
    if given.get("function_call"):
        raise InputError(f"{place} has a `function_call`; write it under `tool_calls`")
    message = {key: value for key, value in given.items() if key in _KEYS and value is not None}
    for key, kind in _KINDS.items():
        if not isinstance(message.get(key, kind()), kind):
            raise InputError(f"{place} must have a {kind.__name__} as its `{key}`")
    role, calls = message["role"], message.pop("tool_calls", ())
    message.pop("native", None)
    if "content" not in given and not calls:
        raise InputError(f"{place} must have a `content`")
    message["content"], images = _content(given.get("content") or given.get("refusal") or "", place)
    images[:0] = (_image(each, place) for each in message.pop("images", ()))
    if (images and role not in ("user", "tool")) or (calls and role != "assistant"):
        raise InputError(f"{place} has {'calls' if calls else 'images'}, which the role {role} cannot have")
    if role == "tool" and "tool_call_id" not in message:
        raise InputError(f"{place} must have a `tool_call_id`")
    if images:
        message["images"] = images
    if calls:
        message["tool_calls"] = [_call(call, place) for call in calls]
    if role == "assistant" and (native := _native(given, place)):
        message["native"] = native
    try:
        dumps(message := as_dict(finite(message)))
    except (TypeError, ValueError) as error:
        raise InputError(f"{place} must be JSON values: {error}") from None
    return message


def _content(content: object, place: str) -> tuple[str, list[Image]]:
    if isinstance(content, str):
        return content, []
    if not isinstance(content, list | dict):
        raise InputError(f"{place} must have a string or a list of parts as its `content`")
    text, images = "", []
    # An MCP prompt's message has one part, by itself.
    for part in map(as_dict, content if isinstance(content, list) else [content]):
        kind, resource = part.get("type"), as_dict(part.get("resource"))
        if kind in _TEXT_PARTS and isinstance(piece := (resource or part).get("text", part.get(kind)), str):
            text = f"{text}\n{piece}" if text else piece
        elif kind in ("image_url", "input_image", "image"):
            source = part.get("image_url") or part
            given = part | as_dict(source) | {"at": len(text)} | ({"url": source} if isinstance(source, str) else {})
            images.append(_image(given, place))
        else:
            raise InputError(f"{place} has a part of type {kind!r}; the parts of `content` can be text and image_url")
    for image in images:
        if image["at"] == len(text):
            del image["at"]
    return text, images


def _image(given: object, place: str) -> Image:
    image = read_image(given, f"an image in {place}", None)
    if isinstance(at := as_dict(given).get("at"), int):
        image["at"] = at
    if isinstance(detail := as_dict(given).get("detail"), str):
        image["detail"] = detail
    return image


def _call(given: object, place: str) -> ToolCall:
    function = as_dict(as_dict(given).get("function", given))
    if "name" not in function:
        raise InputError(f"{place} must have `tool_calls` that each have an `id`, a `name` and `arguments`")
    call = tool_call(as_dict(given).get("id"), function["name"], function.get("arguments"))
    return call | {"via": function["via"]} if "via" in function else call


def _native(given: Mapping[str, Any], place: str) -> dict[str, Any]:
    """Members that a Chat Completions server added to its message are moved here, as is 0.1.0's `openai` entry."""
    native = dict(given.get("native") or {})
    own = {key: value for key, value in given.items() if value and _REASONING.search(str(key))}
    signed = [as_dict(call).get("extra_content") for call in given.get("tool_calls") or ()]
    if stored := as_dict(native.pop("openai", None)):
        own |= {"reasoning_content": stored["reasoning"]} if stored.get("reasoning") else {}
        signed = as_list(stored.get("extras"))
    if any(signed):
        own["tool_calls"] = [{"extra_content": each} if each else {} for each in signed]
    native |= {"openai-chat": own} if own else {}
    chat = native.get("openai-chat", {})
    lists = native.get("anthropic", []), native.get("openai-responses", []), as_dict(chat).get("tool_calls", [])
    if not isinstance(chat, dict) or not all(each == list(map(as_dict, as_list(each))) for each in lists):
        raise InputError(f"{place} has a `native` that is not as a provider wrote it; remove that member")
    return native


def _native_parts(message: Message) -> list[dict[str, Any]]:
    """Those that would be sent."""
    native = {} if "native" in message.get("left_out", ()) else message.get("native", {})
    return [*native.get("anthropic", ()), *native.get("openai-responses", ())]


def _is_reply(part: dict[str, Any]) -> bool:
    return bool(_REPLY_PART.fullmatch(str(part.get("type")))) and part.get("role", "assistant") == "assistant"


def _answered(history: Iterable[Message]) -> tuple[list[Message], int]:
    """The APIs refuse a call without its result, as after a turn that was cut short, and a result without its call."""
    messages: list[Message] = []
    waiting: list[tuple[str, ToolCall]] = []
    orphans = 0
    for message in history:
        if message["role"] != "tool":
            messages += (_interrupted(call) for _, call in waiting)
            given, waiting = message.get("tool_calls", []), []
            if given:
                message["tool_calls"] = with_unique_ids(given, len(messages))
                waiting = [(old["id"], new) for old, new in zip(given, message["tool_calls"], strict=True)]
            messages.append(message)
        elif (call_id := str(message["tool_call_id"])) in (ids := [old for old, _ in waiting]):
            _, call = waiting.pop(ids.index(call_id))
            messages.append(message | {"tool_call_id": call["id"], "name": call["name"]})
        else:
            orphans += 1
    return [*messages, *(_interrupted(call) for _, call in waiting)], orphans


def _interrupted(call: ToolCall) -> Message:
    return {"role": "tool", "tool_call_id": call["id"], "name": call["name"], "content": _INTERRUPTED, "is_error": True}
