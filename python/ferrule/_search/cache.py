"""A session's indexes, kept for as long as its tools stay the same."""

from __future__ import annotations

from collections.abc import Sequence

from ferrule._calls.tool import Tool, are_alike
from ferrule._search.embedder import Embed, Embedder
from ferrule._search.index import ToolIndex
from ferrule._search.worker import Worker

#: Callers may take turns with different subsets of the tools, or different `embed` functions.
_KEPT = 4


class ToolSearch:
    """Any thread or event loop may use it. Its lists are replaced whole, so reading them needs no lock."""

    def __init__(self, embed: Embed | None = None) -> None:
        self._own = None if embed is None else Embedder(embed)
        self._others: list[Embedder] = []
        self._indexes: list[tuple[tuple[Tool, ...], ToolIndex]] = []
        self._worker = Worker()

    async def search(self, tools: Sequence[Tool], query: str, limit: int, embed: Embed | None = None) -> list[Tool]:
        """The best of `tools`, the best first. `embed` stands in for the session's own."""
        tools = tuple(tools)
        embedder = self._own if embed is None else self._embedder(embed) or await self._worker.run(self._adopt, embed)
        index = next((index for known, index in self._indexes if known is tools or known == tools), None)
        index = index or await self._worker.run(self._index, tools)
        return [tools[position] for position in await index.rank(query, limit, embedder)]

    def _index(self, tools: tuple[Tool, ...]) -> ToolIndex:
        index = next((index for _, index in self._indexes if are_alike(tools, index.tools)), None) or ToolIndex(tools)
        self._indexes = [(tools, index), *(each for each in self._indexes if each[1] is not index)][:_KEPT]
        return index

    def _embedder(self, embed: Embed) -> Embedder | None:
        # By equality, since `model.encode` is a new object each time.
        return next((each for each in (self._own, *self._others) if each and each.embed == embed), None)

    def _adopt(self, embed: Embed) -> Embedder:
        if (embedder := self._embedder(embed)) is None:
            self._others = [embedder := Embedder(embed), *self._others][:_KEPT]
        return embedder
