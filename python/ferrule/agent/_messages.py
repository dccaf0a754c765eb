"""A conversation, in one shape for every provider: plain dicts that go to JSON and back unchanged."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Literal, Required, TypedDict, TypeVar, cast

from ferrule._core import REDACTED, dumps, finite, loads, scrub
from ferrule.errors import UsageError

T = TypeVar("T")

_INTERRUPTED = "The call was interrupted before its result came. It may or may not have taken effect."
_MAX_ARGUMENT_DEPTH = 100
_REDACTED_BYTES = REDACTED.encode()
_CALL_KEYS = {"id", "name", "arguments"}


class ToolCall(TypedDict):
    id: str
    name: str
    #: The model's own text, if that is not a JSON object.
    arguments: dict[str, Any] | str


class Image(TypedDict):
    media_type: str
    #: Base64.
    data: str


class Message(TypedDict, total=False):
    role: Required[Literal["user", "assistant", "tool"]]
    content: Required[str]
    #: It has `[redacted]` in it as its author wrote it, and no secret was removed.
    verbatim: bool

    # From the assistant.
    tool_calls: list[ToolCall]
    #: What an API wants back unchanged, such as signed thinking, under that API's name.
    native: dict[str, Any]

    # From a tool.
    tool_call_id: str
    name: str
    is_error: bool
    images: list[Image]
    #: All of a result that was cut. It is kept, and never sent.
    full_content: str


def tool_call(call_id: object, name: object, arguments: object) -> ToolCall:
    """A call from whatever a model sent. `arguments` is JSON text, or its value."""
    return {"id": str(call_id or ""), "name": str(name or ""), "arguments": _arguments(arguments)}


def flagged_text(message: Message) -> str:
    """The text, with "Error: " in front if the call failed, for an API that has no field to say so."""
    return f"Error: {message['content']}" if message.get("is_error") else message["content"]


def data_url(image: Image) -> str:
    return f"data:{image['media_type']};base64,{image['data']}"


def check_history(history: object) -> None:
    """Raises UsageError for what is not in this shape, such as an API's own messages."""
    if not isinstance(history, Sequence) or isinstance(history, str):
        raise UsageError(f"history= must be a list, such as an earlier answer.messages, not {type(history).__name__}")
    for position, message in enumerate(history):
        if flaw := _flaw(message):
            raise UsageError(f"history[{position}] {flaw}, as in an earlier answer.messages")


def repair_history(history: Iterable[Message]) -> list[Message]:
    """`history` with a result for every call: the APIs refuse a turn that was cut short."""
    messages: list[Message] = []
    unanswered: dict[str, ToolCall] = {}
    for message in history:
        if message["role"] == "tool":
            if unanswered.pop(message["tool_call_id"], None) is None:
                continue
        else:
            messages += map(_interrupted, unanswered.values())
            unanswered = {call["id"]: call for call in message.get("tool_calls", ())}
        messages.append(message)
    return [*messages, *map(_interrupted, unanswered.values())]


def without_images(message: Message) -> Message:
    if "images" not in message:
        return message
    plain = message.copy()
    del plain["images"]
    plain["content"] += "\n[The images were left out: the model refused them.]"
    return plain


def scrubbed(value: T) -> T:
    """A JSON value without known secrets or NaN: the same object, if it holds neither."""
    try:
        text = dumps(value).decode()
    except ValueError:
        text = dumps(value := finite(value)).decode()
    return value if scrub(text) is text else cast("T", _scrub_each(value))


def has_redaction(value: object) -> bool:
    """Whether `[redacted]` is anywhere in a JSON value."""
    try:
        return _REDACTED_BYTES in dumps(value)
    except (TypeError, ValueError):
        return REDACTED in repr(value)


def _interrupted(call: ToolCall) -> Message:
    return {"role": "tool", "tool_call_id": call["id"], "name": call["name"], "content": _INTERRUPTED, "is_error": True}


def _flaw(message: Any) -> str | None:
    if not isinstance(message, dict) or not isinstance(message.get("content"), str):
        return "must be a dict whose `content` is a string"
    if message.get("role") not in ("user", "assistant", "tool"):
        return "must have the `role` user, assistant or tool"
    if message["role"] == "tool" and "tool_call_id" not in message:
        return "must have a `tool_call_id`"
    calls = message.get("tool_calls", [])
    if not isinstance(calls, list) or not all(isinstance(c, dict) and c.keys() >= _CALL_KEYS for c in calls):
        return "must have `tool_calls` that each have an `id`, a `name` and `arguments`"
    return None


def _scrub_each(value: object, label: object = None) -> object:
    """An ordinary word is a secret only under a credential's name, so it is judged with its `label`."""
    if isinstance(value, dict):
        clean: dict[object, object] = {}
        for key, item in value.items():
            name = _scrub_each(key)
            # Two secrets as keys would become one.
            name = f"{name} {len(clean)}" if name in clean else name
            clean[name] = _scrub_each(item, value.get("name", key) if key == "value" else key)
        return clean
    if isinstance(value, list | tuple):
        return [_scrub_each(item) for item in value]
    if not isinstance(value, str | int):
        return value
    if (alone := scrub(text := str(value))) is not text:
        return alone
    if not isinstance(label, str):
        return value
    start, pair = f"{scrub(label)}: ", scrub(f"{label}: {text}")
    return value if pair == start + text else pair.removeprefix(start)


def _arguments(given: object) -> dict[str, Any] | str:
    try:
        value = loads(given.encode(errors="replace").strip() or b"{}") if isinstance(given, str) else given
        # What cannot be written again, NaN or endless nesting, would fail every later request.
        text = dumps({} if value is None else value)
    except ValueError:
        return str(given)
    if value is None:
        return {}
    shallow = len(text) < _MAX_ARGUMENT_DEPTH or _fits(value, _MAX_ARGUMENT_DEPTH)
    return value if isinstance(value, dict) and shallow else text.decode()


def _fits(value: object, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return True
    return depth > 0 and all(_fits(item, depth - 1) for item in (value.values() if isinstance(value, dict) else value))
