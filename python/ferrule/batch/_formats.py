"""JSON Lines, CSV and text, each as a stream of numbered mappings."""

from __future__ import annotations

import csv
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from ferrule._core import loads
from ferrule.batch._columns import MEANINGS
from ferrule.errors import UsageError

#: The line that a row starts on, and its columns or else what is wrong with it.
Entry = tuple[int, Mapping[str, Any] | str]
#: Sets of column names. A header must hold all of one.
Wanted = list[set[str]]

_NOT_UTF8 = "it is not UTF-8 text; save the file as UTF-8"
#: Workbooks, which are not text.
WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")
_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 50
_LONGEST_CELL = 2**31 - 1


class _Header(NamedTuple):
    last_line: int
    separator: str
    names: list[str]
    #: It has spaces after its separators, so those in the rows are layout too. Otherwise they are a cell's own.
    is_padded: bool


def column_name(name: object) -> str:
    return str(name).strip().casefold()


def read_entries(path: str, format: str | None, wanted: Wanted) -> Iterator[Entry]:
    """`-` is standard input."""
    suffix = ".jsonl" if path == "-" else Path(path).suffix.lower()
    if suffix in WORKBOOKS:
        raise UsageError(f"{path} is a workbook; save its sheet as CSV, in UTF-8")
    if (read := _BY_FORMAT.get(format) if format else _BY_SUFFIX.get(suffix)) is None:
        raise UsageError(f"cannot tell what kind of file {path} is; pass --format jsonl, csv or text")
    source = sys.stdin.fileno() if path == "-" else path
    try:
        with open(source, encoding="utf-8-sig", errors="surrogateescape", closefd=path != "-") as file:
            if "\0" in (first := file.readline()):
                raise UsageError(_NOT_UTF8)
            yield from read(chain([first], file), wanted)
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


def _text_unless_table(lines: Iterator[str], wanted: Wanted) -> Iterator[Entry]:
    """Spreadsheets save tab-separated tables as .txt too."""
    top = list(islice(lines, _MOST_TITLE_LINES))
    if header := _header(top, wanted, _SEPARATORS):
        number, separator, names, _ = header
        if number == 1 or (separator == "\t" and len(names) > 1):
            advice = "pass --format csv if it is one, or --format text if each line is a prompt"
            raise UsageError(f"line {number} looks like a table's header; {advice}")
    return _text_lines(chain(top, lines), wanted)


def _table(lines: Iterator[str], wanted: Wanted, separators: str = _SEPARATORS) -> Iterator[Entry]:
    """A table of one column is taken to have the first of the separators."""
    top = list(islice(lines, _MOST_TITLE_LINES))
    if (header := _header(top, wanted, separators)) is None:
        needed = " or ".join(", ".join(map(repr, sorted(columns))) for columns in wanted)
        first = next((line.strip()[:200] for line in top if line.strip()), "")
        advice = "--template '{column}' makes prompts from other columns"
        raise UsageError(f"no header names {needed}; the first line is {first!r}. {advice}")
    above, separator, names, is_padded = header
    meaningful = {"id", "arguments"}.union(MEANINGS, *wanted)
    if twice := [name for name in names if names.count(name) > 1 and name in meaningful]:
        raise UsageError(f"line {above} has two columns named {twice[0]!r}; rename one")
    reader = csv.reader(chain(top[above:], lines), delimiter=separator, skipinitialspace=is_padded, strict=True)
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
        if not text.strip() or (column_name(cells[0]) == names[0] and _names(cells) == names):
            continue
        if not _is_utf8(text):
            yield number, _NOT_UTF8
        elif "".join(cells[len(names) :]).strip():
            yield number, f"it has {len(cells)} cells and the header {len(names)}; quote text that holds {separator!r}"
        else:
            yield number, dict(zip(names, cells, strict=False))


def _header(top: list[str], wanted: Wanted, separators: str) -> _Header | None:
    """The first record that has the wanted columns. A name that is wrapped makes it longer than a line."""
    csv.field_size_limit(_LONGEST_CELL)
    for start in range(len(top)):
        readers = {each: csv.reader(top[start:], delimiter=each, skipinitialspace=True) for each in separators}
        splits = {each: next(reader) for each, reader in readers.items()}
        for separator in sorted(splits, key=lambda each: -len(splits[each])):
            names = _names(splits[separator])
            if any(columns.issubset(names) for columns in wanted):
                is_padded = next(csv.reader(top[start:], delimiter=separator)) != splits[separator]
                return _Header(start + readers[separator].line_num, separator, names, is_padded)
    return None


def _names(cells: list[str]) -> list[str]:
    names = [column_name(cell).replace("\n", " ") for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _is_utf8(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


_Reader = Callable[[Iterator[str], Wanted], Iterator[Entry]]
_BY_FORMAT: dict[str, _Reader] = {"jsonl": _json_lines, "csv": _table, "text": _text_lines}
_BY_SUFFIX: dict[str, _Reader] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _json_lines),
    ".csv": _table,
    ".tsv": partial(_table, separators="\t,;|"),
    ".txt": _text_unless_table,
}
