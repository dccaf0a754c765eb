"""About how many tokens something takes. Each model has its own tokenizer, so this is an estimate for all of them."""

from __future__ import annotations

import math
import string
from collections import Counter
from collections.abc import Iterable, Mapping

from ferrule._calls.tool import Tool
from ferrule._core import dumps, finite
from ferrule.agent._schemas import adapt
from ferrule.agent._toolset import definition

#: Bytes of UTF-8, the tokens for each one, and the further tokens for each unbroken run of them.
#: Fitted to OpenAI's o200k_base on tool definitions, prose, code, JSON and Chinese.
_COSTS = (
    (string.ascii_letters.encode(), 0.08, 0.55),
    (string.ascii_uppercase.encode(), 0.04, 0.66),
    (string.digits.encode(), 0.33, 1.3),
    (string.punctuation.encode(), 0.21, 0.38),
    (string.whitespace.encode(), 0.02, 0),
    (b"\n", 0, 1.48),
    # The first byte of a character of two bytes (accents, Cyrillic), of three (Chinese), and of four (emoji).
    (bytes(range(0xC0, 0xE0)), 0.26, 0),
    (bytes(range(0xE0, 0xF0)), 0.7, 0),
    (bytes(range(0xF0, 0x100)), 2, 0),
)
#: The same, with a table for `bytes.translate` that makes those bytes 1 and all others 0.
_MASKS = [(bytes(byte in members for byte in range(256)), each, run) for members, each, run in _COSTS]


def estimate_tokens(value: object) -> int:
    """For text, or any other JSON value as compact JSON. Base64 counts as text, which is not how images are billed."""
    # The zero in front lets a run at the very start be found like any other.
    data = b"\0" + _encoded(value)
    tokens = 0.0
    for table, each, run in _MASKS:
        if count := (mask := data.translate(table)).count(1):
            tokens += each * count + (run and run * mask.count(b"\0\1"))
    return math.ceil(tokens)


def tokens_of(tool: Tool) -> int:
    return estimate_tokens(definition(tool, adapt(tool.input_schema)))


def tokens_by_server(tools: Iterable[Tool], instructions: Mapping[str, str] | None = None) -> dict[str, int]:
    """What each server adds to every request, largest first. A tool without a server counts under its kind."""
    tokens = Counter({server: estimate_tokens(text) for server, text in (instructions or {}).items()})
    for tool in tools:
        tokens[tool.server or tool.kind] += tokens_of(tool)
    return dict(tokens.most_common())


def _encoded(value: object) -> bytes:
    if isinstance(value, str):
        return value.encode(errors="replace")
    try:
        return dumps(value)
    except ValueError:
        return dumps(finite(value))
