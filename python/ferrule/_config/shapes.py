"""What a value may be. One shape both checks a document and gives editors its JSON Schema.

Not pydantic: importing it and building one model takes longer than the rest of a cold start together.
No message quotes a value, because any value may be a secret.
"""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from ferrule._config.document import MAX_DEPTH, TOO_DEEP, Bare, Document, Place

_NULLS = frozenset(("", "~", "null", "Null", "NULL"))
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_UNSENDABLE = re.compile("[\0\ud800-\udfff]")


class Mismatch(Exception):
    """A value does not fit its shape. The message says what would."""


class Shape(NamedTuple):
    convert: Callable[[Any, Place, Document], Any]
    schema: dict[str, Any]

    def read(self, value: object, place: Place, document: Document) -> Any:
        """The converted value; or None, with the reason reported to `document`."""
        try:
            return self.convert(value, place, document)
        except Mismatch as mismatch:
            document.report(place, str(mismatch))
            return None

    def about(self, description: str) -> Shape:
        return Shape(self.convert, {"description": description, **self.schema})

    def where(self, holds: Callable[[Any], object], message: str) -> Shape:
        def convert(value: object, place: Place, document: Document) -> Any:
            converted = self.convert(value, place, document)
            if not holds(converted):
                raise Mismatch(message)
            return converted

        return Shape(convert, self.schema)


def is_null(value: object) -> bool:
    return value is None or (type(value) is Bare and value in _NULLS)


