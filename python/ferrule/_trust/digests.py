"""Tells one version of a file from another, reading it as seldom as is safe."""

from __future__ import annotations

import hashlib
import os
import stat
import time
from functools import lru_cache

#: A larger file is known by its size and times, so that connecting stays quick.
_LARGEST_HASHED = 64 << 20
#: Within a tick of the coarsest file system's clock, a second edit may leave a file's times as they were.
_TICK_NS = 2_000_000_000


def file_digest(path: str) -> str:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            return "not a file"
        stamp = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if status.st_size > _LARGEST_HASHED:
            return repr(stamp)
        settled = time.time_ns() - max(stamp[1:]) > _TICK_NS
        return _hashed_once(path, status.st_ino, stamp) if settled else _hashed(path)
    except OSError:
        return "unreadable"


def _hashed(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@lru_cache(maxsize=1 << 14)
def _hashed_once(path: str, *version: object) -> str:
    """Servers that share a folder share its code, and each checks it again before it starts."""
    return _hashed(path)
