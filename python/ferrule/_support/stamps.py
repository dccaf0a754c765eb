"""Tells that a file has changed without reading it."""

from __future__ import annotations

import os
import time

#: A file's inode, size and two times; None where there is no file. On Windows, ctime is when the file was made.
Stamp = tuple[int, int, int, int] | None


def stamp(path: str | os.PathLike[str]) -> Stamp:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def is_settled(stamp: Stamp) -> bool:
    """Whether any later edit must change the stamp. One within the same tick of the file system's clock may not."""
    if stamp is None:
        return True
    edited = max(stamp[2], stamp[3])
    # Whole seconds betray a coarse clock, FAT's being the coarsest.
    return time.time_ns() - edited > (2_000_000_000 if edited % 1_000_000_000 == 0 else 20_000_000)
