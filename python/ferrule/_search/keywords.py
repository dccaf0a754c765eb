"""BM25, by tantivy, in memory."""

from __future__ import annotations

from collections.abc import Iterable

import tantivy
from tantivy import Filter, Occur, Query

from ferrule._search.document import Document
from ferrule._search.words import spaced

#: English function words, of which a request has many. Not `on`, `off`, `up` or `all`, which tell tools apart.
_STOP_WORDS = """
    a about also am an and any are as at be because been being but by can could d did do does doing for from had has
    have having he her here him his how i if in into is it its just ll m may me might must my myself need of or our
    please re s shall she should so some such t than that the their them then there these they this those to too us ve
    very want was we were what when where whether which while who whom whose why will with would you your
""".split()  # noqa: SIM905

#: Arguments are a field apart, so that having many does not dilute a tool's description.
_WEIGHTS = {"summary": 1.0, "arguments": 0.5}

#: A ceiling on the writer's memory. Under it there is one segment, in which equal scores keep the tools' order.
_WRITER_BUDGET = 2**31


class Keywords:
    def __init__(self, documents: Iterable[Document]) -> None:
        self._analyzer = (
            tantivy.TextAnalyzerBuilder(tantivy.Tokenizer.simple())
            .filter(Filter.lowercase())
            .filter(Filter.ascii_fold())
            .filter(Filter.custom_stopword(_STOP_WORDS))
            .filter(Filter.stemmer("english"))
            .build()
        )
        builder = tantivy.SchemaBuilder().add_integer_field("position", fast=True)
        for field in _WEIGHTS:
            builder.add_text_field(field, tokenizer_name="words", index_option="freq")
        self._schema = builder.build()
        index = tantivy.Index(self._schema)
        index.config_reader("manual")
        index.register_tokenizer("words", self._analyzer)
        with index.writer(_WRITER_BUDGET, num_threads=1) as writer:
            for position, document in enumerate(documents):
                writer.add_document(tantivy.Document(position=position, **_fields(document)))
        index.reload()
        self._searcher = index.searcher()

    def best(self, query: str, limit: int) -> dict[int, float]:
        """The scores of the best matches, by position, the best first."""
        words = dict.fromkeys(self._analyzer.analyze(spaced(query)))
        terms = [
            (Occur.Should, Query.boost_query(Query.term_query(self._schema, field, word, "freq"), weight))
            for word in words
            for field, weight in _WEIGHTS.items()
        ]
        hits = self._searcher.search(Query.boolean_query(terms), limit, count=False).hits
        positions = self._searcher.fast_field_values("position", [address for _, address in hits])
        return {int(position or 0): score for position, (score, _) in zip(positions, hits, strict=True)}


def _fields(document: Document) -> dict[str, str]:
    """A word of the name counts twice."""
    name, description, arguments = map(spaced, document)
    return {"summary": f"{name} {name} {description}", "arguments": arguments}
