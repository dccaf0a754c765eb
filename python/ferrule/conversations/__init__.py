"""Conversations that outlive the process."""

from ferrule.conversations.store import Conversation, Store, Summary

__all__ = ["Conversation", "Store", "Summary"]
