"""The output file, which is also the only record of progress.

A row is done when its whole line is in the file. Lines are only appended, by one process, so a crash can harm none
but the last. Lines are removed by renaming a finished copy over the file.
"""

from __future__ import annotations

import os
import re
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import BinaryIO

from ferrule._core import dumps, loads
from ferrule.batch.formats import WORKBOOKS
from ferrule.batch.records import VERSION, Record
from ferrule.errors import FerruleError, UsageError

_START = b'{"version":%d,"job":"' % VERSION
_HEAD = re.compile(re.escape(_START) + rb'([^"]*)","row":([1-9]\d*),"status":"(ok|error)",')
_BUFFER = 1 << 20


class Output:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        """Opens and locks it, and changes nothing."""
        self.name = os.fspath(path)
        self._path = Path(os.path.realpath(path))
        self._is_new = not self._path.exists()
        if self.name == "-" or (os.path.exists(path) and not stat.S_ISREG(os.stat(path).st_mode)):
            raise UsageError(f"the output must be a regular file, which resuming can read back; {self.name} is not")
        if self._is_new and (suffix := self._path.suffix.lower()) in (".csv", ".tsv", *WORKBOOKS):
            raise UsageError(f"results are JSON Lines, which {suffix} would disguise; name the output .jsonl")
        try:
            self._file = _locked(self._path)
        except BlockingIOError:
            raise UsageError(f"another batch is writing to {self.name}; let it end, or choose another output") from None
        except OSError as error:
            raise UsageError(f"cannot write to {self.name}: {error.strerror}") from None
        #: The job of every line, and of those that will be kept.
        self.jobs: set[str] = set()
        self.kept_jobs: set[str] = set()
        self.errors = 0
        #: Where each line starts that `mend` will remove.
        self._dropped: set[int] = set()
        self._end = 0
        self._needs_newline = False

    def scan(self, done: bytearray, *, retry_errors: bool) -> None:
        """Mark the number of each row that need not run again."""
        jobs: dict[bytes, bool] = {}
        size = self._size()
        with self._reading() as lines:
            for number, line in enumerate(lines, 1):
                start, self._end = self._end, self._end + len(line)
                if self._end < size and (head := _HEAD.match(line)) and line.endswith(b"}\n") and 0 not in line:
                    job, row, status = head.groups()
                elif parsed := self._parse(line, number, is_ours=bool(jobs)):
                    job, row, status = parsed
                else:
                    self._dropped.add(start)
                    continue
                failed = status == b"error"
                if failed and retry_errors:
                    self._dropped.add(start)
                    jobs.setdefault(job, False)
                    continue
                jobs[job] = True
                # A row past the end is another input's, which the job will show.
                if (index := int(row)) < len(done):
                    if done[index]:
                        raise UsageError(f"{self.name}: line {number} is a second result for row {index}; remove one")
                    done[index] = 1
                    self.errors += failed
                self._needs_newline = line[-1] != 10
        if self._end and start in self._dropped:
            self._dropped.remove(start)
            self._end = start
        self.jobs = {job.decode() for job in jobs}
        self.kept_jobs = {job.decode() for job, kept in jobs.items() if kept}

    def mend(self) -> None:
        """Remove what `scan` left out: a torn last line, damaged lines, and errors that are to run again."""
        try:
            if self._end < self._size():
                self._file.truncate(self._end)
            if self._dropped:
                self._rewrite()
            if self._needs_newline:
                self._file.write(b"\n")
        except OSError as error:
            raise self._write_error(error) from None
        self._end, self._dropped = self._size(), set()

    def append(self, record: Record) -> None:
        line = dumps(record) + b"\n"
        try:
            written = self._file.write(line)
            while written < len(line):
                written += self._file.write(line[written:])
        except OSError as error:
            with suppress(OSError):
                self._file.truncate(self._end)
            raise self._write_error(error) from None
        self._end += written

    def close(self) -> None:
        with self._file:
            try:
                os.fsync(self._file.fileno())
            except OSError as error:
                raise self._write_error(error) from None
            if self._is_new and not self._size():
                with suppress(OSError):
                    self._path.unlink()

    def _parse(self, line: bytes, number: int, *, is_ours: bool) -> tuple[bytes, bytes, bytes] | None:
        """The last line, or one that is not as it was written. None is for one that a crash has damaged."""
        text = line.removeprefix(b"\xef\xbb\xbf").strip()
        try:
            record = loads(text)
        except ValueError:
            # A power cut can leave zeros in place of what was last written.
            head = text.partition(b"\0")[0][: len(_START)]
            if _START.startswith(head) and (head or is_ours or not text.strip(b"\0")):
                return None
            if is_ours and not line.endswith(b"\n"):
                return None
            record = None
        match record:
            case {"version": int(version), "job": _} if version > VERSION:
                raise UsageError(f"{self.name} was written by a newer ferrule (format {version}); upgrade to resume it")
            case {"version": int(), "job": str(job), "row": int(row), "status": "ok" | "error" as status} if row > 0:
                return job.encode(), b"%d" % row, status.encode()
        advice = "remove the line" if is_ours else "choose another output"
        raise UsageError(f"line {number} of {self.name} is not a batch's result; {advice}")

    def _rewrite(self) -> None:
        path = self._path.with_name(f".{self._path.name}.mending")
        path.unlink(missing_ok=True)
        # Locked before it takes the name, so that no other writer can come between.
        copy = _locked(path)
        try:
            shutil.copymode(self._path, path)
            with self._reading() as lines, open(copy.fileno(), "ab", _BUFFER, closefd=False) as kept:
                start = 0
                for line in lines:
                    if start not in self._dropped:
                        kept.write(line)
                    start += len(line)
            os.fsync(copy.fileno())
            if sys.platform == "win32":
                # Windows renames no open file.
                self._file.close()
                copy.close()
            os.replace(path, self._path)
        except BaseException:
            copy.close()
            path.unlink(missing_ok=True)
            raise
        self._file.close()
        self._file = _locked(self._path) if copy.closed else copy

    @contextmanager
    def _reading(self) -> Iterator[BinaryIO]:
        # The same descriptor: on some file systems, closing a second one would drop the lock.
        with open(self._file.fileno(), "rb", _BUFFER, closefd=False) as reader:
            reader.seek(0)
            yield reader

    def _size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def _write_error(self, error: OSError) -> FerruleError:
        return FerruleError(f"cannot write to {self.name}: {error.strerror}. Make room, and the same command resumes")


def _locked(path: Path) -> FileIO:
    """Raises BlockingIOError if another holds it. The lock ends with the process, however that ends."""
    while True:
        file = FileIO(path, "a+")
        try:
            _lock(file)
            # The last holder may have replaced or removed it in between.
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    return file
        except BaseException:
            file.close()
            raise
        file.close()


def _lock(file: FileIO) -> None:
    if sys.platform == "win32":
        import msvcrt

        # A byte past any data, because a locked one cannot be read.
        file.seek(1 << 43)
        try:
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        except PermissionError:
            raise BlockingIOError from None
    else:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
