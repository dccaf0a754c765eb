"""How rows are run. These travel with the job to every worker."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from math import inf
from typing import Any

from ferrule.batch._records import KINDS, RETRIED_KINDS, ErrorKind
from ferrule.errors import UsageError


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    #: Rows in flight.
    concurrency: int = 16
    #: The servers that rows share: True for all, or their ids. Each row gets its own copy of any other.
    share: bool | Collection[str] = False
    #: Copies of each shared server.
    replicas: int = 1
    #: The most copies of each isolated server to start ahead of need.
    spares: int = 8
    requests_per_minute: float | None = None
    tokens_per_minute: float | None = None
    #: Seconds, not counting waits for a rate limit or for a server to start.
    row_timeout: float | None = None
    #: Keywords for the run of every row.
    task: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, least in (("concurrency", 1), ("replicas", 1), ("spares", 0)):
            check_count(name, getattr(self, name), least)
        for name in ("requests_per_minute", "tokens_per_minute", "row_timeout"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and 0 < value < inf):
                raise UsageError(f"{name} must be a number above 0, not {value!r}")
        if isinstance(self.share, str):
            object.__setattr__(self, "share", (self.share,))
        if self.replicas > 1 and not self.share:
            raise UsageError("replicas are copies of shared servers; add --share")

    def shares(self, server: str) -> bool:
        return self.share if isinstance(self.share, bool) else server in self.share

    def split(self, workers: int) -> list[Settings]:
        """Each worker's part of the job's limits."""
        each, extra = divmod(self.concurrency, workers)
        requests, tokens = (rate and rate / workers for rate in (self.requests_per_minute, self.tokens_per_minute))
        part = replace(self, requests_per_minute=requests, tokens_per_minute=tokens)
        return [replace(part, concurrency=each + (number < extra)) for number in range(workers)]


def kinds_to_retry(asked: bool | str | Collection[str] | None) -> Collection[ErrorKind]:
    if not asked or asked is True:
        return RETRIED_KINDS if asked else ()
    names = {name.strip() for each in ([asked] if isinstance(asked, str) else asked) for name in each.split(",")}
    if unknown := names - {*KINDS, "all"}:
        raise UsageError(f"{min(unknown)!r} is no kind of error; --retry-errors takes {', '.join(KINDS)} or all")
    return [kind for kind in KINDS if kind in names or "all" in names]


def check_count(name: str, value: object, least: int) -> None:
    if type(value) is not int or value < least:
        raise UsageError(f"{name} must be a whole number, {least} or more, not {value!r}")
