"""The index of one set of tools."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from ferrule._calls.tool import Tool
from ferrule._core import scrub
from ferrule._search.document import MAX_PASSAGE, Document
from ferrule._search.embedder import Embedder
from ferrule._search.worker import Worker
from ferrule._support import background
from ferrule.errors import UsageError

if TYPE_CHECKING:
    from ferrule._search.keywords import Keywords
    from ferrule._search.vectors import Vectors

#: In characters. A search runs on its caller's event loop, and takes longer with each word.
MAX_QUERY = 10_000
#: Keyword matches that are fused with the embeddings' ranking.
_CANDIDATES = 100


class ToolIndex:
    """It is built at the first search, in a thread. Any thread or event loop may search it."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self.tools = tuple(tools)
        self._worker = Worker()
        self._embedding = asyncio.Lock()
        self._keywords: Keywords | None = None
        self._named: dict[str, list[int]] = {}
        self._vectors: WeakKeyDictionary[Embedder, Vectors] = WeakKeyDictionary()

    async def rank(self, query: str, limit: int, embedder: Embedder | None) -> list[int]:
        """The positions of the best tools, the best first."""
        _check(query, limit)
        if not (limit := min(limit, len(self.tools))):
            return []
        keywords = self._keywords or await self._worker.run(self._build)
        if embedder is None:
            found = list(keywords.best(query, limit))
        else:
            vectors = self._vectors.get(embedder) or await background.run(self._embed(embedder))
            [meaning] = await embedder.vectors([scrub(query)[:MAX_PASSAGE]])
            found = vectors.best(meaning, keywords.best(query, _CANDIDATES), limit)
        return list(dict.fromkeys([*self._named.get(query.strip(), ()), *found]))[:limit]

    def _build(self) -> Keywords:
        from ferrule._search.keywords import Keywords

        if self._keywords is None:
            self._named = {tool.name: [position] for position, tool in enumerate(self.tools)}
            for position, tool in enumerate(self.tools):
                if (own := tool.definition["name"]) != tool.name:
                    self._named.setdefault(own, []).append(position)
            self._keywords = Keywords(map(Document.of, self.tools))
        return self._keywords

    async def _embed(self, embedder: Embedder) -> Vectors:
        from ferrule._search.vectors import Vectors

        async with self._embedding:
            if embedder not in self._vectors:
                passages = await self._worker.run(lambda: [Document.of(tool).passage() for tool in self.tools])
                self._vectors[embedder] = await self._worker.run(Vectors, await embedder.remembered(passages))
            return self._vectors[embedder]


def _check(query: object, limit: object) -> None:
    if not isinstance(query, str):
        raise UsageError(f"the query must be a string, not {type(query).__name__}")
    if not query.strip():
        raise UsageError("the query is empty; say what the tool should do, or give its name")
    if len(query) > MAX_QUERY:
        raise UsageError(f"the query has {len(query):,} characters, and the most is {MAX_QUERY:,}")
    if isinstance(limit, bool) or not isinstance(limit, int) or limit < 1:
        raise UsageError(f"limit must be a whole number of at least 1, not {limit!r}")
