"""Saving the binary parts of a result, a resource or a prompt, for `--save`."""

from __future__ import annotations

import mimetypes
import re
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

import click

from ferrule._cli.output import say
from ferrule._mcp.blocks import binary
from ferrule._support.lenient import as_dict, from_base64
from ferrule._support.safe_files import create
from ferrule.errors import FerruleError, UsageError

save_option = click.option(
    "--save",
    "folder",
    type=click.Path(file_okay=False, path_type=Path),
    help="Write images and other binary parts here.",
)


def make_folder(folder: Path | None, *, lacking: str | None = None) -> None:
    """Before any server starts. `lacking` is what the command was not given, without which nothing could be saved."""
    if folder:
        if lacking:
            raise UsageError(f"--save needs {lacking}")
        folder.mkdir(parents=True, exist_ok=True)


def save_or_mention(blocks: Iterable[dict[str, Any]], folder: Path | None, *, as_json: bool) -> None:
    """Binary parts that are neither saved nor printed must not go unnoticed."""
    parts = _binary_parts(blocks)
    if folder:
        for path in _save(parts, folder):
            say(f"Wrote {path}")
    elif parts and not as_json:
        say("note: --save DIR writes the binary parts")


def _binary_parts(blocks: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each has `data`, in Base64, and may have a `mimeType` and a `uri`."""
    found = ((block, binary(block)) for block in blocks)
    return [(as_dict(block.get("resource")) or block) | {"data": data} for block, data in found if data is not None]


def _save(parts: list[dict[str, Any]], folder: Path) -> Iterator[Path]:
    """No file is replaced, and a server's name for one cannot lead out of the folder."""
    for number, part in enumerate(parts, 1):
        given = re.sub(r"[^\w.-]", "_", re.split(r"[/\\:]", str(part.get("uri") or ""))[-1])[-80:].strip(".-")
        name = Path(given or f"part-{number}")
        suffix = name.suffix or mimetypes.guess_extension(str(part.get("mimeType"))) or ".bin"
        try:
            content = from_base64(part["data"])
            for attempt in count(1):
                path = folder / f"{name.stem}{f'-{attempt}' * (attempt > 1)}{suffix}"
                try:
                    create(path, content)
                    break
                except FileExistsError:
                    continue
        except (OSError, ValueError) as error:
            raise FerruleError(f"cannot save part {number} in {folder}: {error}") from None
        yield path
