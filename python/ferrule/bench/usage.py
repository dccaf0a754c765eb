"""CPU and memory: of each server's whole process tree, and of this process."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import psutil

_MIB = 1 << 20


class Usage(NamedTuple):
    cpu_seconds: float
    memory_mib: float


class Sample(NamedTuple):
    at: float
    own: Usage
    #: None for a server that has no process here.
    trees: list[Usage | None]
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
        own = Usage(time.process_time(), self._self.memory_info().rss / _MIB)
        return Sample(at, own, trees, time.thread_time() - before)

    def thread_seconds(self) -> dict[int, float]:
        with suppress(psutil.Error):
            return {thread.id: thread.user_time + thread.system_time for thread in self._self.threads()}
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

    def _tree(self, root: int, children: dict[int, list[int]]) -> Usage:
        cpu, memory, pids = 0.0, 0, [root]
        for pid in pids:
            pids += children.pop(pid, ())
            with suppress(psutil.Error, KeyError):
                process = self._known[pid][0]
                # Its own time, and that of the children that it has waited for.
                cpu += sum(process.cpu_times()[:4])
                memory += process.memory_info().rss
        return Usage(cpu, memory / _MIB)
