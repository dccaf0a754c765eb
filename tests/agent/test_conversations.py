import os
import sqlite3
from contextlib import closing

import pytest

from ferrule import FerruleError, UsageError
from ferrule._cli.conversations import Store, StoredConversation


def said(text):
    return {"role": "user", "content": text}


@pytest.fixture
def store(home):
    with closing(Store(home, "agent")) as store:
        yield store


def test_conversations_are_private_and_belong_to_their_source(store, home):
    conversation = StoredConversation()
    store.append(conversation, said("é\n😀"))
    assert store.load(conversation.id[:4]) == conversation
    assert [(each.turns, each.first_prompt) for each in store.recent()] == [(1, "é\n😀")]
    assert os.name != "posix" or store.path.stat().st_mode & 0o777 == 0o600
    with closing(Store(home, "another")) as other:
        assert other.recent() == other.prompts() == []
        with pytest.raises(UsageError, match="no conversation"):
            other.load(conversation.id)


def test_two_writers_of_one_conversation_branch_and_lose_nothing(store, home):
    mine = StoredConversation()
    store.append(mine, said("shared"))
    with closing(Store(home, "agent")) as second:
        theirs = second.load(mine.id)
        second.append(theirs, said("theirs"))
    store.append(mine, said("mine"))
    assert store.load(mine.id).messages == [said("shared"), said("mine")]
    assert store.load(theirs.id).messages == [said("shared"), said("theirs")]


def test_retracting_the_only_message_leaves_no_trace(store):
    conversation = StoredConversation()
    store.append(conversation, said("oops"))
    store.retract(conversation)
    assert store.recent() == conversation.messages == []


def test_a_newer_or_damaged_file_is_refused_and_left_alone(home):
    path = home / "conversations.sqlite3"
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(UsageError, match="newer ferrule"):
        Store(home, "agent")
    path.write_text("not a database " * 20)
    with pytest.raises(FerruleError, match=r"conversations\.sqlite3"):
        Store(home, "agent")
    assert path.read_text() == "not a database " * 20
