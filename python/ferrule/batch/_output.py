"""The output file, which is also the only record of progress.

A row is done when its whole line is in the file. Lines are only appended, by one process, so a crash can harm none
but the last. Lines are removed by renaming a finished copy over the file. An error's line stays until its retry has
a line too, so that no crash loses the count of tries or the first error.
"""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple, cast

from ferrule._core import dumps, loads
from ferrule._support.lenient import as_dict
from ferrule.batch._formats import WORKBOOKS
from ferrule.batch._guarded_file import GuardedFile
from ferrule.batch._records import KINDS, VERSION, ErrorKind, Fault, Record
from ferrule.errors import FerruleError, UsageError

_START = b'{"version":%d,"job":"' % VERSION
_OK_HEAD = re.compile(re.escape(_START) + rb'([^"]*)","row":([1-9]\d*),"status":"ok",')


class _Failed(NamedTuple):
    """An error's line."""

    start: int
    job: bytes
    kind: ErrorKind
    retries: int
    first_error: Fault | None


class Output:
    def __init__(self, path: str | os.PathLike[str], notify: Callable[[str], object]) -> None:
        """Opens and locks it, and changes nothing."""
        self._given, self._path = os.fspath(path), Path(path).absolute()
        if self._given == "-" or (self._path.exists() and not self._path.is_file()):
            raise UsageError(f"the output must be a regular file, which resuming can read back; {path} is not")
        if not self._path.exists() and (suffix := self._path.suffix.lower()) in (".csv", ".tsv", *WORKBOOKS):
            raise UsageError(f"results are JSON Lines, which {suffix} would disguise; name the output .jsonl")
        try:
            self._file = GuardedFile(self._path, notify)
        except BlockingIOError:
            raise UsageError(f"another batch is writing to {path}; let it end, or choose another output") from None
        except OSError as error:
            raise UsageError(f"cannot write to {path}: {error.strerror}") from None
        #: The job of every line, and of those that will be kept.
        self.jobs: set[str] = set()
        self.kept_jobs: set[str] = set()
        #: The errors that will be kept.
        self.errors: Counter[ErrorKind] = Counter()
        self._retrying: dict[int, _Failed] = {}
        #: Where each line starts that is to be removed.
        self._dropped: set[int] = set()
        self._end = 0
        self._needs_newline = self._is_repaired = False

    @property
    def name(self) -> str:
        """Where the results are."""
        return self._given if self._file.path == self._path else str(self._file.path)

    def scan(self, done: bytearray, retry: Collection[ErrorKind]) -> None:
        """Mark the number of each row that need not run again."""
        jobs: set[bytes] = set()
        failed: dict[int, _Failed] = {}
        size = self._file.size
        with self._file.reading() as lines:
            for number, line in enumerate(lines, 1):
                start, self._end = self._end, self._end + len(line)
                record = None
                if self._end < size and (head := _OK_HEAD.match(line)) and line.endswith(b"}\n") and 0 not in line:
                    job, row = head[1], int(head[2])
                elif record := self._parse(line, number, is_ours=bool(jobs or failed)):
                    job, row = record["job"].encode(), record["row"]
                else:
                    self._dropped.add(start)
                    continue
                if row in failed and _retries(record or self._parse(line, number, is_ours=True)) > failed[row].retries:
                    self._dropped.add(failed.pop(row).start)
                # A row past the end is another input's, which the job will show.
                elif row < len(done):
                    if done[row]:
                        raise UsageError(f"{self.name}: line {number} is a second result for row {row}; remove one")
                    done[row] = 1
                if record and record["status"] == "error":
                    failed[row] = _failed(record, start, job)
                else:
                    jobs.add(job)
                self._needs_newline = line[-1] != 10
        if self._end and start in self._dropped:
            self._dropped.remove(start)
            self._end = start
        for row, each in failed.items():
            if each.kind in retry and row < len(done):
                done[row], self._retrying[row] = 0, each
            else:
                jobs.add(each.job)
                self.errors[each.kind] += 1
        self.kept_jobs = {job.decode() for job in jobs}
        self.jobs = self.kept_jobs | {each.job.decode() for each in self._retrying.values()}
        if done.count(0) > 1:
            self._file.keep_backup()

    def repair(self, *, adding: bool) -> None:
        """Remove what `scan` left out: a torn last line, damaged lines, and errors that a killed run had retried."""
        with self._reporting():
            self._file.check()
            if self._end < self._file.size:
                self._file.truncate(self._end)
            self._remove_dropped()
            if self._needs_newline:
                self._file.append(b"\n")
        if adding:
            self._file.keep_backup()
        self._is_repaired = True

    def append(self, record: Record) -> None:
        """The record of a retry is first given its row's history."""
        if earlier := self._retrying.get(record["row"]):
            record["retries"], record["first_error"] = earlier.retries + 1, earlier.first_error
        try:
            self._file.append(dumps(record) + b"\n")
        except OSError as error:
            raise self._write_error(error) from None
        if earlier:
            self._dropped.add(earlier.start)

    def close(self) -> None:
        """Raises if the results are not where they were asked for. It can be called again."""
        was_repaired, self._is_repaired = self._is_repaired, False
        with self._reporting(), closing(self._file):
            if was_repaired:
                self._file.check()
                self._remove_dropped()
        if was_repaired and self._file.path != self._path:
            raise FerruleError(f"another program changed {self._given} during the run; the results are in {self.name}")

    def _remove_dropped(self) -> None:
        if self._dropped:
            self._file.rewrite(self._kept_lines())
            self._dropped.clear()

    def _kept_lines(self) -> Iterator[bytes]:
        """The errors that are still to be retried move up with them."""
        rows = {each.start: row for row, each in self._retrying.items()}
        old = new = 0
        with self._file.reading() as lines:
            for line in lines:
                if old not in self._dropped:
                    if row := rows.get(old):
                        self._retrying[row] = self._retrying[row]._replace(start=new)
                    yield line
                    new += len(line)
                old += len(line)

    def _parse(self, line: bytes, number: int, *, is_ours: bool) -> Record | None:
        """An error, the last line, or one that is not as it was written. None is for one that a crash has damaged."""
        text = line.removeprefix(b"\xef\xbb\xbf").strip()
        try:
            # A power cut can leave zeros in place of what was last written, which `loads` would accept within a string.
            if 0 in text:
                raise ValueError
            record = loads(text)
        except ValueError:
            head = text.partition(b"\0")[0][: len(_START)]
            if _START.startswith(head) and (head or is_ours or not text.strip(b"\0")):
                return None
            if is_ours and not line.endswith(b"\n"):
                return None
            record = None
        match record:
            case {"version": int(version), "job": _} if version > VERSION:
                raise UsageError(f"{self.name} was written by a newer ferrule (format {version}); upgrade to resume it")
            case {"version": int(), "job": str(), "row": int(row), "status": "ok" | "error"} if row > 0:
                return cast(Record, record)
        advice = "remove the line" if is_ours else "choose another output"
        raise UsageError(f"line {number} of {self.name} is not a batch's result; {advice}")

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._write_error(error) from None

    def _write_error(self, error: OSError) -> FerruleError:
        return FerruleError(f"cannot write to {self.name}: {error.strerror}. Make room, and the same command resumes")


def _retries(record: Record | None) -> int:
    """Lines from 0.1.0 have no count."""
    count = record.get("retries") if record else None
    return count if isinstance(count, int) else 0


def _failed(record: Record, start: int, job: bytes) -> _Failed:
    error = record.get("error")
    kind: ErrorKind = next((kind for kind in KINDS if kind == as_dict(error).get("kind")), "infrastructure")
    return _Failed(start, job, kind, _retries(record), record.get("first_error") or error)
