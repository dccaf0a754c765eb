"""A parsed file of any format: plain data, the line of each key, and the problems found in it."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path

from ferrule.errors import DeclarationError, Problem

#: The keys and indexes that lead to a value.
Place = tuple[str | int, ...]

MAX_BYTES = 1 << 20
MAX_DEPTH = 100
TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep"
_NO_BREAK_SPACE = "\xa0"


class Bare(str):
    """An unquoted scalar as it was typed. The key that holds it decides if `no` or `1.10` is text."""

    __slots__ = ()


class Document:
    def __init__(self, path: Path | None, data: object = None) -> None:
        self.path = path
        self.data = data
        self.lines: dict[Place, int] = {}
        self.problems: list[Problem] = []
        #: What `check` points out, although the file loads.
        self.notes: list[Problem] = []
        self._faulted: set[Place] = set()

    def blank(self) -> Document:
        """The same file, with nothing reported yet."""
        document = Document(self.path, self.data)
        document.lines = self.lines
        return document

    def line(self, place: Place) -> int | None:
        """The line of `place`, or of the nearest thing that contains it."""
        while place and place not in self.lines:
            place = place[:-1]
        return self.lines.get(place, 1 if self.path else None)

    def report(self, place: Place, message: str) -> None:
        self.problems.append(self._about(place, message))
        self._faulted.update(place[:length] for length in range(len(place) + 1))

    def note(self, place: Place, message: str) -> None:
        self.notes.append(self._about(place, message))

    def alias(self, place: Place, nested: Place, keys: Iterable[str]) -> None:
        """Let keys that are read as if they stood in `place` keep the lines that they have in `nested`."""
        self.lines.update({(*place, key): line for key in keys if (line := self.lines.get((*nested, key)))})

    def faulted(self, place: Place) -> bool:
        """Whether a problem was reported at or below `place`, so that its consequences need not be."""
        return place in self._faulted

    def mark(self, place: Place, line: int) -> None:
        """Record where a key stands. Parsers keep the last of two equal keys, which would lose the first silently."""
        first = self.lines.get(place)
        self.lines[place] = line
        if str(place[-1]).startswith(_NO_BREAK_SPACE):
            self.report(place, "is indented with no-break spaces; retype them as plain ones")
        elif first is not None:
            self.report(place, f"already set on line {first}; remove one of the two")

    def unreadable(self, message: str, line: int | None) -> DeclarationError:
        return DeclarationError([Problem(message, self.path, line)])

    def _about(self, place: Place, message: str) -> Problem:
        name = "".join(f"[{key}]" if isinstance(key, int) else f".{shown_key(key)}" for key in place).removeprefix(".")
        return Problem(f"{name}: {message}" if name else message, self.path, self.line(place))


def syntax_advice(text: str, line: int, about_backslashes: str, otherwise: str = "") -> str:
    """The likely fix for a syntax error, to follow the parser's own words. Most come of pasting."""
    lines = text.split("\n")[:line]
    nearby = "".join(lines[-2:])
    if lines[-1].startswith("```"):
        advice = "remove the Markdown fence"
    elif _NO_BREAK_SPACE in nearby:
        advice = "retype the no-break space on this line, or the one above, as a plain space"
    elif "\u201c" in nearby or "\u201d" in nearby:
        advice = "replace the curly quotes with straight ones"
    else:
        advice = about_backslashes if "\\" in lines[-1] else otherwise
    return f"; {advice}" if advice else ""


def shown_key(key: str) -> str:
    """A key, cut where a value begins if one was typed into it (`TOKEN=abc: x`)."""
    name, equals, _ = key.partition("=")
    return (name[:80] if name.isprintable() else ascii(name[:80])) + ("=…" if equals else "")


def decode(content: bytes, path: Path) -> str:
    try:
        return content.decode(json.detect_encoding(content)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise DeclarationError([Problem("not valid UTF-8; save the file as UTF-8", path, line)]) from None
