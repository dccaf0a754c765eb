"""Writing to a terminal, where text from a server or a model must stay text."""

from __future__ import annotations

import io
import json
import logging
import re
import sys
import warnings

import click

from ferrule._core import scrub
from ferrule.errors import DeclarationError, DeniedError, FerruleError, UsageError

# Control characters but for tab and newline, the overrides that reorder text, and lone surrogates.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def inert(text: str) -> str:
    """`text` with every character that a terminal would act on written as an escape, such as `\\x1b`."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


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
