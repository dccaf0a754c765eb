"""The processes that check results against schemas of unknown cost. Each serves until it is idle, or overruns."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import monotonic

from ferrule._core import loads
from ferrule._mcp import schema_worker
from ferrule._support import background
from ferrule.errors import FerruleError

_MOST_WORKERS = 2
_IDLE_SECONDS = 2


class _Pool:
    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[bytes, Future[str]]] = SimpleQueue()
        self._lock = threading.Lock()
        self._workers = self._unfinished = 0

    def submit(self, job: bytes) -> Future[str]:
        fault: Future[str] = Future()
        with self._lock:
            if self._workers <= min(self._unfinished, _MOST_WORKERS - 1):
                try:
                    background.start_thread(self._serve, "ferrule-schemas")
                except FerruleError as error:
                    fault.set_result(f"{schema_worker.UNCHECKED}: {error}")
                    return fault
                self._workers += 1
            self._unfinished += 1
            self._jobs.put((job, fault))
        return fault

    def _serve(self) -> None:
        worker = _Worker()
        while taken := self._take():
            job, fault = taken
            answer = worker.check(job) if fault.set_running_or_notify_cancel() else None
            with self._lock:
                self._unfinished -= 1
            if answer is not None:
                fault.set_result(answer)
        worker.close()

    def _take(self) -> tuple[bytes, Future[str]] | None:
        while True:
            with suppress(Empty):
                return self._jobs.get(timeout=_IDLE_SECONDS)
            with self._lock:
                if self._jobs.empty():
                    self._workers -= 1
                    return None


class _Worker:
    _process: subprocess.Popen[bytes] | None = None

    def check(self, job: bytes) -> str:
        start = monotonic()
        try:
            if self._process is None:
                command = [sys.executable, "-I", "-S", schema_worker.__file__]
                pipe = subprocess.PIPE
                self._process = subprocess.Popen(
                    command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True
                )
                job = json.dumps(list(map(str, sys.path))).encode() + b"\n" + job
            assert self._process.stdin is not None and self._process.stdout is not None
            self._process.stdin.write(job)
            self._process.stdin.flush()
            return str(loads(self._process.stdout.readline()))
        except ValueError:
            has_overrun = monotonic() - start >= schema_worker.SECONDS
            reason = f"that would take more than {schema_worker.SECONDS} s" if has_overrun else "the checker crashed"
        except Exception as error:  # someone is waiting for an answer
            reason = str(error)
        self.close()
        return f"{schema_worker.UNCHECKED}: {reason}"

    def close(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(OSError), process:
                process.kill()


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _Pool.__init__(_pool))


def check(schema_json: bytes, data_json: bytes) -> Future[str]:
    """The first fault, or an empty string."""
    return _pool.submit(b"%b\n%b\n" % (schema_json, data_json))
