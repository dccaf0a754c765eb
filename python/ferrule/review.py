"""Review an agent's Git revisions, promote one to live, and run it, all without touching the working tree."""

from ferrule._review.changes import Change
from ferrule._review.copies import live_source
from ferrule._review.promotion import Move, Review, promote, review, rollback

__all__ = ["Change", "Move", "Review", "live_source", "promote", "review", "rollback"]
