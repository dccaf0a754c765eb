"""`ferrule chat` in a real pseudo-terminal, read through a terminal emulator."""

import os
import signal
import sys
import threading
from contextlib import suppress

import pexpect
import pyte
import pytest

from agent.model_server import Say, error
from support import ROOT, alive, cli, governed, puppet, wait_until, write

CALC = ROOT / "examples" / "calc"

pytestmark = pytest.mark.skipif(os.name != "posix", reason="for another OS")


class Terminal:
    def __init__(self, *args):
        command = ["-m", "ferrule", *map(str, args)]
        self.child = pexpect.spawn(sys.executable, command, dimensions=(80, 160), env=os.environ | {"TERM": "xterm"})
        self.child.delaybeforesend = None
        self.screen = pyte.Screen(160, 80)
        self.screen.write_process_input = self.child.send
        self.stream = pyte.ByteStream(self.screen)

    def text(self):
        with suppress(pexpect.TIMEOUT, pexpect.EOF):
            while True:
                self.stream.feed(self.child.read_nonblocking(65536, 0))
        return "\n".join(line.rstrip() for line in self.screen.display).rstrip()

    def see(self, words, times=1):
        self._wait(lambda text: text.count(words) >= times)

    def press(self, keys, *, at="\n>"):
        self._wait(lambda text: text.endswith(at))
        before = self.text()
        self.child.send(keys)
        self._wait(lambda text: text != before or not self.child.isalive())

    def answer(self, letter):
        self.press(f"{letter}\r", at="[N]o:")

    def status(self):
        self._wait(lambda text: not self.child.isalive())
        assert "Traceback" not in self.text()
        return self.child.exitstatus

    def _wait(self, condition):
        try:
            wait_until(lambda: condition(self.text()))
        except AssertionError:
            pytest.fail(f"the screen stayed at:\n{self.text()}")


@pytest.fixture
def terminal():
    terminals = []

    def start(*args):
        terminals.append(Terminal(*args))
        return terminals[-1]

    yield start
    for each in terminals:
        each.child.close(force=True)


def test_a_conversation_with_approvals_and_commands(terminal, local_model, tmp_path):
    pids = tmp_path / "pids"
    agent = governed(tmp_path / "a", ("mcp.connect:s", "mcp.call:s"), s=puppet(f"--mark={pids}"), ungranted=puppet())
    held = threading.Event()
    local_model.script += [
        Say("Looking.", [("s__echo", {"text": "\x1b]0;title\x07[red]x"})], hold=held),
        Say("First answer"),
        Say(calls=[("s__echo", {"text": "again"})]),
        Say("Second answer"),
    ]
    chat = terminal("chat", agent, "--base-url", local_model.url)
    chat.answer("y")
    chat.press("hello\r")
    chat.see("Looking.")  # while the server still holds the rest
    held.set()
    chat.answer("s")
    chat.see("← s__echo: \\x1b]0;title\\x07[red]x\nFirst answer")
    assert chat.screen.title == ""

    chat.press("/tools\r")
    chat.see("s__grandchild")
    chat.see("skipped ungranted", times=2)

    chat.press("/new\r")
    chat.answer("y")
    assert not alive(int(pids.read_text().split()[0]))
    chat.press("/resume\r")
    chat.answer("y")
    chat.see("First answer", times=2)
    chat.press("more\r")
    chat.answer("n")  # the approval for the session has not come back with the conversation
    chat.see("✗ s__echo")
    chat.see("Second answer")
    assert local_model.requests[2]["messages"][0]["content"] == "hello"

    chat.press("/sessions\r")
    chat.see("2 turns  hello")
    chat.press("\x04")
    assert chat.status() == 0


def test_ctrl_c_stops_a_stream_then_a_call_and_then_leaves(terminal, local_model, tmp_path):
    held = threading.Event()
    local_model.script += [Say("Once upon", hold=held), Say(calls=[("s__hang", {})]), Say(calls=[("s__about", {})])]
    local_model.script.append(Say("Still here"))
    chat = terminal("chat", governed(tmp_path, s=puppet()), "--base-url", local_model.url, "--yes")
    chat.press("a story\r")
    chat.press("\x03", at="Once upon")
    held.set()
    chat.press("hang\r")
    chat.press("\x03", at="→ s__hang {}")
    chat.press("and now?\r")
    chat.see("Still here")
    messages = local_model.requests[-1]["messages"]
    assert " ".join(message["role"] for message in messages) == "user assistant tool assistant user assistant tool"
    assert "interrupted" in messages[2]["content"] and "notifications/cancelled" in messages[-1]["content"]
    chat.press("\x03")
    assert chat.status() == 130


def test_ctrl_c_at_an_approval_prompt(terminal, local_model, tmp_path):
    local_model.script += [Say(calls=[("s__echo", {})])] * 2 + [Say("Done")]
    chat = terminal("chat", governed(tmp_path, s=puppet()), "--base-url", local_model.url)
    chat.answer("y")
    chat.press("one\r")
    chat.press("\x03", at="[N]o:")
    chat.press("two\r")
    chat.answer("y")
    chat.see("Done")
    assert local_model.requests[1]["messages"][-1]["content"] == "two"


def test_a_killed_chat_resumes_with_its_history(terminal, local_model, tmp_path):
    local_model.script += [Say(calls=[("s__hang", {})]), error(400, "context length exceeded"), Say("Back")]
    args = ("chat", governed(tmp_path, s=puppet()), "--base-url", local_model.url, "--yes")
    chat = terminal(*args)
    chat.press("remember me\r")
    chat.see("→ s__hang")
    chat.child.kill(signal.SIGKILL)

    chat = terminal(*args, "--resume")
    chat.see("> remember me")
    chat.press("far too much\r")
    chat.see("context is full")
    chat.press("\x1b[A")
    chat.press("\x1b[A", at="> far too much")
    chat.press("!\r", at="> remember me")
    chat.see("Back")
    prompts = [each["content"] for each in local_model.requests[-1]["messages"] if each["role"] == "user"]
    assert prompts == ["remember me", "remember me!"]


def test_run_streams_at_a_terminal_and_ctrl_c_ends_it(terminal, local_model, tmp_path):
    local_model.script.append(Say("Waiting", [("s__hang", {})]))
    agent = governed(tmp_path, s=puppet(f"--mark={tmp_path / 'pid'}"))
    run = terminal("run", agent, "go", "--base-url", local_model.url, "--yes")
    run.press("\x03", at="Waiting\n→ s__hang {}")
    assert run.status() == 130
    assert not alive(int((tmp_path / "pid").read_text()))


def test_piped_lines_need_no_terminal(tmp_path):
    script = write(tmp_path / "s.json", [{"tool_calls": [{"name": "add", "arguments": {"a": 12345678, "b": 1}}]}])
    flags = ("--fake-script", script, "--limit", "max_result_chars=5")
    done = cli("chat", CALC, *flags, input="add\r\n\n/result\n/help\n/nope\n/resume zz\n")
    assert "truncated" in done.stdout and "\n12345679\n/tools" in done.stdout
    assert "/nope is no command" in done.stderr and "no conversation" in done.stderr
    assert done.returncode == 2
