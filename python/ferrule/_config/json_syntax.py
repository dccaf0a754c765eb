"""JSON text, with comments and trailing commas, to a Document.

Comments are blanked in place and the standard parser does the rest, so that positions hold and strings stay strict:
JSON5 parsers read "C:\\dir" as "C:dir" without a word.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path

from ferrule._config.document import MAX_DEPTH, TOO_DEEP, Bare, Document, Place, syntax_advice

_STRING = r'"(?:[^"\\\n]++|\\.)*+"?'
_COMMENT = r"//[^\n]*+|/\*(?s:.*?)(?:\*/|\Z)"
_EXTRAS = re.compile(rf"({_STRING})|{_COMMENT}|,(?=(?:\s++|(?>{_COMMENT}))*+[\]}}])")
_TOKENS = re.compile(rf"({_STRING})(\s*+:)?|[\[\]{{}},]")


def parse(text: str, path: Path) -> Document:
    document = Document(path)
    text = plain(text)
    if not text.strip():
        return document
    try:
        document.data = json.loads(text, parse_int=Bare, parse_float=Bare)
    except json.JSONDecodeError as error:
        advice = syntax_advice(text, error.lineno, r"write each backslash as \\" if "escape" in error.msg else "")
        message = f"not valid JSON at column {error.colno}: {error.msg.removesuffix(' at')}{advice}"
        raise document.unreadable(message, error.lineno) from None
    except RecursionError:
        raise document.unreadable(TOO_DEEP, 1) from None
    line, counted = 1, 0
    for place, key in keys(text):
        line += text.count("\n", counted, key.start())
        counted = key.start()
        if len(place) > MAX_DEPTH:
            raise document.unreadable(TOO_DEEP, line)
        document.mark(place, line)
    return document


def plain(text: str) -> str:
    """`text` with spaces in place of its comments and trailing commas."""
    return _EXTRAS.sub(lambda found: found[1] or re.sub(r"[^\n]", " ", found[0]), text)


def keys(text: str) -> Iterator[tuple[Place, re.Match[str]]]:
    """Each key of valid, plain JSON, and where it stands with its colon."""
    place: list[str | int] = []
    for token in _TOKENS.finditer(text):
        if token[2]:
            place[-1] = json.loads(token[1]) if "\\" in token[1] else token[1][1:-1]
            yield tuple(place), token
        elif token[0] in "[{":
            place.append(0)
        elif token[0] in "]}":
            place.pop()
        elif token[0] == "," and isinstance(place[-1], int):
            place[-1] += 1
