"""CPU and memory: of each server's whole process tree, and of this process."""

from __future__ import annotations

import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_MIB = 1 << 20


class Footprint(NamedTuple):
    cpu_seconds: float
    memory_mib: float


class Sample(NamedTuple):
    at: float
    own: Footprint
    #: None for a server that has no process here.
    trees: list[Footprint | None]
    #: The CPU seconds that taking this sample cost.
    cost: float


class Sampler:
    def __init__(self) -> None:
        self._self = psutil.Process()
        #: A process's parent is looked up once, so that a sample reads only the processes that it counts.
        self._known: dict[int, tuple[psutil.Process, int]] = {}

    def sample(self, roots: Sequence[int | None]) -> Sample:
        at, before = time.monotonic(), time.thread_time()
        children = self._children() if any(roots) else {}
        trees = [None if root is None else self._tree(root, children) for root in roots]
        own = Footprint(time.process_time(), self._self.memory_info().rss / _MIB)
        return Sample(at, own, trees, time.thread_time() - before)

    def thread_seconds(self) -> dict[int, float]:
        """How long each of this process's threads has had work to do."""
        with suppress(psutil.Error):
            return {
                each.id: each.user_time + each.system_time + _queued_seconds(each.id) for each in self._self.threads()
            }
        return {}

    def _children(self) -> dict[int, list[int]]:
        pids = set(psutil.pids())
        for pid in self._known.keys() - pids:
            del self._known[pid]
        for pid in pids - self._known.keys():
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                self._known[pid] = process, process.ppid()
        children = defaultdict(list)
        for pid, (_, parent) in self._known.items():
            children[parent].append(pid)
        return children

    def _tree(self, root: int, children: dict[int, list[int]]) -> Footprint:
        cpu, memory, pids = 0.0, 0, [root]
        for pid in pids:
            pids += children.pop(pid, ())
            with suppress(psutil.Error, OSError, KeyError):
                process = self._known[pid][0]
                cpu += _cpu_seconds(process)
                memory += process.memory_info().rss
        return Footprint(cpu, memory / _MIB)


def _cpu_seconds(process: psutil.Process) -> float:
    """Its own time, and that of the children that it has waited for."""
    times = process.cpu_times()
    own = times.user + times.system
    if sys.platform == "linux":
        # /proc counts in steps of 10 ms, which is more than each of a thousand servers may use in a whole run.
        # This is the exact clock that clock_getcpuclockid(3) would name.
        own = time.clock_gettime(~process.pid << 3 | 2)
    return own + times.children_user + times.children_system


def _queued_seconds(thread: int) -> float:
    """How long it has waited for a core, where the system says."""
    try:
        return int(Path(f"/proc/self/task/{thread}/schedstat").read_bytes().split()[1]) / 1e9
    except OSError:
        return 0
