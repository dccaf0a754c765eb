"""What a row asks for: a prompt, or one call."""

from __future__ import annotations

from collections.abc import Mapping
from math import isnan
from numbers import Integral
from string import Formatter
from typing import Any, NamedTuple

from ferrule._core import dumps, loads
from ferrule.batch._columns import NOTABLE, Options
from ferrule.batch._formats import column_name
from ferrule.errors import UsageError

RowId = str | int
#: A row's id, prompt, tool, arguments and problem.
Fields = tuple[RowId | None, str | None, str | None, Any, str | None]

_USUAL = frozenset(("id", "prompt", "tool", "arguments"))


class Row(NamedTuple):
    #: Its place among the input's rows, from 1.
    number: int
    line: int
    id: RowId
    prompt: str | None
    tool: str | None
    arguments: Any
    #: Why it cannot be run.
    problem: str | None
    #: Keywords for its run.
    options: Options | None = None


class PromptTemplate:
    """Text with `{column}` in it. Only names are filled in: no attributes, indexes or formats."""

    def __init__(self, text: str) -> None:
        braces = "write a brace that names no column twice, as {{ or }}"
        try:
            parts = list(Formatter().parse(text))
        except ValueError as error:
            raise UsageError(f"cannot read the template: {error}; {braces}") from None
        if any(name == "" or form or conversion for _, name, form, conversion in parts):
            raise UsageError(f"a template takes only column names, as in {{question}}; {braces}")
        self._parts = [(literal, name and column_name(name)) for literal, name, _, _ in parts]
        self.columns = {name for _, name in self._parts if name}

    def fill(self, columns: Mapping[str, Any]) -> str:
        pieces = []
        for literal, name in self._parts:
            value = columns.get(name) if name else ""
            if value is None:
                raise ValueError(f"it has no {name!r} for the template")
            pieces += [literal, value if isinstance(value, str) else dumps(value).decode()]
        return "".join(pieces)


def read_row(entry: Mapping[str, Any] | str, template: PromptTemplate | None) -> tuple[Fields, Options | None]:
    """Its fields, and its cells in the NOTABLE columns. A column that the template takes is just text."""
    if isinstance(entry, str):
        return (None, None, None, None, entry), None
    if entry.keys() <= _USUAL:
        return _fields(entry, template, has_messages=False), None
    entry = {**{column_name(name): value for name, value in entry.items()}, **entry}
    given = (key for key in NOTABLE if key in entry and not (template and key in template.columns))
    cells = {NOTABLE[key]: entry[key] for key in given if not _is_blank(entry[key])}
    return _fields(entry, template, has_messages="messages" in cells), cells


def _fields(entry: Mapping[str, Any], template: PromptTemplate | None, *, has_messages: bool) -> Fields:
    row_id = entry.get("id")
    if isinstance(row_id, str):
        row_id = row_id.strip() or None
    elif isinstance(row_id, Integral) and not isinstance(row_id, bool):
        row_id = int(row_id)
    elif row_id is not None:
        # pandas writes 7.0 where any id is missing. Past 2**53 it has lost digits on the way.
        if not (isinstance(row_id, float) and row_id.is_integer() and abs(row_id) < 2**53):
            return None, None, None, None, "its id must be text or a whole number"
        row_id = int(row_id)
    try:
        if template:
            return row_id, _prompt(template.fill(entry)), None, None, None
        if not _is_blank(tool := entry.get("tool")):
            return row_id, None, *_call(tool, entry), None
        if has_messages and _is_blank(entry.get("prompt")):
            return row_id, None, None, None, None
        if "prompt" not in entry and "tool" not in entry:
            has = ", ".join(dict.fromkeys(map(column_name, entry)))[:200] or "nothing"
            raise ValueError(f"it has {has}, but no prompt, messages or tool; --template '{{column}}' makes a prompt")
        return row_id, _prompt(entry.get("prompt")), None, None, None
    except (TypeError, ValueError) as error:
        return row_id, None, None, None, str(error)


def _prompt(value: object) -> str:
    if _is_blank(value):
        raise ValueError("its prompt is empty")
    if not isinstance(value, str):
        raise ValueError("its prompt must be text")
    return value


def _call(tool: object, entry: Mapping[str, Any]) -> tuple[str, Any]:
    if not isinstance(tool, str):
        raise ValueError("its tool must be a name")
    if not _is_blank(entry.get("prompt")):
        raise ValueError("it has both a prompt and a tool; keep one, or pass --template '{prompt}'")
    if "arguments" not in entry and (stray := entry.keys() & {"args", "argument", "params", "parameters"}):
        raise ValueError(f"its {min(stray)!r} must be named 'arguments'")
    arguments = {} if _is_blank(entry.get("arguments")) else entry["arguments"]
    try:
        arguments = loads(arguments.encode()) if isinstance(arguments, str) else arguments
        # They are written again this deep, in the transcript.
        dumps([[[[[arguments]]]]])
    except (TypeError, ValueError) as error:
        raise ValueError(f"its arguments are not valid JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise ValueError("its arguments must be a JSON object")
    return tool.strip(), arguments


def _is_blank(value: object) -> bool:
    """pandas gives NaN for an empty cell."""
    return not value.strip() if isinstance(value, str) else value is None or (type(value) is float and isnan(value))
