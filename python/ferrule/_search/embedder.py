"""Calls the user's `embed` function, and checks and keeps what it returns."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ferrule._search.worker import Worker
from ferrule._support import background, extras
from ferrule.errors import UsageError

if TYPE_CHECKING:
    from ferrule._search.vectors import Array

#: Plain or async, from texts to a vector for each: lists of numbers, or an array.
Embed = Callable[[list[str]], Any]

#: Texts in one call, which is within what the common embedding APIs take.
_BATCH = 64
#: Vectors kept beyond those of the largest set, for tools that are away for a while.
_SPARE = 10_000


def check_embed(embed: object) -> None:
    if not callable(embed):
        raise UsageError(f"embed= takes a function from texts to vectors, not {type(embed).__name__}")
    extras.require("numpy", "embed")


class Embedder:
    def __init__(self, embed: Embed) -> None:
        check_embed(embed)
        self.embed = embed
        self._worker = Worker()
        self._filling = asyncio.Lock()
        #: By text, the least recently used first.
        self._known: dict[str, Array] = {}
        self._largest_set = 0
        self._width: int | None = None

    async def vectors(self, texts: list[str]) -> Array:
        """A row of unit length for each text."""
        from ferrule._search.vectors import unit_rows

        # A plain function may be slow, and may not be thread-safe.
        given = list(texts)
        result = (
            self.embed(given) if inspect.iscoroutinefunction(self.embed) else await self._worker.run(self.embed, given)
        )
        if inspect.isawaitable(pending := result):
            result = await background.call_back(lambda: pending)
        rows = unit_rows(result, len(texts), self._width)
        self._width = rows.shape[1]
        return rows

    async def remembered(self, texts: Sequence[str]) -> list[Array]:
        """As `vectors`, on the background loop, asking only for new texts. A failure loses one batch at most."""
        async with self._filling:
            new = [text for text in dict.fromkeys(texts) if text not in self._known]
            for start in range(0, len(new), _BATCH):
                batch = new[start : start + _BATCH]
                self._known.update(zip(batch, await self.vectors(batch), strict=True))
                await asyncio.sleep(0)
            for text in texts:
                self._known[text] = self._known.pop(text)
            self._largest_set = max(self._largest_set, len(texts))
            for text in list(self._known)[: -self._largest_set - _SPARE]:
                del self._known[text]
            return [self._known[text] for text in texts]
