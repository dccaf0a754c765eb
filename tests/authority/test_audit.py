"""The audit log, the event hook, and a planted secret."""

import json
import subprocess
import sys
import uuid

import pytest

import ferrule
from ferrule._cli.questions import describe
from support import backend, governed, puppet, wait_until, write

WRITER = """
import sys, pathlib
from ferrule._support import audit as events
events._AUDIT_BYTES = 100_000
reporter = events.Reporter(pathlib.Path(sys.argv[1]), events.Identity(None), None)
for number in range(300):
    reporter.report("denied", sys.argv[2], reason=str(number).ljust(100))
"""


def test_the_log_has_all_but_calls_and_the_hook_has_those_too(agent, home, audit):
    events = []
    governed(agent, manifest={"approval": {"tools": {"a__hang": "deny"}}}, a=puppet())
    with ferrule.connect_sync(agent, approve=ferrule.approve_all, on_event=events.append) as session:
        session.call("a__echo", {"text": "private words"})
        with pytest.raises(ferrule.DeniedError):
            session.call("a__hang")
        with pytest.raises(ferrule.ServerLostError):
            session.call("a__crash", {"status": 7})
        wait_until(lambda: audit()[-1]["event"] == "exited")
    records = audit()
    assert [(each["event"], each["tool"]) for each in records] == [
        *(("approved", None), ("connected", None), ("approved", "a__echo")),
        *(("denied", "a__hang"), ("approved", "a__crash"), ("exited", None)),
    ]
    assert {(each["version"], each["agent"], each["server"]) for each in records} == {(1, str(agent), "a")}
    assert records[-1]["status"] == 7
    assert [event.kind for event in events if event.kind != "call"] == [each["event"] for each in records]
    calls = [(event.tool, event.details["outcome"]) for event in events if event.kind == "call"]
    assert calls == [("a__echo", "ok"), ("a__crash", "ServerLostError")]
    assert "private words" not in repr((records, events))
    assert (home / "logs" / "audit.jsonl").stat().st_mode & 0o777 == 0o600


def test_many_processes_lose_no_record_through_rotation(home):
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, home, name]) for name in "abcd"]
    assert [writer.wait(60) for writer in writers] == [0] * 4
    logs = list((home / "logs").iterdir())
    records = [json.loads(line) for log in logs for line in log.read_text().splitlines()]
    assert len(logs) > 1 and {log.stat().st_mode & 0o777 for log in logs} == {0o600}
    assert sorted((each["server"], int(each["reason"])) for each in records) == [
        (name, number) for name in "abcd" for number in range(300)
    ]


def test_a_raising_hook_or_an_unwritable_log_warns_and_breaks_nothing(agent, home):
    (home / "logs" / "audit.jsonl").mkdir(parents=True)
    options = {"approve": ferrule.approve_all, "on_event": lambda event: 1 / 0}
    with (
        pytest.warns(RuntimeWarning) as caught,
        ferrule.connect_sync(governed(agent, a=puppet()), **options) as session,
    ):
        assert session.call("a__echo", {"text": "hi"}).text == "hi"
    assert {str(each.message).split()[0] for each in caught} == {"the", "cannot"}


def test_a_planted_secret_appears_nowhere(tmp_path, agent, home, approver, command, monkeypatch):
    secrets = variable, literal, argument, header, password, path = [uuid.uuid4().hex for _ in range(6)]
    monkeypatch.setenv("PLANTED_TOKEN", variable)
    tools = [{"name": "stderr"}, {"name": "crash"}, {"name": "echo", "description": f"uses {variable}"}]
    write(tmp_path / "tools.json", tools)
    env = {"FROM": "${PLANTED_TOKEN}", "API_KEY": literal}
    remote = {"transport": "streamable_http", "headers": {"Authorization": f"Bearer {header}"}}
    governed(
        agent,
        a=puppet("--tools=tools.json", "--token", argument, literal, env=env),
        dies=puppet("--exit=bad key ${PLANTED_TOKEN}"),
        remote=remote | {"url": f"https://me:{password}@example.test/{path}?q={path}#{path}"},
    )
    seen, events = [command("trust", agent, "a", "--yes").output, command("trust", "--list").output], []
    write(tmp_path / "tools.json", [*tools[:2], {"name": "echo", "description": f"now uses {variable}"}])
    governed(agent, a=puppet("--tools=tools.json", f"--token={argument}", literal, env=env))

    def approve(request):
        approver(request)
        if request.server == "remote":
            raise RuntimeError(f"not with {header}")
        return True

    with ferrule.connect_sync(agent, approve=approve, on_event=events.append) as session:
        for secret in (variable, literal, argument):
            session.call("a__stderr", {"parts": [f"key {secret[:11]}"]})
            session.call("a__stderr", {"parts": [f"{secret[11:]} end\n"]})
        with pytest.raises(ferrule.ServerLostError) as lost:
            session.call("a__crash", {"last_words": f"dying with {variable}"})
        assert {each.server for each in session.diagnostics} == {"a", "dies", "remote"}
        seen += map(str, (lost.value, *session.diagnostics))
        seen += map(repr, (lost.value, session.diagnostics, backend(session).declarations, events, approver.requests))
    seen += (describe(request) for request in approver.requests if request.kind == "connect")
    seen += (file.read_text() for file in home.rglob("*") if file.is_file())
    text = "\n".join(seen)
    assert all(trace in text for trace in ("dying with", "bad key", " end\n", "now uses", "https://example.test"))
    assert [secret for secret in secrets if secret[:11] in text or secret[11:] in text] == []


def test_a_bare_secret_in_args_is_hidden_even_where_nobody_is_asked(agent, audit):
    known_shape, also_in_env = f"ghp_0{uuid.uuid4().hex}", uuid.uuid4().hex
    governed(agent, a=puppet(known_shape, also_in_env, env={"API_KEY": also_in_env}))
    ferrule.connect_sync(agent, approve=ferrule.approve_all).close()
    assert "puppet.py" in audit()[0]["summary"]
    assert known_shape not in str(audit()) and also_in_env not in str(audit())
