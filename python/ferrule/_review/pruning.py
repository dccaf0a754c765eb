"""Deletes the copies of revisions that are no longer live, unless a process may run one or it holds data."""

from __future__ import annotations

import os
import re
import sys
import threading
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from ferrule._review.export import matches
from ferrule._review.git import Blob, Repository
from ferrule.errors import FerruleError

if sys.platform != "win32":
    import fcntl

#: Each copy has one byte of this file, on which its users hold a shared lock. The system frees it when they end.
_USERS = "users"
_TREE = re.compile(r"[0-9a-f]{40,64}")

# A process's own locks never stop it, and closing the file anywhere drops them all.
_guard = threading.Lock()
_held: set[Path] = set()
_descriptors: dict[Path, int] = {}


def hold(copy: Path) -> None:
    """Keep a copy, which need not exist yet, for as long as this process lives."""
    if sys.platform != "win32":
        # Where the file system has no locks, nobody can get the one that deleting needs either.
        with _guard, suppress(OSError):
            _held.add(copy)
            _lock(copy, fcntl.LOCK_SH)


def prune(repository: Repository, folder: Path, keep: Collection[str]) -> None:
    """`keep` names trees. Whatever cannot be deleted now is tried again next time."""
    if sys.platform != "win32" and not folder.is_symlink():
        for copy in list(folder.glob("*")):
            with _guard, suppress(OSError, FerruleError):
                if not _TREE.fullmatch(copy.name) or copy.name in keep or copy in _held:
                    continue
                _lock(copy, fcntl.LOCK_EX | fcntl.LOCK_NB)
                try:
                    if _is_pristine(copy, repository.blobs(copy.name)):
                        # Moved first, so that a crash leaves no half of a copy under its name.
                        with TemporaryDirectory(dir=folder, prefix="draft-") as scratch:
                            copy.rename(Path(scratch, "copy"))
                finally:
                    _lock(copy, fcntl.LOCK_UN)


def _lock(copy: Path, how: int) -> None:
    if sys.platform != "win32":
        path = copy.parent / _USERS
        if path not in _descriptors or not os.fstat(_descriptors[path]).st_nlink:
            _descriptors[path] = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.lockf(_descriptors[path], how, 1, int(copy.name[:7], 16))


def _is_pristine(copy: Path, blobs: Mapping[str, Blob]) -> bool:
    """Whether Git can give back all that it holds, Python's caches aside."""
    for path in copy.rglob("*"):
        if path.is_symlink() or not (path.is_dir() or path.parent.name == "__pycache__"):
            blob = blobs.get(path.relative_to(copy).as_posix())
            if blob is None or not matches(path, blob):
                return False
    return True
