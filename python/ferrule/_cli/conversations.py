"""One SQLite file in the home. Each message is committed as it comes, so a kill loses none. It holds no approval."""

from __future__ import annotations

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from ferrule._core import dumps, loads
from ferrule.agent import Message
from ferrule.errors import FerruleError, UsageError

_VERSION = 1
_TABLES = (
    "CREATE TABLE conversations (id TEXT PRIMARY KEY, source BLOB NOT NULL, updated REAL NOT NULL)",
    "CREATE INDEX by_source ON conversations (source, updated)",
    "CREATE TABLE messages (conversation TEXT NOT NULL, position INTEGER NOT NULL, role TEXT NOT NULL,"
    " json TEXT NOT NULL, PRIMARY KEY (conversation, position))",
    f"PRAGMA user_version = {_VERSION}",
)


def _new_id() -> str:
    return os.urandom(4).hex()


@dataclass(slots=True)
class StoredConversation:
    """It is stored from its first message on."""

    id: str = field(default_factory=_new_id)
    messages: list[Message] = field(default_factory=list, repr=False)


@dataclass(frozen=True, slots=True)
class ConversationSummary:
    id: str
    updated: float
    turns: int
    first_prompt: str


class Store:
    """The conversations held with one source. Any number of processes can use the file at once."""

    def __init__(self, home: Path, source: str | os.PathLike[str]) -> None:
        self.path = home / "conversations.sqlite3"
        self._source = os.fsencode(os.path.realpath(source))
        with self._errors():
            home.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not self.path.exists():
                self.path.touch(mode=0o600)
            self._db = sqlite3.connect(self.path, timeout=30, isolation_level=None)
        try:
            self._prepare()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._db.close()

    def append(self, conversation: StoredConversation, message: Message) -> None:
        self._write(conversation, len(conversation.messages), [message])

    def rewrite(self, conversation: StoredConversation, messages: list[Message]) -> None:
        self._write(conversation, 0, messages)

    def retract(self, conversation: StoredConversation) -> None:
        """Take back the last message."""
        with self._transaction():
            if self._is_current(conversation):
                last = conversation.id, len(conversation.messages) - 1
                self._db.execute("DELETE FROM messages WHERE conversation = ? AND position = ?", last)
                if len(conversation.messages) == 1:
                    self._db.execute("DELETE FROM conversations WHERE id = ?", (conversation.id,))
        conversation.messages.pop()

    def recent(self, limit: int = 20) -> list[ConversationSummary]:
        """The latest first."""
        query = """
            SELECT id, updated,
                (SELECT count(*) FROM messages WHERE conversation = id AND role = 'user'),
                (SELECT json_extract(json, '$.content') FROM messages WHERE conversation = id AND position = 0)
            FROM conversations WHERE source = ? ORDER BY updated DESC LIMIT ?"""
        with self._errors():
            return [ConversationSummary(*row) for row in self._db.execute(query, (self._source, limit))]

    def load(self, prefix: str) -> StoredConversation:
        """By its id, or the start of it."""
        with self._errors():
            query = "SELECT id FROM conversations WHERE source = ? AND instr(id, ?) = 1"
            found = [name for (name,) in self._db.execute(query, (self._source, prefix))]
            if len(found) != 1:
                many = "more than one" if found else "no"
                raise UsageError(f"{many} conversation with this agent has an id that starts with {prefix!r}")
            rows = self._db.execute("SELECT json FROM messages WHERE conversation = ? ORDER BY position", found)
            return StoredConversation(found[0], [loads(text.encode()) for (text,) in rows])

    def prompts(self) -> list[str]:
        """What the user has lately said, oldest first."""
        query = """
            SELECT json_extract(json, '$.content') FROM conversations JOIN messages ON conversation = id
            WHERE source = ? AND role = 'user' ORDER BY updated DESC, position DESC LIMIT 500"""
        with self._errors():
            return [text for (text,) in self._db.execute(query, (self._source,))][::-1]

    def _write(self, conversation: StoredConversation, start: int, messages: list[Message]) -> None:
        """From position `start` on. If another process has gone on with the conversation, this one branches off."""
        whole = conversation.messages[:start] + messages
        with self._transaction():
            name, start = (conversation.id, start) if self._is_current(conversation) else (_new_id(), 0)
            rows = [(name, n, each["role"], dumps(each).decode()) for n, each in enumerate(whole[start:], start)]
            self._db.execute("REPLACE INTO conversations VALUES (?, ?, ?)", (name, self._source, time.time()))
            self._db.execute("DELETE FROM messages WHERE conversation = ? AND position >= ?", (name, start))
            self._db.executemany("INSERT INTO messages VALUES (?, ?, ?, ?)", rows)
        conversation.id, conversation.messages = name, whole

    def _prepare(self) -> None:
        with self._transaction():
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            if version > _VERSION:
                raise UsageError(f"{self.path} was written by a newer ferrule (version {version}); upgrade to read it")
            for statement in _TABLES if version == 0 else ():
                self._db.execute(statement)

    def _is_current(self, conversation: StoredConversation) -> bool:
        """The length alone could mislead: another process may have taken back a prompt, and added a different one."""
        query = "SELECT position, json FROM messages WHERE conversation = ? ORDER BY position DESC LIMIT 1"
        stored = [
            (position + 1, loads(text.encode())) for position, text in self._db.execute(query, (conversation.id,))
        ]
        return stored == [(len(conversation.messages), loads(dumps(last))) for last in conversation.messages[-1:]]

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._errors(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise FerruleError(f"cannot use the conversations in {self.path}: {error}") from None
