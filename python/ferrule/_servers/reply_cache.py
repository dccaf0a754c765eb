"""Replies that a server has said stay fresh for a while."""

from __future__ import annotations

import time
from typing import NamedTuple

from ferrule._core import Reply

_MOST_REPLIES = 1024
_MOST_BYTES = 16 << 20


class _Kept(NamedTuple):
    reply: Reply
    stamp: object
    fresh_until: float


class ReplyCache:
    """One server's, in one session, so `private` results are never shared. The oldest go first."""

    def __init__(self) -> None:
        self._kept: dict[bytes, _Kept] = {}
        self._bytes = 0

    def get(self, key: bytes, stamp: object) -> Reply | None:
        """`stamp` stands for whatever else would make a reply out of date."""
        kept = self._kept.get(key)
        return kept.reply if kept and kept.stamp == stamp and time.monotonic() < kept.fresh_until else None

    def put(self, key: bytes, stamp: object, reply: Reply) -> None:
        self._drop(key)
        ttl = reply.ttl_ms
        if ttl > 0 and len(key) + reply.size <= _MOST_BYTES:
            self._kept[key] = _Kept(reply, stamp, time.monotonic() + min(ttl, 1e12) / 1000)
            self._bytes += len(key) + reply.size
        while len(self._kept) > _MOST_REPLIES or self._bytes > _MOST_BYTES:
            self._drop(next(iter(self._kept)))

    def clear(self) -> None:
        self._kept, self._bytes = {}, 0

    def _drop(self, key: bytes) -> None:
        if kept := self._kept.pop(key, None):
            self._bytes -= len(key) + kept.reply.size
