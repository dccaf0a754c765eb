"""Results that a server has said stay fresh for a while."""

from __future__ import annotations

import time
from typing import Any, NamedTuple

from ferrule._core import dumps, loads

_MOST_RESULTS = 1024
_MOST_BYTES = 16 << 20


class _Kept(NamedTuple):
    #: As JSON, so that a caller who changes a result changes no other's.
    result: bytes
    stamp: object
    fresh_until: float


class ResultCache:
    """One server's, in one session, so `private` results are never shared. The oldest go first."""

    def __init__(self) -> None:
        self._kept: dict[bytes, _Kept] = {}
        self._bytes = 0

    def get(self, key: bytes, stamp: object) -> dict[str, Any] | None:
        """`stamp` stands for whatever else would make a result out of date."""
        kept = self._kept.get(key)
        if kept is None or kept.stamp != stamp or time.monotonic() >= kept.fresh_until:
            return None
        result: dict[str, Any] = loads(kept.result)
        return result

    def put(self, key: bytes, stamp: object, result: dict[str, Any]) -> None:
        self.drop(key)
        ttl = result.get("ttlMs")
        if type(ttl) not in (int, float) or not ttl or ttl < 0:
            return
        try:
            kept = _Kept(dumps(result), stamp, time.monotonic() + min(ttl, 1e12) / 1000)
        except ValueError:
            return  # It holds a NaN, which is read but never written.
        if len(key) + len(kept.result) > _MOST_BYTES:
            return
        self._kept[key] = kept
        self._bytes += len(key) + len(kept.result)
        while len(self._kept) > _MOST_RESULTS or self._bytes > _MOST_BYTES:
            self.drop(next(iter(self._kept)))

    def drop(self, key: bytes) -> None:
        if kept := self._kept.pop(key, None):
            self._bytes -= len(key) + len(kept.result)

    def clear(self) -> None:
        self._kept, self._bytes = {}, 0
