"""Saving the binary parts of a result, for `ferrule call --save`."""

from __future__ import annotations

import mimetypes
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from ferrule._mcp.results import ToolResult
from ferrule._support.lenient import as_dict, from_base64
from ferrule._support.safe_files import create
from ferrule.errors import FerruleError


def binary_parts(result: ToolResult) -> list[dict[str, Any]]:
    """Each has `data`, in Base64, and may have a `mimeType` and a `uri`."""
    parts = (as_dict(block.get("resource")) or block for block in result.content)
    return [part | {"data": data} for part in parts if isinstance(data := part.get("data", part.get("blob")), str)]


def save(parts: list[dict[str, Any]], folder: Path) -> Iterator[Path]:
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
