"""Finds tools by their words, and by their meaning where there is an `embed` function."""

from ferrule._search.cache import ToolSearch
from ferrule._search.embedder import Embed, check_embed
from ferrule._search.index import MAX_QUERY

__all__ = ["MAX_QUERY", "Embed", "ToolSearch", "check_embed"]
