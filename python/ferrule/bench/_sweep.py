"""Doubling the load until throughput levels off."""

from __future__ import annotations

from collections.abc import Sequence

from ferrule.bench._report import Level

MOST_CONCURRENCY = 100_000
MOST_RATE = 10_000_000
#: Throughputs this close are level with each other.
_LEVEL = 0.9
#: One flat step may be noise.
_FLAT_STEPS = 2


def doubled(level: Level) -> Level | None:
    if level.rate is not None:
        return Level(level.concurrency, level.rate * 2) if level.rate * 2 <= MOST_RATE else None
    return Level(level.concurrency * 2) if level.concurrency * 2 <= MOST_CONCURRENCY else None


def knee(throughputs: Sequence[float]) -> int | None:
    """The first step that is level with the best, once enough steps after it have gained nothing."""
    best = max(throughputs, default=0)
    first = next((step for step, each in enumerate(throughputs) if each >= best * _LEVEL), 0)
    return first if best and len(throughputs) - first > _FLAT_STEPS else None
