"""What this process holds. It needs Linux with glibc, whose allocator can say exactly how much is in use."""

from __future__ import annotations

import ctypes
import gc
import sys
import time
from typing import NamedTuple

import psutil

#: How long closing may trail behind.
_SETTLE = 15


class Holdings(NamedTuple):
    processes: int
    descriptors: int
    threads: int
    heap_bytes: int
    python_blocks: int

    @classmethod
    def now(cls) -> Holdings:
        gc.collect()
        process = psutil.Process()
        children = len(process.children())
        return cls(children, process.num_fds(), process.num_threads(), _heap_bytes(), sys.getallocatedblocks())

    def plus(self, **more: int) -> Holdings:
        return self._replace(**{name: getattr(self, name) + extra for name, extra in more.items()})

    def excess(self) -> list[str]:
        """Each thing of which the process holds more than this, once it has had time to let go."""
        deadline = time.monotonic() + _SETTLE
        while True:
            counts = zip(self._fields, Holdings.now(), self, strict=True)
            over = [f"{held} {name}, where {most} is the most" for name, held, most in counts if held > most]
            if not over or time.monotonic() > deadline:
                return over
            time.sleep(0.1)


def _heap_bytes() -> int:
    class Mallinfo(ctypes.Structure):
        _fields_ = [("counts", ctypes.c_size_t * 10)]

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Mallinfo
    counts = mallinfo().counts
    mapped, allocated = counts[4], counts[7]
    return int(mapped + allocated)
