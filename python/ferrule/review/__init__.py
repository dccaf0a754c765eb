"""Review an agent's Git revisions, promote one to live, and run it, all without touching the working tree."""

from ferrule.review.changes import Change
from ferrule.review.copies import live_source
from ferrule.review.promotion import Move, Review, promote, review, rollback

__all__ = ["Change", "Move", "Review", "live_source", "promote", "review", "rollback"]
