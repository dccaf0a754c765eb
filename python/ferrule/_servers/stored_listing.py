"""The last listing of each declaration, kept in the home so that a lazy session can offer its tools unstarted.

A file is a checksum, a line of JSON, and then each definition. It is a cache: one that cannot be used is ignored.
"""

from __future__ import annotations

import hashlib
import os
import time
import zlib
from contextlib import suppress
from dataclasses import astuple
from functools import cache
from io import FileIO
from pathlib import Path

from ferrule._core import dumps, loads, scrub
from ferrule._mcp.listing import Listing
from ferrule._mcp.transport import Transport
from ferrule._support import safe_files

_VERSION = 1
#: JSON never holds it raw.
_SEPARATOR = b"\0"
_KEPT_SECONDS = 30 * 86_400


class StoredListing:
    def __init__(self, transport: Transport, *, elicits: bool) -> None:
        """Some servers list more tools to a host that can answer their questions."""
        spec, launch, options = transport.spec, transport.launch, transport.options
        # What may hold a secret is left out of the name, so that a new key replaces the old one's file.
        name = _digest([str(spec.path), spec.id, launch.summary])
        path = f"{options.home}{os.sep}cache{os.sep}listings{os.sep}{name}"
        #: Its own, and then any that may have more: `ferrule trust` elicits, and the runs that rely on it may not.
        self._paths = [f"{path}-elicits"] if elicits else [path, f"{path}-elicits"]
        remote = [spec.transport, launch.url, launch.headers, astuple(launch.oauth)] if launch.url else None
        limits = options.limits.max_tools, options.limits.max_message_bytes, options.limits.max_json_depth
        self._declaration = _digest([_VERSION, launch.command, launch.args, launch.env, remote, limits])
        self._is_suspect = False

    def read(self) -> Listing | None:
        head, *definitions = (content := next(filter(None, map(_content, self._paths)), b"")).split(_SEPARATOR)
        self._is_suspect = content[:8] != _checksum(memoryview(content)[8:])
        if self._is_suspect:
            return None
        about, names, rejected = loads(head[8:])
        declaration, instructions = (about, "") if isinstance(about, str) else about
        items = dict(zip(names, definitions, strict=True))
        return Listing(items, rejected, instructions) if declaration == self._declaration else None

    def write(self, listing: Listing) -> None:
        # ferrule 0.1.0 may share the home. It takes the pair for another declaration, but would fail at a fourth item.
        about = [self._declaration, listing.instructions] if listing.instructions else self._declaration
        head = dumps([about, [*listing.items], listing.rejected])
        checksum = _checksum(body := _SEPARATOR.join([head, *listing.items.values()]))
        if self._is_suspect or checksum != _content(self._paths[0], len(checksum)):
            path = Path(self._paths[0])
            with suppress(OSError):
                if scrub(text := body.decode()) is text:
                    _prepare(path.parent)
                    safe_files.replace(path, checksum + body, private=True, durable=False)
                else:
                    # No secret is stored, so a server that lists one is always started.
                    path.unlink()


def _content(path: str, size: int = -1) -> bytes:
    try:
        with FileIO(path) as file:
            return file.read(size)
    except OSError:
        return b""


def _digest(value: object) -> str:
    return hashlib.sha256(dumps(value)).hexdigest()


def _checksum(body: bytes | memoryview) -> bytes:
    return b"%08x" % zlib.crc32(body)


def _prepare(folder: Path) -> None:
    for each in (folder.parent.parent, folder.parent, folder):
        each.mkdir(mode=0o700, parents=True, exist_ok=True)
    _prune(folder)


@cache
def _prune(folder: Path) -> None:
    """Once in a process, remove the listings that nobody has written or read for a month."""
    for entry in os.scandir(folder):
        with suppress(OSError):
            if time.time() - max(entry.stat().st_mtime, entry.stat().st_atime) > _KEPT_SECONDS:
                os.unlink(entry)
