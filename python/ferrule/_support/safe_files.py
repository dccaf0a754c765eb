"""Writes that happen whole or not at all, whatever fills the disk or ends the process, and locks between processes.

Content goes to a hidden draft beside the file, reaches the disk, and only then takes the file's name. Every failure
is an OSError whose `filename` is the path that was asked for.
"""

from __future__ import annotations

import errno
import os
import stat
import sys
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

Content = bytes | Iterable[bytes]

_LOCK_SECONDS, _LOCK_POLL_SECONDS = 60, 0.01


def replace(path: Path, content: Content, *, private: bool = False, durable: bool = True) -> None:
    """Write a file, new or not. It keeps its mode and owner, and a symlink to it stays one.

    A `private` file is one of ferrule's own, which only its user may read, whatever mode it had. Unless it is
    `durable`, a power cut may leave it damaged.
    """
    with drafted(path, content, mode=0o600 if private else None, durable=durable) as draft:
        (publish if durable else os.replace)(draft, path)


def create(path: Path, content: Content, *, mode: int = 0o666) -> None:
    """Write a new file. Raises FileExistsError if the name is taken, even by a dangling symlink."""
    with drafted(path, content, mode=mode) as draft:
        _publish_new(draft, path)


def write_together(*, replacing: Mapping[Path, bytes], creating: Mapping[Path, bytes]) -> None:
    """Write all of these, with the folders that they need, or none.

    Only a kill between two renames can part them. The replacements are made first, and each kind in its order.
    """
    with ExitStack() as undo:
        for path in (*replacing, *creating):
            for folder in reversed([folder for folder in path.parents if not folder.exists()]):
                folder.mkdir(exist_ok=True)
                undo.callback(_remove_if_empty, folder)
        # The old contents are drafted too, so that going back needs no room.
        with ExitStack() as drafts, ExitStack() as go_back:
            old = {path: drafts.enter_context(drafted(path, path.read_bytes())) for path in replacing if path.exists()}
            new = {path: drafts.enter_context(drafted(path, data)) for path, data in {**replacing, **creating}.items()}
            for path, draft in new.items():
                (publish if path in replacing else _publish_new)(draft, path)
                if path in old:
                    go_back.callback(publish, old[path], path)
                else:
                    go_back.callback(_real(path).unlink)
            go_back.pop_all()
        undo.pop_all()


def check_replaceable(path: Path) -> os.stat_result | None:
    """The file's status, if there is one. A rename would replace a read-only file or a device without complaint."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "it is not a regular file", os.fspath(path))
    if not (status.st_mode & 0o222 and os.access(path, os.W_OK)):
        raise PermissionError(errno.EACCES, "it is read-only", os.fspath(path))
    return status


@contextmanager
def drafted(path: Path, content: Content, *, mode: int | None = None, durable: bool = True) -> Iterator[Path]:
    """A finished draft to `publish` within the block. With no `mode` it gets that of the file that it is to replace."""
    real = _real(path)
    draft = real.with_name(_draft_name(real, os.urandom(6).hex()))
    try:
        with _naming(path):
            old = check_replaceable(path) if mode is None else None
            first_mode = 0o600 if old else mode or 0o666
            with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, first_mode)) as file:
                file.writelines([content] if isinstance(content, bytes) else content)
                file.flush()
                if old:
                    _take_after(draft, old)
                if durable:
                    os.fsync(file.fileno())
        yield draft
    finally:
        with suppress(OSError):
            draft.unlink()


def publish(draft: Path, path: Path) -> None:
    with _naming(path):
        os.replace(draft, _real(path))
    _sync_folder(draft.parent)


def remove_drafts(path: Path) -> None:
    """Those of writers that were killed. The caller must be the file's only writer."""
    real = _real(path)
    with suppress(OSError):
        for draft in real.parent.glob(_draft_name(real, "*")):
            draft.unlink()


@contextmanager
def locked(*folders: Path) -> Iterator[None]:
    """Keep out other processes and threads that lock any of these. Raises TimeoutError after a minute's wait."""
    deadline = time.monotonic() + _LOCK_SECONDS
    with ExitStack() as held:
        # Always in the same order, so that two holders cannot wait for each other.
        for folder in sorted(set(map(_real, folders))):
            with _naming(folder):
                descriptor = _open_for_locking(folder)
                held.callback(os.close, descriptor)
                while not try_lock(descriptor):
                    if time.monotonic() > deadline:
                        raise TimeoutError(errno.ETIMEDOUT, "another process keeps it locked")
                    time.sleep(_LOCK_POLL_SECONDS)
                held.callback(unlock, descriptor)
        yield


def try_lock(descriptor: int) -> bool:
    """False if another holds it. The lock ends when the descriptor is closed, however the process ends."""
    if sys.platform == "win32":
        import msvcrt

        # A byte past any data, because a locked one cannot be read.
        os.lseek(descriptor, 1 << 43, os.SEEK_SET)
        with suppress(PermissionError):
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
            return True
    else:
        import fcntl

        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
    return False


def unlock(descriptor: int) -> None:
    """To close is not enough while a forked child has a copy of the descriptor."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_UN)


def _open_for_locking(folder: Path) -> int:
    """The folder itself, so that nothing is left in it. Windows locks only files, so there it is a temporary one."""
    if sys.platform == "win32":
        from tempfile import gettempdir

        name = f"ferrule-{zlib.crc32(os.fsencode(os.path.normcase(folder))):08x}.lock"
        return os.open(Path(gettempdir(), name), os.O_RDWR | os.O_CREAT, 0o600)
    return os.open(folder, os.O_RDONLY)


def _publish_new(draft: Path, path: Path) -> None:
    with _naming(path):
        try:
            os.link(draft, path)
        except FileExistsError:
            raise
        except OSError:
            # Some file systems have no hard links. An empty file claims the name, and the draft replaces that.
            path.touch(exist_ok=False)
            os.replace(draft, path)
    _sync_folder(draft.parent)


def _take_after(draft: Path, old: os.stat_result) -> None:
    if sys.platform != "win32":
        # Apart, because a user may be allowed to set the group and not the owner.
        for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
            with suppress(OSError):
                os.chown(draft, owner, group)
    draft.chmod(stat.S_IMODE(old.st_mode))


def _sync_folder(folder: Path) -> None:
    """Makes a rename outlast a power cut, where the system offers that."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _draft_name(path: Path, mark: str) -> str:
    # A checksum, since the name itself may already be as long as a name can be.
    return f".ferrule-{zlib.crc32(os.fsencode(path.name)):08x}-{mark}.draft"


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None
