"""Writing to a terminal, where text from a server or a model must stay text."""

from __future__ import annotations

import io
import json
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import click

from ferrule._core import scrub
from ferrule.errors import DeclarationError, DeniedError, FerruleError, UsageError

# Control characters but for tab and newline, the overrides that reorder text, and lone surrogates.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
#: A cell that is wider than this moves the rest of its own row, and not every row.
_WIDEST_COLUMN = 80


class _StatusLine:
    """The last line of the terminal on stderr, rewritten in place. Whatever else writes there erases it first."""

    _cells = 0
    #: A question is waiting for its answer there, so nothing is to be drawn.
    is_held = False

    def draw(self, text: str) -> None:
        from rich.cells import cell_len

        # A line that wraps could not be erased.
        line = cut(single_line(text), (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1)
        cells = cell_len(line)
        click.echo(f"\r{line}{' ' * (self._cells - cells)}".encode(), nl=False, err=True)
        self._cells = cells

    def erase(self) -> None:
        if cells := self._cells:
            self._cells = 0
            click.echo(f"\r{' ' * cells}\r".encode(), nl=False, err=True)

    @contextmanager
    def held(self) -> Iterator[None]:
        self.erase()
        self.is_held = True
        try:
            yield
        finally:
            self.is_held = False


status_line = _StatusLine()


def inert(text: str) -> str:
    """`text` with every character that a terminal would act on written as an escape, such as `\\x1b`."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def single_line(text: object) -> str:
    """Inert, and with one space for each run of white space."""
    return inert(" ".join(str(text).split()))


def cut(line: str, cells: int) -> str:
    """To fit so many of a terminal's cells, of which a Chinese character takes two."""
    from rich.cells import cell_len, set_cell_size

    return line if cell_len(line) <= cells else set_cell_size(line, cells - 1) + "…"


def table(rows: Sequence[Sequence[str]]) -> str:
    """One line a row. Only the last column is cut, so that names can be copied."""
    from shutil import get_terminal_size

    from rich.cells import cell_len

    names = [[inert(cell).replace("\n", "\\n").replace("\t", "\\t") for cell in row[:-1]] for row in rows]
    widths = [min(max(map(cell_len, column)), _WIDEST_COLUMN) for column in zip(*names, strict=True)]
    room = max(get_terminal_size((120, 0)).columns - sum(widths) - 2 * len(widths), 20)
    lines = []
    for cells, row in zip(names, rows, strict=True):
        padded = (cell + " " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=True))
        lines.append("  ".join((*padded, cut(single_line(row[-1]), room))).rstrip())
    return "\n".join(lines)


def show(result: str) -> None:
    """A result, on stdout."""
    click.echo(inert(result).encode())


def show_json(value: object) -> None:
    # Python servers write NaN and Infinity, which are not JSON.
    value = json.loads(json.dumps(value), parse_constant=lambda _: None)
    text = json.dumps(value, indent=2 if sys.stdout.isatty() else None, ensure_ascii=False)
    click.echo(_CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", text).encode())


def say(message: str) -> None:
    """Anything but a result, on stderr."""
    status_line.erase()
    click.echo(inert(message).encode(), err=True)


def show_warnings() -> None:
    """Print the library's log records and warnings on stderr, without secrets or control characters."""

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            say(scrub(self.format(record)))

    logging.getLogger("ferrule").handlers = [Handler()]
    warnings.showwarning = lambda message, *_, **__: say(scrub(f"warning: {message}"))


def buffer_stdout() -> None:
    """Under PYTHONUNBUFFERED, a write that a full disk cuts short would pass for a whole one."""
    if isinstance(raw := getattr(sys.stdout, "buffer", None), io.FileIO):
        encoding, errors = sys.stdout.encoding, sys.stdout.errors
        sys.stdout = open(raw.fileno(), "w", 1, encoding, errors, closefd=False)  # noqa: SIM115


def exit_code(error: FerruleError) -> int:
    return 2 if isinstance(error, UsageError | DeclarationError) else 3 if isinstance(error, DeniedError) else 1


def counted(number: int, noun: str, *, commas: bool = True) -> str:
    """Such as "1 row" or "2,000 rows"."""
    digits = f"{number:,}" if commas else str(number)
    return f"{digits} {noun}" if number == 1 else f"{digits} {noun}s"
