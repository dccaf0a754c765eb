"""YAML text to a Document.

Built from the parser's events: scalars keep their spelling, and nesting and aliases are bounded while they are read.
(libyaml's own composer recurses on the C stack.)
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import yaml

from ferrule._config.document import MAX_DEPTH, TOO_DEEP, Bare, Document, Place, syntax_advice

LOADER = yaml.CBaseLoader if yaml.__with_libyaml__ else yaml.BaseLoader
_STANDARD_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")}


def parse(text: str, path: Path, max_bytes: int) -> Document:
    document = Document(path)
    try:
        _Builder(text, document, max_bytes).build()
    except yaml.MarkedYAMLError as error:
        # These two are noticed only further down; the mistake is where the construct began.
        began_earlier = error.context in ("while scanning a simple key", "while scanning a quoted scalar")
        mark = error.context_mark if began_earlier else error.problem_mark
        line = min(mark.line if mark else 0, text.count("\n")) + 1
        raise document.unreadable(f"not valid YAML: {error.problem}{_advice(text, line)}", line) from None
    except yaml.reader.ReaderError as error:
        character = chr(int(error.character))
        line = text.count("\n", 0, text.find(character)) + 1
        raise document.unreadable(f"remove the control character {character!a}", line) from None
    return document


def _advice(text: str, line: int) -> str:
    if text.split("\n")[line - 1].lstrip(" ").startswith("\t"):
        return "; indent with spaces, not tabs"
    usual = "check the indentation, and quote text that starts with @ * % or has ': ' or braces in it"
    return syntax_advice(text, line, "put text that has backslashes in single quotes", usual)


class _Builder:
    def __init__(self, text: str, document: Document, max_bytes: int) -> None:
        self._next: Any = LOADER(text).get_event
        self._document = document
        self._max_bytes = max_bytes
        self._size = 0
        self._anchors: dict[str, tuple[object, int]] = {}

    def build(self) -> None:
        while event := self._next():
            if type(event) is yaml.DocumentStartEvent:
                data = self._value(self._next(), ())
                if data != "":
                    if self._document.data is not None:
                        raise self._refuse("a second YAML document starts here; keep one to a file", event)
                    self._document.data = data

    def _refuse(self, message: str, event: Any) -> Exception:
        return self._document.unreadable(message, event.start_mark.line + 1)

    def _value(self, event: Any, place: Place) -> object:
        kind, size_before = type(event), self._size
        if kind is yaml.AliasEvent:
            return self._alias(event)
        if event.tag and event.tag not in _STANDARD_TAGS:
            raise self._refuse("YAML tags are not supported; quote text that starts with '!'", event)
        value: object
        if kind is yaml.ScalarEvent:
            value = event.value if event.style else Bare(event.value)
            self._size += len(event.value) + 1
        elif len(place) >= MAX_DEPTH:
            raise self._refuse(TOO_DEEP, event)
        else:
            self._size += 1
            value = self._mapping(place) if kind is yaml.MappingStartEvent else self._sequence(place)
        if event.anchor:
            self._anchors[event.anchor] = value, self._size - size_before
        return value

    def _alias(self, event: Any) -> object:
        if event.anchor not in self._anchors:
            raise self._refuse("this alias has no anchor above it; quote text that starts with '*'", event)
        value, size = self._anchors[event.anchor]
        self._size += size
        if self._size > self._max_bytes:
            limit = f"{self._max_bytes:,} bytes (limits.max_declaration_bytes)"
            raise self._refuse(f"aliases expand this file past {limit}", event)
        return value

    def _sequence(self, place: Place) -> list[object]:
        items: list[object] = []
        while type(event := self._next()) is not yaml.SequenceEndEvent:
            inner = (*place, len(items))
            self._document.lines[inner] = event.start_mark.line + 1
            items.append(self._value(event, inner))
        return items

    def _mapping(self, place: Place) -> dict[str, object]:
        entries: dict[str, object] = {}
        while type(event := self._next()) is not yaml.MappingEndEvent:
            key = self._value(event, (*place, "?"))
            if not isinstance(key, str):
                raise self._refuse("a key must be text; quote values that have braces in them", event)
            inner = (*place, str(key))
            self._document.mark(inner, event.start_mark.line + 1)
            value = self._value(self._next(), inner)
            if key != "<<":
                entries[str(key)] = value
                continue
            for merged in value if isinstance(value, list) else [value]:
                if not isinstance(merged, dict):
                    raise self._refuse("'<<' merges mappings only", event)
                entries.update({name: item for name, item in merged.items() if name not in entries})
        return entries