def as_flag(value: object) -> bool | None:
    if isinstance(value, bool):
        return value
    return _FLAGS.get(value.lower()) if type(value) is Bare else None


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The known word that `word` most resembles, whatever its case and separators."""
    from difflib import get_close_matches

    by_letters = {_letters(name): name for name in known}
    return next((by_letters[match] for match in get_close_matches(_letters(word), by_letters, 1, cutoff)), None)


def _letters(word: str) -> str:
    return word.lower().replace("_", "").replace("-", "")


def _text(value: object, *_: object) -> str:
    if isinstance(value, str):
        if not value.isprintable() and _UNSENDABLE.search(value):
            raise Mismatch("has a NUL or half of a Unicode character in it; remove it")
        return str(value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float | os.PathLike):
        return str(value)
    raise Mismatch("must be text; put it in quotes")


def _flag(value: object, *_: object) -> bool:
    flag = as_flag(value)
    if flag is None:
        raise Mismatch("must be true or false, without quotes")
    return flag


def _number(value: object) -> float:
    try:
        return float(_text(value))
    except (Mismatch, ValueError):
        return math.nan


def _duration(unit: str, per_second: int) -> Shape:
    """Converts to seconds."""

    def convert(value: object, *_: object) -> float:
        if not 0 < (number := _number(value)) <= 1e9 * per_second:
            raise Mismatch(f"must be a number of {unit} above 0, such as {30 * per_second}")
        return number / per_second

    return Shape(convert, {"type": "number", "exclusiveMinimum": 0})


def _anything(value: object, place: Place, document: Document) -> object:
    if len(place) > MAX_DEPTH:
        raise Mismatch(TOO_DEEP)
    if isinstance(value, Mapping):
        return {key: _anything(item, (*place, key), document) for key, item in value.items()}
    if isinstance(value, list):
        return [_anything(item, (*place, index), document) for index, item in enumerate(value)]
    if type(value) is not Bare:
        return value
    if is_null(value) or as_flag(value) is not None:
        return as_flag(value)
    if not math.isfinite(number := _number(value)):
        return str(value)
    return int(value) if value.lstrip("+-").isdecimal() else number


def _name(value: object, *_: object) -> str:
    if isinstance(value, bool):
        raise Mismatch("must be text, not true or false")
    if not (name := _text(value)).strip():
        raise Mismatch("must not be empty")
    return name


TEXT = Shape(_text, {"type": ["string", "number", "boolean"]})
NAME = Shape(_name, {"type": "string", "minLength": 1})
FLAG = Shape(_flag, {"type": "boolean"})
SECONDS = _duration("seconds", 1)
MILLISECONDS = _duration("milliseconds", 1000)
ANYTHING = Shape(_anything, {})
IGNORED = Shape(lambda *_: None, {})
UNCHECKED = Shape(lambda value, *_: value, {})
MAPPING = Shape(lambda value, *_: _mapping(value), {"type": ["object", "null"]})


def whole(least: int, most: int | None = None) -> Shape:
    def convert(value: object, *_: object) -> int:
        number = _number(value)
        if not (number.is_integer() and least <= number <= (most or math.inf)):
            raise Mismatch("must be a whole number " + (f"from {least} to {most}" if most else f"of {least} or more"))
        return int(number)

    return Shape(convert, {"type": "integer", "minimum": least, **({"maximum": most} if most else {})})


def one_of(*choices: str, aliases: Mapping[str, str] | None = None) -> Shape:
    meanings = {**{choice: choice for choice in choices}, **(aliases or {})}
    by_letters = {_letters(spelling): meaning for spelling, meaning in meanings.items()}

    def convert(value: object, *_: object) -> str:
        if isinstance(value, str) and (meaning := meanings.get(value) or by_letters.get(_letters(value))):
            return meaning
        raise Mismatch("must be " + " or ".join(filter(None, (", ".join(choices[:-1]), choices[-1]))))

    return Shape(convert, {"enum": list(meanings)})


def list_of(item: Shape, *, or_one: bool = False) -> Shape:
    def convert(value: object, place: Place, document: Document) -> tuple[Any, ...]:
        if not isinstance(value, list | tuple | set | frozenset):
            if or_one:
                return (item.convert(value, place, document),)
            raise Mismatch('must be a list, such as ["one", "two"]')
        items = [item.read(entry, (*place, index), document) for index, entry in enumerate(value)]
        return tuple([entry for entry in items if entry is not None])

    schema = {"type": ["array", "null"], "items": item.schema}
    return Shape(convert, {"anyOf": [schema, item.schema]} if or_one else schema)


def map_of(item: Shape, keys: Shape = NAME) -> Shape:
    def convert(value: object, place: Place, document: Document) -> dict[str, Any]:
        entries = {}
        for key, entry in _mapping(value).items():
            inner = (*place, str(key))
            name = keys.read(key, inner, document)
            converted = None if entry is None and item is TEXT else item.read(entry, inner, document)
            if name is not None and (converted is not None or item is ANYTHING):
                entries[name] = converted
        return entries

    return Shape(convert, {"type": ["object", "null"], "additionalProperties": item.schema})


def table(
    fields: Mapping[str, Shape],
    *,
    lenient: bool = False,
    noted: bool = False,
    foreign: Collection[str] = (),
    misplaced: Mapping[str, str] | None = None,
) -> Shape:
    """Known keys, each optional; null means absent.

    A lenient table ignores other programs' keys but still refuses a near miss of its own; if `noted`, `check`
    points out what it ignored. `foreign` keys are passed over without a word, however near a miss they look.
    `misplaced` says where a key belongs that it would be unsafe to ignore here.
    """

    def convert(value: object, place: Place, document: Document) -> dict[str, Any]:
        entries = {}
        for key, entry in _mapping(value).items():
            if key in fields:
                if not is_null(entry) and (converted := fields[key].read(entry, (*place, key), document)) is not None:
                    entries[key] = converted
            elif key in foreign:
                continue
            elif misplaced and key in misplaced:
                document.report((*place, key), f"has no effect here; it belongs {misplaced[key]}")
            elif guess := nearest(str(key), fields, 0.75 if lenient else 0.6):
                document.report((*place, str(key)), f"unknown key; did you mean '{guess}'?")
            elif not lenient:
                document.report((*place, str(key)), f"unknown key; the keys here are {', '.join(fields)}")
            elif noted and not is_null(entry):
                document.note((*place, str(key)), "has no effect in ferrule")
        return entries

    properties = {key: _or_null(shape.schema) for key, shape in fields.items()}
    properties.update({key: {} for key in foreign})
    return Shape(convert, {"type": ["object", "null"], "properties": properties, "additionalProperties": lenient})


def picked(fields: Mapping[str, Shape]) -> Shape:
    """A few of another program's many settings. The others are not looked at, however near a miss."""
    known = table(fields)

    def convert(value: object, place: Place, document: Document) -> Any:
        return known.convert({key: entry for key, entry in _mapping(value).items() if key in fields}, place, document)

    return Shape(convert, {**known.schema, "additionalProperties": True})


def _or_null(schema: dict[str, Any]) -> dict[str, Any]:
    if "enum" in schema:
        return {**schema, "enum": [*schema["enum"], None]}
    types = schema.get("type", "null")
    types = [types] if isinstance(types, str) else types
    return schema if "null" in types else {**schema, "type": [*types, "null"]}


def _mapping(value: object) -> Mapping[Any, object]:
    if isinstance(value, dict | Mapping):
        return value
    if is_null(value):
        return {}
    raise Mismatch("must be a mapping of keys to values")
