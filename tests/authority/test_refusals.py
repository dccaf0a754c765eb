"""A refused server starts no process, opens no socket and reads no variable."""

import os
import socket

import pytest

import ferrule
from support import backend, governed, puppet, write


def raising(request):
    raise RuntimeError("no idea")


YES = {"approve": ferrule.approve_all}
# Grants, what to add to the declaration, host options, and the reason given.
REFUSALS = {
    "no grant": (["mcp.call:a"], {}, YES, "mcp.connect:a is not granted"),
    "deny": (["mcp.connect:a"], {"approval_policy": "deny"}, YES, "set to deny"),
    "operator's deny": (["mcp.connect:a"], {"risk": "high"}, YES | {"approval": {"risks": {"high": "deny"}}}, "deny"),
    "no approver": (["mcp.connect:a"], {"approval_policy": "auto"}, {}, "approval is needed"),
    "approver says no": (["mcp.connect:a"], {}, {"approve": lambda request: False}, "was refused"),
    "approver raises": (["mcp.connect:a"], {}, {"approve": raising}, "no idea"),
}


@pytest.fixture
def variables_read(monkeypatch):
    monkeypatch.setenv("WATCHED", "value")
    names, get = [], type(os.environ).__getitem__
    monkeypatch.setattr(type(os.environ), "__getitem__", lambda self, name: names.append(name) or get(self, name))
    return names


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        yield listener


@pytest.fixture
def effects(tmp_path, listener, variables_read):
    """What has happened, once the session is closed."""

    def seen():
        found = {"process": (tmp_path / "mark").exists(), "variable": "WATCHED" in variables_read}
        try:
            listener.accept()[0].close()
            found["socket"] = True
        except BlockingIOError:
            pass
        return {name for name, happened in found.items() if happened}

    return seen


@pytest.fixture
def servers(tmp_path, listener):
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/${{WATCHED}}"
    return {
        "stdio": puppet(f"--mark={tmp_path / 'mark'}", "${WATCHED}", env={"X": "${WATCHED}"}),
        "http": {"transport": "streamable_http", "url": url, "headers": {"X": "${WATCHED}"}},
    }


@pytest.mark.parametrize("transport", ["stdio", "http"])
@pytest.mark.parametrize(("grants", "keys", "options", "reason"), REFUSALS.values(), ids=REFUSALS)
def test_refusal(agent, servers, effects, audit, transport, grants, keys, options, reason):
    governed(agent, grants, a=servers[transport] | keys)
    with ferrule.connect_sync(agent, allow_private=["127.0.0.1"], **options) as session:
        session.refresh()
        with pytest.raises(ferrule.DeniedError, match=reason):
            session.call("a__echo")
    assert effects() == set()
    assert [(record["event"], record["server"]) for record in audit()] == [("denied", "a")] * 2


@pytest.mark.parametrize("cwd", ["..", "link"])
def test_a_cwd_outside_the_workspace_is_refused_before_asking(tmp_path, agent, servers, effects, approver, cwd):
    (tmp_path / "link").symlink_to(tmp_path.parent)
    with ferrule.connect_sync(governed(agent, a=servers["stdio"] | {"cwd": cwd}), approve=approver) as session:
        assert "--workspace" in session.diagnostics[0].message
    assert (effects(), approver.requests) == (set(), [])


def test_a_private_url_is_refused_before_asking_whatever_the_folder_says(agent, servers, effects, approver, audit):
    governed(agent, manifest={"allow_private": ["127.0.0.1"]}, a=servers["http"])
    write(agent / "config.yaml", {"allow_private": ["127.0.0.1"]})
    with ferrule.connect_sync(agent, approve=approver) as session:
        assert isinstance(session.diagnostics[0].error, ferrule.EgressError)
    assert (effects(), approver.requests) == (set(), [])
    assert [record["event"] for record in audit()] == ["url_refused"]


@pytest.mark.parametrize(("transport", "effect"), [("stdio", "process"), ("http", "socket")])
def test_the_same_declarations_have_these_effects_once_approved(agent, servers, effects, transport, effect):
    def approve(request):
        assert effects() == set()
        return "WATCHED" in request.summary

    # The listener never answers.
    patience = {"connect_timeout_seconds": 0.3} if transport == "http" else {}
    governed(agent, a=servers[transport] | patience)
    ferrule.connect_sync(agent, approve=approve, allow_private=["127.0.0.1"]).close()
    assert effects() == {effect, "variable"}


def test_where_a_variable_decides_the_command_its_value_is_approved_too(agent, servers, effects, monkeypatch):
    summaries = []
    monkeypatch.setenv("PROGRAM", servers["stdio"]["command"])
    governed(agent, a=servers["stdio"] | {"command": "${PROGRAM}"})
    ferrule.connect_sync(agent, approve=lambda request: summaries.append(request.summary) or not summaries[1:]).close()
    assert [summary.split()[0] for summary in summaries] == ["${PROGRAM}", servers["stdio"]["command"]]
    assert "process" not in effects()


def test_a_variable_cannot_carry_the_cwd_or_the_host_past_the_checks(agent, servers, effects, listener, monkeypatch):
    monkeypatch.setenv("WHERE", "..")
    monkeypatch.setenv("HOST", f"127.0.0.1:{listener.getsockname()[1]}")
    governed(agent, a=servers["stdio"] | {"cwd": "${WHERE}"}, b=servers["http"] | {"url": "http://${HOST}/mcp"})
    with ferrule.connect_sync(agent, **YES) as session:
        assert [type(each.error) for each in session.diagnostics] == [ferrule.DeniedError, ferrule.EgressError]
    assert effects() == {"variable"}


def test_a_child_gets_the_allowlist_and_its_own_env_and_a_missing_variable_skips_only_its_server(agent, monkeypatch):
    monkeypatch.setenv("UNDECLARED", "1")
    monkeypatch.setenv("DECLARED", "2")
    governed(agent, a=puppet(env={"X": "${DECLARED}"}), b=puppet(env={"X": "${NOT_SET_ANYWHERE}"}))
    with ferrule.connect_sync(agent, **YES) as session:
        env = session.call("a__about").structured["env"]
        assert "NOT_SET_ANYWHERE" in session.diagnostics[0].message
    assert (env["X"], env["PATH"], env.keys() & {"UNDECLARED", "DECLARED"}) == ("2", os.environ["PATH"], set())


def test_an_input_reader_that_raises_skips_only_its_server(agent):
    governed(agent, a=puppet("${input:key}"), b=puppet())
    with ferrule.connect_sync(agent, read_input=lambda name, question: 1 / 0, **YES) as session:
        assert "${input:key}" in session.diagnostics[0].message
        assert list(backend(session).pools) == ["b"]
