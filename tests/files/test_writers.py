"""Every command that writes a file, with no room on the disk and with a rival."""

import json
import os
import subprocess
import sys
from contextlib import closing

import pytest

from ferrule._cli.conversations import Store, StoredConversation
from support import ROOT, cli, config, governed, puppet, write

pytestmark = pytest.mark.skipif(os.name != "posix", reason="for another OS")


def with_room(size, *args, **options):
    """No file can grow past `size` bytes."""
    import resource

    done = cli(*args, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)), **options)
    assert done.returncode and "Traceback" not in done.stderr, done.stderr
    return done.stderr


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def at_once(*commands):
    quiet = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    processes = [subprocess.Popen([sys.executable, "-m", "ferrule", *map(str, args)], **quiet) for args in commands]
    return [process.wait() for process in processes]


@pytest.mark.parametrize(("summary", "argument"), [("x" * 2000, "short"), ("short", "x " * 1000)])
def test_add_changes_both_files_or_neither(tmp_path, summary, argument):
    governed(tmp_path, grants=["mcp.call:other"], manifest={"agent": {"summary": summary}})
    before = contents(tmp_path)
    assert "nothing was changed" in with_room(1000, "add", tmp_path, "new", "--", "true", argument)
    assert contents(tmp_path) == before


def test_adds_at_once_are_all_kept_and_one_name_is_taken_once(tmp_path):
    source = write(tmp_path / "mcp.json", config())
    governed(tmp_path, grants=["mcp.call:other"])
    codes = at_once(*(["add", source, name, "--", "true"] for name in "abcdeff"))
    assert sorted(codes) == [0] * 6 + [2] and sorted(json.loads(source.read_text())["mcpServers"]) == list("abcdef")
    assert (tmp_path / "agent.yaml").read_text().count("mcp.connect:") == 6
    assert sorted(os.listdir(tmp_path)) == ["agent.yaml", "mcp.json"]


def test_init_makes_a_whole_agent_once_or_nothing(tmp_path):
    assert "cannot write" in with_room(600, "init", tmp_path / "agent")
    assert contents(tmp_path) == {}
    assert sorted(at_once(*[["init", tmp_path / "agent"]] * 3)) == [0, 2, 2]
    assert cli("check", tmp_path / "agent").returncode == 0


def test_an_earlier_page_outlasts_a_full_disk(tmp_path):
    arguments = "bench", write(tmp_path / "mcp.json", config(p=puppet())), "--html", tmp_path / "report.html"
    cli(*arguments)
    before = contents(tmp_path)
    assert "cannot write" in with_room(100_000, *arguments)
    assert contents(tmp_path) == before and len(before) == 2


def test_trust_that_cannot_be_stored_leaves_no_draft(tmp_path, home):
    assert "cannot store trust" in with_room(100, "trust", governed(tmp_path, p=puppet()), "--yes")
    assert contents(home / "trust") == {}


def test_a_chat_on_a_full_disk_says_so_and_keeps_what_it_had(home):
    arguments = "chat", ROOT / "examples" / "calc", "--provider", "fake", "--resume"
    cli(*arguments[:-1], input="first\n")
    room = (home / "conversations.sqlite3").stat().st_size
    assert "cannot use the conversations" in with_room(room, *arguments, input="long " * 10_000 + "\n")
    with closing(Store(home, arguments[1])) as store:
        assert store.prompts() == ["first"]


def test_two_chats_never_mix_their_messages(home):
    def said(text):
        return {"role": "user", "content": text}

    with closing(Store(home, "agent")) as store:
        store.append(mine := StoredConversation(), said("taken back"))
        theirs = store.load(mine.id)
        store.retract(mine)
        store.append(mine, said("mine"))
        store.append(theirs, said("theirs"))
        assert (store.load(mine.id), store.load(theirs.id)) == (mine, theirs)
