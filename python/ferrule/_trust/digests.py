"""Tells one version of a file from another, reading it as seldom as is safe."""

from __future__ import annotations

import hashlib
import os
from functools import lru_cache

from ferrule._support.stamps import Stamp, is_settled, stamp

#: A larger file is known by its size and times, so that connecting stays quick.
_LARGEST_HASHED = 64 << 20


def file_digest(path: str) -> str:
    if (now := stamp(path)) is None:
        return "unreadable"
    if not os.path.isfile(path):
        return "not a file"
    if now[1] > _LARGEST_HASHED:
        return repr(now[1:])
    return (_hashed_once(path, now) if is_settled(now) else sha256_of(path)) or "unreadable"


def sha256_of(path: str | os.PathLike[str]) -> str | None:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None


@lru_cache(maxsize=1 << 14)
def _hashed_once(path: str, version: Stamp) -> str | None:
    """Servers that share a folder share its code, and each checks it again before it starts."""
    return sha256_of(path)
