"""TOML text to a Document."""

from __future__ import annotations

import re
import tomllib
from pathlib import Path

from ferrule._config.document import MAX_DEPTH, TOO_DEEP, Bare, Document, Place, syntax_advice

_KEY = re.compile(r"""\s*+(?:\[++([\w\s."'-]++)\]|([\w\s."'-]++)=)""")


def parse(text: str, path: Path) -> Document:
    document = Document(path)
    _mark_keys(text, document)
    try:
        document.data = tomllib.loads(text, parse_float=Bare)
    except ValueError as error:
        at = re.search(r"at line (\d+)", str(error))
        line = int(at[1]) if at else text.rstrip("\n").count("\n") + 1
        advice = syntax_advice(text, line, "put text that has backslashes in single quotes")
        raise document.unreadable(f"not valid TOML: {error}{advice}", line) from None
    except RecursionError:
        raise document.unreadable(TOO_DEEP, 1) from None
    return document


def _mark_keys(text: str, document: Document) -> None:
    """tomllib keeps no positions. A key that this misses is reported at the line of its table."""
    table: Place = ()
    for number, line in enumerate(text.split("\n"), 1):
        if found := _KEY.match(line):
            place: Place = tuple(part.strip(" \t\"'") for part in (found[1] or found[2]).split("."))
            if found[1]:
                table = place
            else:
                place = table + place
            if len(place) > MAX_DEPTH:
                raise document.unreadable(TOO_DEEP, number)
            for length in range(len(place)):
                document.lines.setdefault(place[: length + 1], number)
