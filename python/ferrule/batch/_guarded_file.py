"""A locked file that is only appended to, and loses nothing when another program changes it meanwhile.

Editors and `git stash` replace a file, and `rm` or `>` may hit it by mistake. So every byte also goes to a backup copy
with no name. A file that only lacks our latest bytes gets them back. Any other is left alone, and ours moves beside it.
"""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from io import FileIO
from pathlib import Path
from tempfile import TemporaryFile
from time import monotonic
from typing import IO

from ferrule._support import safe_files
from ferrule.errors import FerruleError

_BUFFER = 1 << 20
#: Between checks that the path still leads to our file. That costs several times as much as writing a row.
_CHECK_SECONDS = 0.1


class GuardedFile:
    def __init__(self, path: Path, notify: Callable[[str], object]) -> None:
        """Raises BlockingIOError if another process has it."""
        #: It changes if another file takes the name.
        self.path = path
        self._notify = notify
        self._is_new = not path.exists()
        self._file = _locked(path)
        safe_files.remove_drafts(path)
        status = os.fstat(self._file.fileno())
        self.size, self._mode = status.st_size, stat.S_IMODE(status.st_mode)
        self._backup: IO[bytes] | None = None
        self._next_check = 0.0

    def reading(self) -> AbstractContextManager[IO[bytes]]:
        return _reading(self._file)

    def keep_backup(self) -> None:
        """Start the backup copy, if the disk has room for one."""
        if self._backup:
            return
        try:
            self._backup = TemporaryFile(buffering=_BUFFER, dir=self.path.resolve().parent)  # noqa: SIM115
            self._backup.writelines(_chunks(self._file))
            self._backup.flush()
        except OSError:
            self._drop_backup()

    def append(self, data: bytes) -> None:
        """All of it, or none."""
        # The size is checked every time, so that no row is added to what another program has written.
        if self._file.seek(0, os.SEEK_END) != self.size:
            self.check()
        elif (now := monotonic()) > self._next_check:
            self._next_check = now + _CHECK_SECONDS
            if not _is_at(self._file, self.path):
                self.check()
        try:
            self._write(data)
        except OSError:
            # The backup may be what filled the disk.
            if not self._drop_backup():
                raise
            self._write(data)
        if self._backup:
            try:
                self._backup.write(data)
            except OSError:
                self._drop_backup()

    def check(self) -> None:
        """Make sure that `path` holds all that was written, and nothing else."""
        if self._backup:
            try:
                self._backup.flush()
            except OSError:
                self._drop_backup()
        if not self._backup:
            if self._file.seek(0, os.SEEK_END) != self.size:
                raise FerruleError(f"another program changed {self.path}; the same command runs any rows that it lacks")
            if _is_at(self._file, self.path):
                return
        ours = self._backup or self._file
        if not self._restore(ours):
            taken, mark = self.path, f"rescued-{os.urandom(3).hex()}"
            self._start_anew(taken.with_name(f"{taken.stem}.{mark}{taken.suffix}"), ours)
            self._notify(f"another program changed {taken}, which is left as it is; the results are now in {self.path}")

    def truncate(self, size: int) -> None:
        """It has no backup afterwards."""
        self._drop_backup()
        self._file.truncate(size)
        self.size = size

    def rewrite(self, lines: Iterable[bytes]) -> None:
        """It has no backup afterwards, as the draft may need the room."""
        self._drop_backup()
        with safe_files.drafted(self.path, lines) as draft:
            if not _is_at(self._file, self.path) or self._file.seek(0, os.SEEK_END) != self.size:
                raise FerruleError(f"another program changed {self.path}; run the same command again")
            if sys.platform == "win32":
                # Windows renames no open file.
                self._file.close()
            safe_files.publish(draft, self.path)
        self._use(_locked(self.path))
        self.size = self._file.seek(0, os.SEEK_END)

    def close(self) -> None:
        self._drop_backup()
        if not self._file.closed:
            with self._file:
                os.fsync(self._file.fileno())
                if self._is_new and not self._file.seek(0, os.SEEK_END) and _is_at(self._file, self.path):
                    with suppress(OSError):
                        self.path.resolve().unlink()
                safe_files.unlock(self._file.fileno())

    def _restore(self, ours: IO[bytes]) -> bool:
        """False if what is at the path is not ours to add to."""
        if not os.path.exists(self.path):
            with suppress(FileExistsError):
                self._start_anew(self.path, ours)
                self._notify(f"{self.path} was removed during the run, and has been written again")
                return True
        try:
            found = self._file if _is_at(self._file, self.path) else _locked(self.path)
        except OSError:
            return False
        try:
            size = os.fstat(found.fileno()).st_size
            # An empty one may be a shell's `>`, with the command's output still to come.
            if (self.size and not size) or not _starts_with(ours, found):
                return False
            if size < self.size:
                with open(found.fileno(), "ab", _BUFFER, closefd=False) as writer:
                    writer.writelines(_chunks(ours, size))
                self._notify(
                    f"{self.path} was put back to an earlier state during the run; its later rows are restored"
                )
            self._use(found)
            return True
        finally:
            if found is not self._file:
                found.close()

    def _start_anew(self, path: Path, ours: IO[bytes]) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        safe_files.create(Path(os.path.realpath(path)), _chunks(ours), mode=self._mode)
        self._use(_locked(path))
        self.path = path

    def _use(self, file: FileIO) -> None:
        if file is not self._file:
            self._file.close()
            self._file = file

    def _write(self, data: bytes) -> None:
        try:
            written = self._file.write(data)
            while written < len(data):
                written += self._file.write(data[written:])
        except OSError:
            with suppress(OSError):
                self._file.truncate(self.size)
            raise
        self.size += written

    def _drop_backup(self) -> bool:
        """Whether there was one."""
        backup, self._backup = self._backup, None
        if backup:
            with suppress(OSError):
                backup.close()
        return backup is not None


def _locked(path: Path) -> FileIO:
    while True:
        file = FileIO(path, "a+")
        try:
            if not safe_files.try_lock(file.fileno()):
                raise BlockingIOError
            # The last holder may have replaced or removed it in between.
            if _is_at(file, path):
                return file
        except BaseException:
            file.close()
            raise
        file.close()


def _is_at(file: FileIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except (FileNotFoundError, NotADirectoryError):
        return False


def _starts_with(whole: IO[bytes], start: IO[bytes]) -> bool:
    with _reading(whole) as reader:
        return all(reader.read(len(chunk)) == chunk for chunk in _chunks(start))


def _chunks(file: IO[bytes], start: int = 0) -> Iterator[bytes]:
    with _reading(file) as reader:
        reader.seek(start)
        yield from iter(partial(reader.read, _BUFFER), b"")


@contextmanager
def _reading(file: IO[bytes]) -> Iterator[IO[bytes]]:
    # The same descriptor: on some file systems, closing a second one would drop the lock.
    with open(file.fileno(), "rb", _BUFFER, closefd=False) as reader:
        reader.seek(0)
        try:
            yield reader
        finally:
            # The backup is written at the descriptor's position.
            if not file.closed:
                os.lseek(file.fileno(), 0, os.SEEK_END)
