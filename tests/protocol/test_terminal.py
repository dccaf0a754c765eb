"""A server's questions at a real terminal."""

import json
import os
import select
import subprocess
import sys
from contextlib import contextmanager

import pytest

from support import config, write

pytestmark = pytest.mark.skipif(os.name == "nt", reason="for another OS")

FORM = {
    "type": "object",
    "required": ["age", "size"],
    "properties": {
        "age": {"type": "integer", "minimum": 18},
        "size": {"type": "string", "oneOf": [{"const": "s", "title": "Small"}, {"const": "l", "title": "Large"}]},
        "extras": {"type": "array", "items": {"enum": ["ham", "egg"]}},
        "code": {"type": "string", "title": "Code\x1b[2J\nCall x?"},
        "gift": {"type": "boolean", "default": False},
        "note": {"type": "string"},
    },
}


class Terminal:
    def __init__(self, descriptor, process):
        self.descriptor, self.process = descriptor, process
        self.shown, self._unread = "", ""

    def answer(self, prompt, keys):
        while prompt not in self._unread:
            assert select.select([self.descriptor], [], [], 20)[0], self.shown
            text = os.read(self.descriptor, 4096).decode()
            self.shown, self._unread = self.shown + text, self._unread + text
        self._unread = self._unread.partition(prompt)[2]
        os.write(self.descriptor, keys.encode())

    def output(self):
        return self.process.communicate(timeout=20)[0].strip()


@contextmanager
def running(*arguments):
    ours, theirs = os.openpty()
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdin=theirs, stderr=theirs, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Terminal(ours, process)
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


@pytest.fixture
def asking(canned, tmp_path):
    def start(**params):
        requests = {"q": {"method": "elicitation/create", "params": params}}
        reply = {"resultType": "input_required", "inputRequests": requests, "echo": True}
        server = canned({"tools/list": {"tools": [{"name": "ask"}]}, "tools/call": reply})
        return running("-m", "ferrule", "call", write(tmp_path / "mcp.json", config(s=server)), "s__ask")

    return start


def test_the_sdks_form(either_era, tmp_path):
    with running("-m", "ferrule", "call", write(tmp_path / "mcp.json", config(s=either_era)), "s__book") as terminal:
        terminal.answer("Go on?", "y\n")
        terminal.answer("Name: ", "Zoë\n")
        terminal.answer("Seats [2]: ", "\n")
        assert terminal.output() == "Zoë x2"
        assert "The server s asks:\r\n  | Who is coming?" in terminal.shown


def test_answers_are_typed_and_a_wrong_one_is_explained(asking):
    with asking(message="Order\x1b]0;title\x07\nCall y?", requestedSchema=FORM) as terminal:
        terminal.answer("Go on?", "yes\n")
        terminal.answer("age: ", "\n")
        terminal.answer("age is required", "old\n")
        terminal.answer("must be of type integer", "3\n")
        terminal.answer("must be at least 18", "30\n")
        terminal.answer("(s = Small / l = Large): ", "m\n")
        terminal.answer("must be one of: s, l", "l\n")
        terminal.answer("separate with commas", "ham, egg\n")
        terminal.answer("Code", "007\n")
        terminal.answer("gift [false]: ", "\n")
        terminal.answer("note: ", "\n")
        content = {"age": 30, "size": "l", "extras": ["ham", "egg"], "code": "007", "gift": False}
        assert json.loads(terminal.output()) == {"q": {"action": "accept", "content": content}}
        assert "\x1b" not in terminal.shown
        assert "\nCall" not in terminal.shown


@pytest.mark.parametrize(("keys", "action"), [("\n", "decline"), ("\x04", "cancel"), ("y\n\x04", "cancel")])
def test_declining_and_cancelling(asking, keys, action):
    with asking(message="Order", requestedSchema=FORM) as terminal:
        terminal.answer("Go on?", keys)
        assert json.loads(terminal.output()) == {"q": {"action": action}}


def test_a_url_is_shown_whole(asking):
    url = "https://pay.test/" + "x" * 300
    with asking(mode="url", message="Pay", url=url) as terminal:
        terminal.answer(url, "y\n")
        assert json.loads(terminal.output()) == {"q": {"action": "accept"}}


def test_a_withdrawn_question_leaves_the_next_one_its_answer():
    script = """
import asyncio, contextlib
from ferrule._cli.questions import read_line

async def main():
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(read_line("first: "), 0.05)
    print(await read_line("second: "))

asyncio.run(main())
"""
    with running("-c", script) as terminal:
        terminal.answer("second: ", "mine\n")
        assert terminal.output() == "mine"
