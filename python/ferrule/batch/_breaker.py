"""Stops a batch in which everything fails."""

from __future__ import annotations

from collections.abc import Iterator

from ferrule.batch._records import RETRIED_KINDS, Record
from ferrule.batch._rows import Row
from ferrule.errors import FerruleError

#: Errors that come of what one row holds, and so say nothing of the next.
_ROW_SPECIFIC = {"BadRow", "InputError", "ToolError", "RpcError", "UnknownToolError"}
_ROW_SPECIFIC |= {"StepLimitError", "ContextFullError", "InvalidOutputError"}


class BatchStoppedError(FerruleError):
    """So many rows in succession failed that the rest were not tried."""


class Breaker:
    """Counts failures in the order that rows started, as quick ones would bunch ahead of slow successes.

    Only rows that started after a failure count: one crash fails all the rows in flight, and then it is over.
    """

    def __init__(self, most: int, rows: int) -> None:
        self._streak = b"\1" * min(most, rows)
        #: A 1 for each failed row, in the order that they started. The batch stops once it holds `_streak`.
        self._failed = bytearray(rows)
        self._places: dict[int, int] = {}
        self._is_failing = False

    def watch(self, rows: Iterator[Row]) -> Iterator[Row]:
        # A bad row is never tried, so it must not break a streak of failures.
        bad = 0
        for place, row in enumerate(rows):
            if self._is_failing:
                if row.problem:
                    bad += 1
                else:
                    self._places[row.number] = place - bad
            yield row

    def check(self, record: Record) -> None:
        place, fault, most = self._places.pop(record["row"], None), record["error"], len(self._streak)
        if not fault or not most:
            self._is_failing = False
        elif fault["type"] not in _ROW_SPECIFIC:
            self._is_failing = True
            if place is not None:
                self._failed[place] = 1
                if self._streak in self._failed[max(place - most, 0) : place + most]:
                    kind = "" if fault["kind"] in RETRIED_KINDS else f" {fault['kind']}"
                    raise BatchStoppedError(
                        f"stopped early, as every row is failing: {fault['message']}\n"
                        f"Fix that, then run it again with --retry-errors{kind}; --max-failures 0 never stops"
                    )
