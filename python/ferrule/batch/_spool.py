"""The input, read once and checked whole before anything runs.

Rows then come from a private copy, so a pipe or a generator can be resumed, and a file that is edited during the
run changes nothing.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from io import IOBase
from itertools import islice, starmap
from pathlib import Path
from tempfile import SpooledTemporaryFile, gettempdir
from typing import Any

from ferrule._core import dumps, loads
from ferrule.batch._columns import MEANINGS, Options, explanations, identity, read_cells
from ferrule.batch._formats import Entry, Wanted, read_entries
from ferrule.batch._rows import Fields, PromptTemplate, Row, read_row
from ferrule.errors import FerruleError, UsageError

Input = str | os.PathLike[str] | Iterable[Mapping[str, Any] | str]

_IN_MEMORY = 16 << 20
_ROWS_A_WRITE = 64


class Spool:
    def __init__(self) -> None:
        self.total = 0
        #: Of what the rows ask for, so a file that is only saved another way is the same input.
        self.digest = ""
        #: Of the cells that set up rows' runs. It is empty if there are none.
        self.options_digest = ""
        #: What the user is to be told of the columns.
        self.notes: list[str] = []
        self._columns: set[str] = set()
        self.has_prompts = False
        #: The tools that rows call directly.
        self.tools: set[str] = set()
        self._has_ids = False
        self._file = SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115

    def fill(self, rows: Input, template: str | None, format: str | None) -> None:
        form = None if template is None else PromptTemplate(template)
        if isinstance(rows, str | os.PathLike):
            name = os.fspath(rows)
            entries = read_entries(name, format, _headers(form))
        elif hasattr(rows, "columns"):
            raise UsageError("iterating over a data frame gives its columns; pass its rows, as to_dict('records') does")
        elif isinstance(rows, IOBase):
            raise UsageError("the input is an open file, whose every line would be a prompt; pass its path")
        elif isinstance(rows, Iterable) and not isinstance(rows, Mapping):
            name, entries = "the input", starmap(_entry, enumerate(rows, 1))
        else:
            raise UsageError("the input must be a path, or an iterable of prompts or mappings")
        digest, options_digest = hashlib.sha256(), hashlib.sha256()
        seen, usable, folder = set(), False, Path(name).parent
        pending: list[bytes] = []
        for line, entry in entries:
            fields, cells = read_row(entry, form)
            row_id, prompt, tool, _, problem = fields
            if row_id is not None:
                # Hashes keep the memory the same however long the ids are.
                if (key := hash(str(row_id))) in seen:
                    self._write(pending)
                    self._refuse_repeat(name, str(row_id), line)
                seen.add(key)
            text = dumps(fields)
            digest.update(dumps(row_id) if problem else text)
            if cells:
                self._columns.update(cells)
                if not problem and (cells := {name: cells[name] for name in MEANINGS if name in cells}):
                    text, problem = _with_options(fields, cells, folder)
                    # A row that has only messages is told from another by those.
                    place = b"%d" % (self.total + len(pending))
                    (options_digest if prompt or tool else digest).update(place + identity(cells))
            if not problem:
                usable, self.has_prompts = True, self.has_prompts or not tool
                if tool:
                    self.tools.add(tool)
            pending.append(b"[%d,%b\n" % (line, text[1:]))
            if len(pending) == _ROWS_A_WRITE:
                self._write(pending)
        self._write(pending)
        self.digest, self._has_ids = digest.hexdigest(), bool(seen)
        self.options_digest = "" if self._columns.isdisjoint(MEANINGS) else options_digest.hexdigest()
        self.notes = list(explanations(self._columns, form.columns if form else ()))
        if form and not form.columns and not self.options_digest:
            raise UsageError("the template names no column, so every row would be the same; write one as {question}")
        if not usable:
            first = [f"; line {row.line}: {row.problem}" for row in islice(self.rows(), 1)]
            raise UsageError(f"{name} has no row that can be run{''.join(first)}")

    def rows(self, skip: bytearray | None = None) -> Iterator[Row]:
        """All of them, or those whose number is not marked in `skip`. One pass at a time."""
        self._file.seek(0)
        for number, text in enumerate(self._file, 1):
            if skip is None or not skip[number]:
                line, row_id, *rest = loads(text)
                if row_id is None:
                    # A number could be another row's own id.
                    row_id = f"(row {number})" if self._has_ids else number
                yield Row(number, line, row_id, *rest)

    def close(self) -> None:
        self._file.close()

    def _write(self, pending: list[bytes]) -> None:
        try:
            self._file.writelines(pending)
            self._file.flush()
        except OSError as error:
            message = f"cannot keep a copy of the input in {gettempdir()}: {error.strerror}; TMPDIR chooses the folder"
            raise FerruleError(message) from None
        self.total += len(pending)
        pending.clear()

    def _refuse_repeat(self, name: str, row_id: str, line: int) -> None:
        self._has_ids = True
        for row in self.rows():
            if str(row.id) == row_id:
                raise UsageError(f"{name}: duplicate id {row_id[:200]!r}, on lines {row.line} and {line}")


def _entry(number: int, row: object) -> Entry:
    if isinstance(row, str):
        return number, {"prompt": row}
    return number, row if isinstance(row, Mapping) else "it must be a prompt or a mapping"


def _headers(template: PromptTemplate | None) -> Wanted:
    if template is None:
        return [{"prompt"}, {"tool"}, {"messages"}]
    return [template.columns] if template.columns else [{name} for name in MEANINGS]


def _with_options(fields: Fields, cells: Options, folder: Path) -> tuple[bytes, str | None]:
    """The row as it is kept, and why it cannot be run."""
    row_id, prompt, tool, _, _ = fields
    try:
        if tool:
            raise ValueError(f"it calls a tool with no model, so its {min(cells)} could have no effect")
        return dumps([*fields, read_cells(cells, prompt, folder)]), None
    except (UsageError, TypeError, ValueError) as error:
        return dumps([row_id, None, None, None, str(error)]), str(error)
