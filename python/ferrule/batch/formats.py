"""JSON Lines, CSV and text, each as a stream of numbered mappings."""

from __future__ import annotations

import csv
import sys
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ferrule._core import loads
from ferrule.errors import UsageError

#: The line that a row starts on, and its columns or else what is wrong with it.
Entry = tuple[int, Mapping[str, Any] | str]
#: Sets of column names. A header must hold all of one.
Wanted = list[set[str]]

_NOT_UTF8 = "it is not UTF-8 text; save the file as UTF-8"
_SUFFIXES = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv", ".txt": "text"}
_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 50
_LONGEST_CELL = 2**31 - 1


def column_name(name: object) -> str:
    return str(name).strip().casefold()


def read_entries(path: str, format: str | None, wanted: Wanted) -> Iterator[Entry]:
    """`-` is standard input."""
    format = format or ("jsonl" if path == "-" else _SUFFIXES.get(Path(path).suffix.lower()))
    if format not in _READERS:
        raise UsageError(f"cannot tell what kind of file {path} is; pass --format jsonl, csv or text")
    source = sys.stdin.fileno() if path == "-" else path
    try:
        with open(source, encoding="utf-8-sig", errors="surrogateescape", closefd=path != "-") as file:
            if "\0" in (first := file.readline()):
                raise UsageError(_NOT_UTF8)
            yield from _READERS[format](chain([first], file), wanted)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _json_lines(lines: Iterator[str], wanted: Wanted) -> Iterator[Entry]:
    for number, line in enumerate(lines, 1):
        # Files that were joined keep their byte-order marks.
        if not (line := line.strip().removeprefix("\ufeff")):
            continue
        if number == 1 and line[:2] in ("[", "{", "[{"):
            raise UsageError("this is one JSON document, not an object on each line; `jq -c '.[]'` converts an array")
        try:
            value = loads(line.encode())
        except UnicodeEncodeError:
            yield number, _NOT_UTF8
        except ValueError as error:
            yield number, f"it is not valid JSON: {str(error).replace('line 1 ', '')}"
        else:
            yield number, value if type(value) is dict else 'it must be a JSON object, such as {"prompt": "..."}'


def _text_lines(lines: Iterator[str], wanted: Wanted) -> Iterator[Entry]:
    for number, line in enumerate(lines, 1):
        if line := line.strip():
            yield number, {"prompt": line} if _is_utf8(line) else _NOT_UTF8


def _table(lines: Iterator[str], wanted: Wanted) -> Iterator[Entry]:
    csv.field_size_limit(_LONGEST_CELL)
    top = list(islice(lines, _MOST_TITLE_LINES))
    above, separator, names = _header(top, wanted)
    if twice := [name for name in names if names.count(name) > 1 and name in {"id", "arguments"}.union(*wanted)]:
        raise UsageError(f"line {above} has two columns named {twice[0]!r}; rename one")
    reader = csv.reader(chain(top[above:], lines), delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        number = above + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            fault = f'its quotes do not match ({error}); write a quote inside quotes as ""'
            # It may have swallowed the rows below it.
            if above + reader.line_num > number:
                raise UsageError(f"line {number}: {fault}") from None
            yield number, fault
            continue
        text = "".join(cells)
        if not text.strip() or (column_name(cells[0]) == names[0] and list(map(column_name, cells)) == names):
            continue
        if not _is_utf8(text):
            yield number, _NOT_UTF8
        elif "".join(cells[len(names) :]).strip():
            yield number, f"it has {len(cells)} cells and the header {len(names)}; quote text that holds {separator!r}"
        else:
            yield number, dict(zip(names, cells, strict=False))


def _header(top: list[str], wanted: Wanted) -> tuple[int, str, list[str]]:
    """The line number, separator and names of the first line that has the wanted columns."""
    for number, line in enumerate(top, 1):
        splits = {each: next(csv.reader([line], delimiter=each, skipinitialspace=True), []) for each in _SEPARATORS}
        for separator in sorted(splits, key=lambda each: -len(splits[each])):
            names = [column_name(cell) for cell in splits[separator]]
            while names and not names[-1]:
                names.pop()
            if any(columns.issubset(names) for columns in wanted):
                return number, separator, names
    needed = " or ".join(", ".join(map(repr, sorted(columns))) for columns in wanted)
    first = next((line.strip()[:200] for line in top if line.strip()), "")
    advice = "--template '{column}' makes prompts from other columns"
    raise UsageError(f"no header names {needed}; the first line is {first!r}. {advice}")


def _is_utf8(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


_READERS: dict[str | None, Callable[[Iterator[str], Wanted], Iterator[Entry]]]
_READERS = {"jsonl": _json_lines, "csv": _table, "text": _text_lines}
