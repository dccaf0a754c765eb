"""Finds what a result says twice. MCP asks servers to put their structured content in the content blocks as well."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any

from ferrule._core import scrub
from ferrule._mcp.blocks import Block, binary, document
from ferrule._support.lenient import from_json

#: A shorter value may match a block by chance, and costs little more than the mark that would replace it.
_SHORTEST = 32
_OPENING_CHARS = 20
_BASE64 = re.compile(rf"[A-Za-z0-9+/_-]{{{_SHORTEST},}}=*")
#: The keys that SDKs wrap any value in. Any other says what a bare number means, as in `{"failed": 3}`.
_SDK_WRAPPERS = ("result", "content")

#: The mark for each value that the blocks hold: by its type and length, which rule most out cheaply, and its `_key`.
_Marks = dict[tuple[type, int], dict[str, str]]


def addition(structured: Any, blocks: list[Block], texts: list[str]) -> Any:
    """What structured content adds to the blocks: None, or itself with a mark in place of each part that they hold.

    `texts` are the blocks as they are shown.
    """
    if not any(texts):
        return structured
    if structured is None or repeats(structured, texts) or _repeats_blocks(structured, blocks):
        return None
    try:
        return _marked(structured, marks) if (marks := _marks(blocks)) else structured
    except RecursionError:
        return structured


def repeats(structured: Any, texts: list[str]) -> bool:
    """Whether the texts say all of it. SDKs wrap a plain value in an object, and spread a list over blocks."""
    if not any(texts):
        return False
    values = _unwrapped(structured)
    if (inner := values[-1]) in texts or inner == texts:
        return True
    parsed = list(map(_parsed, texts))
    for value in values:
        if value in parsed or value == parsed:
            return True
    if not isinstance(inner, str):
        return False
    whole = "\n".join(texts)
    return inner == whole or (len(inner) >= _SHORTEST and inner in whole)


def without_binary(text: str, blocks: Sequence[Block]) -> str:
    """`text` with a mark wherever it spells out a block's binary data, as in a data URL or in JSON."""
    marks = _binary_marks(blocks)
    return _BASE64.sub(lambda found: marks.get(found[0], found[0]), text) if marks else text


def _repeats_blocks(structured: Any, blocks: list[Block]) -> bool:
    """Whether all of it is the blocks themselves, or what one that is not text holds."""
    wholes: list[Any] = [blocks, *blocks]
    if others := [block for block in blocks if block.get("text") is None]:
        if repeats(structured, list(filter(None, map(document, others)))):
            return True
        wholes += (part for block in others for part in (binary(block), block.get("resource")) if part)
    return any(value in wholes for value in _unwrapped(structured))


def _unwrapped(value: Any) -> list[Any]:
    """The value, and what its wrappers hold. One of them may have any key: a longer path of keys is information."""
    values, takes_any_key = [value], True
    while type(value) is dict and len(value) == 1:
        ((key, value),) = value.items()
        if key not in _SDK_WRAPPERS:
            if not (takes_any_key and value and isinstance(value, str | dict | list)):
                break
            takes_any_key = False
        values.append(value)
    return values


def _marks(blocks: Sequence[Block]) -> _Marks:
    held: list[tuple[Any, str]] = [*_binary_marks(blocks).items()]
    held += ((each, f"[the link above to {each.get('uri')}]") for each in blocks if each.get("type") == "resource_link")
    texts = list(filter(None, map(_text, blocks)))
    for text in (text for text in texts if len(text) >= _SHORTEST):
        # Scrubbed first, so that the cut shows no half of a secret.
        which = f" that starts: {scrub(text)[:_OPENING_CHARS]}…" if len(texts) > 1 else ""
        mark = f"[the text above{which}]"
        held += ((text, mark), (_parsed(text), mark))
    marks: _Marks = {}
    for value, mark in held:
        if isinstance(value, str | dict | list) and len(key := _key(value)) >= _SHORTEST:
            marks.setdefault((type(value), len(value)), {})[key] = mark
    return marks


def _binary_marks(blocks: Sequence[Block]) -> dict[str, str]:
    parts = enumerate(filter(None, map(binary, blocks)), 1)
    return {data: f"[binary part {number}]" for number, data in parts if len(data) >= _SHORTEST}


def _marked(value: Any, marks: _Marks) -> Any:
    if not isinstance(value, str | dict | list):
        return value
    if (alike := marks.get((type(value), len(value)))) and (mark := alike.get(_key(value))):
        return mark
    if isinstance(value, dict):
        return {key: _marked(member, marks) for key, member in value.items()}
    return [_marked(item, marks) for item in value] if isinstance(value, list) else value


def _key(value: Any) -> str:
    """The same for equal values."""
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=repr)


def _text(block: Block) -> str:
    return text if isinstance(text := block.get("text"), str) else document(block) or ""


def _parsed(text: str) -> Any:
    """The JSON value that it is, or the object that it has a heading or a code fence around; or else itself."""
    try:
        return from_json(text)
    except ValueError:
        inner = text[text.find("{") : text.rfind("}") + 1]
        return value if 0 < len(inner) < len(text) and type(value := _parsed(inner)) is dict else text
