"""What a model sees of a tool's result."""

from __future__ import annotations

import binascii
import re
from typing import Any

from ferrule._core import dumps, loads, scrub
from ferrule.agent.messages import Image, Message, ToolCall
from ferrule.errors import RpcError, UnknownToolError
from ferrule.protocol.lenient import as_dict
from ferrule.protocol.results import ToolResult, describe

# The four types that both APIs take, and the stricter one's limits.
_IMAGE_TYPES = re.compile(
    rb"(?P<png>\x89PNG\r\n\x1a\n)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF.{4}WEBP)", re.DOTALL
)
_MAX_IMAGE_BASE64 = 5 << 20
_MAX_IMAGES = 20

#: A wrong name or a refused request is for the model to put right. Any other error is for the operator.
MODEL_MISTAKES = (UnknownToolError, RpcError)


def result_message(call: ToolCall, result: ToolResult, max_chars: int) -> Message:
    text, images = model_view(result)
    message = text_message(call, text, max_chars, is_error=result.is_error)
    if images:
        message["images"] = images
    return message


def malformed_message(call: ToolCall, max_chars: int) -> Message:
    reason = f"The arguments must be one valid JSON object, so the tool was not called: {call['arguments']}"
    return text_message(call, scrub(reason), max_chars, is_error=True)


def text_message(call: ToolCall, text: str, max_chars: int, *, is_error: bool) -> Message:
    """`text` must be scrubbed already: a cut could leave half of a secret."""
    message: Message = {"role": "tool", "tool_call_id": call["id"], "name": call["name"], "content": text}
    if is_error:
        message["is_error"] = True
    if len(text) > max_chars:
        message["content"], message["full_content"] = cut(text, max_chars), text
    return message


def model_view(result: ToolResult) -> tuple[str, list[Image]]:
    """All of the result as scrubbed text, and the images that a model can take. The rest get placeholders."""
    parts: list[str] = []
    images: list[Image] = []
    for block in result.content:
        if (text := block.get("text")) is not None:
            parts.append(text if isinstance(text, str) else dumps(text).decode())
        elif len(images) < _MAX_IMAGES and (image := _image(block)):
            images.append(image)
            parts.append(f"[image {image['media_type']}]")
        else:
            parts.append(describe(block))
    if (structured := result.structured) is not None and not _repeats(structured, parts):
        parts.append(_json(structured))
    text = "\n".join(filter(None, parts)) or "{}"
    return scrub(f"{text}\n[warning: {flaw}]" if (flaw := result.schema_error) else text), images


def cut(text: str, max_chars: int) -> str:
    """The start and the end, which is where errors and totals stand, with a marker between."""
    if len(text) <= max_chars:
        return text
    tail = max_chars // 5
    marker = f"[truncated: {len(text) - max_chars:,} of {len(text):,} characters are left out here. Ask for less.]"
    return f"{text[: max_chars - tail]}\n{marker}\n{text[len(text) - tail :]}"


def _image(block: dict[str, Any]) -> Image | None:
    """Judged by its bytes: a wrong label would have every later request refused."""
    data = block.get("data") if block.get("type") == "image" else as_dict(block.get("resource")).get("blob")
    if not isinstance(data, str) or len(data) > _MAX_IMAGE_BASE64:
        return None
    try:
        content = binascii.a2b_base64(data)
    except ValueError:
        return None
    if not (found := _IMAGE_TYPES.match(content)):
        return None
    return {"media_type": f"image/{found.lastgroup}", "data": binascii.b2a_base64(content, newline=False).decode()}


def _repeats(structured: Any, texts: list[str]) -> bool:
    """Whether the text says it already. SDKs wrap a plain value as `{"result": ...}`, and spread a list over blocks."""
    if not any(texts):
        return False
    is_wrapped = isinstance(structured, dict) and structured.keys() in ({"result"}, {"content"})
    value = structured[next(iter(structured))] if is_wrapped else structured
    if value == texts or value in texts:
        return True
    values = list(map(_parsed, texts))
    return value == values or value in values or structured in values


def _parsed(text: str) -> Any:
    try:
        return loads(text.encode(errors="replace"))
    except ValueError:
        return text


def _json(value: Any) -> str:
    try:
        return dumps(value).decode()
    except ValueError:  # NaN, which Python servers do send
        return ToolResult.of(structured=value).text
