"""A session's servers as its files change, and as time passes."""

import asyncio
import runpy
import shutil

import pytest

import ferrule
from ferrule import Decision
from support import ROOT, alive, backend, config, governed, puppet, servers, until, write


def pid(session, server):
    return session.call(f"{server}__about").structured["pid"]


def starts(mark):
    return [int(line) for line in mark.read_text().split()] if mark.exists() else []


@pytest.mark.parametrize(("flags", "answer"), [((), Decision.SESSION), (("--exit=no",), True), ((), Decision.DENY)])
def test_connected_failed_or_denied_a_change_is_asked_about_and_a_removal_closes(agent, approver, flags, answer):
    approver.answer = answer
    with ferrule.connect_sync(governed(agent, a=puppet(*flags)), approve=approver) as session:
        approver.answer = Decision.SESSION
        governed(agent, a=puppet("--changed"))
        session.refresh()
        assert (approver.connects(), session.diagnostics) == (["a", "a"], ())
        running = pid(session, "a")
        (agent / "agent/mcp/a.yaml").unlink()
        session.refresh()
        assert (session.tools, alive(running)) == ((), False)


def test_a_failure_is_cached_for_30_seconds_and_then_only_that_server_is_retried(tmp_path, agent, approver, clock):
    mark = tmp_path / "mark"
    governed(agent, bad=puppet(f"--mark={mark}", "--exit=broken"), good=puppet())
    with ferrule.connect_sync(agent, approve=approver, clock=clock) as session:
        healthy, first = pid(session, "good"), len(starts(mark))
        assert approver.connects() == ["bad", "good"]
        for seconds, retried in ((29.9, False), (0.1, True), (29, False), (1, True)):
            before = len(starts(mark))
            clock.now += seconds
            session.refresh()
            assert (len(starts(mark)) > before) == retried
            assert [each.server for each in session.diagnostics] == ["bad"]
        assert first and pid(session, "good") == healthy
        assert approver.connects() == []


def test_a_server_recovers_when_its_failure_expires_or_at_once_when_it_is_edited(agent, clock, monkeypatch):
    governed(agent, a=puppet("${LATE}"), b=puppet("--exit=1"))
    with ferrule.connect_sync(agent, approve=ferrule.approve_all, clock=clock) as session:
        monkeypatch.setenv("LATE", "x")
        governed(agent, b=puppet())
        session.refresh()
        assert list(servers(session)) == ["b"]
        clock.now += 30
        session.refresh()
        assert (list(servers(session)), session.diagnostics) == (["a", "b"], ())


def test_a_denial_is_asked_again_each_turn_for_that_server_alone(agent, clock):
    asked, allowed = [], {"a"}
    governed(agent, a=puppet(), b=puppet())

    def approve(request):
        asked.append(request.server)
        return request.server in allowed

    with ferrule.connect_sync(agent, approve=approve, clock=clock) as session:
        session.refresh()
        allowed.add("b")
        session.refresh()
        session.refresh()
        assert (asked, list(servers(session))) == (["a", "b", "b", "b"], ["a", "b"])


EDITS = {
    "argument": {"a": puppet("--new")},
    "env": {"a": puppet(env={"X": "1"})},
    "filter": {"a": puppet(tools={"exclude": ["crash"]})},
    "policy": {"a": puppet(approval_policy="auto")},
    "approval block": {"manifest": {"approval": {"tools": {"a__crash": "deny"}}}},
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_a_change_closes_what_it_affects_and_asks_again(agent, approver, edit):
    with ferrule.connect_sync(governed(agent, a=puppet(), b=puppet()), approve=approver) as session:
        a, b = pid(session, "a"), pid(session, "b")
        approver.connects()
        governed(agent, **edit)
        session.refresh()
        assert not alive(a)
        assert pid(session, "a") != a
        assert pid(session, "b") == b
        assert {request.server for request in approver.requests} == {"a"}
        assert approver.connects() == ["a"]


def test_comments_and_other_servers_grants_change_nothing(agent, approver):
    with ferrule.connect_sync(governed(agent, a=puppet()), approve=approver) as session:
        a, file = pid(session, "a"), agent / "agent/mcp/a.yaml"
        approver.connects()
        write(file, "# a comment\n" + file.read_text())
        governed(agent, ["mcp.connect:a", "mcp.call:a", "mcp.call:other"])
        session.refresh()
        assert (pid(session, "a"), approver.requests) == (a, [])


def test_removing_disabling_or_ungranting_closes(agent):
    governed(agent, a=puppet(), b=puppet(), c=puppet(), d=puppet())
    edits = {
        "a": (agent / "agent/mcp/a.yaml").unlink,
        "b": lambda: governed(agent, b=puppet(enabled=False)),
        "c": lambda: governed(agent, ["mcp.connect:d", "mcp.call:*"]),
        "d": lambda: shutil.rmtree(agent / "agent"),
    }
    with ferrule.connect_sync(agent, approve=ferrule.approve_all) as session:
        pids = {name: pid(session, name) for name in edits}
        for name, edit in edits.items():
            edit()
            session.refresh()
            assert not alive(pids.pop(name))
            assert all(map(alive, pids.values()))
            assert {tool.server for tool in session.tools} == set(pids)


def test_a_broken_declaration_closes_its_server_until_it_is_mended(agent, approver):
    with ferrule.connect_sync(governed(agent, a=puppet(), b=puppet()), approve=approver) as session:
        a, b = pid(session, "a"), pid(session, "b")
        approver.connects()
        write(agent / "agent/mcp/a.yaml", "command: [")
        for _ in range(2):
            with pytest.raises(ferrule.DeclarationError, match=r"a\.yaml"):
                session.refresh()
        assert not alive(a)
        governed(agent, a=puppet())
        session.refresh()
        assert (approver.connects(), pid(session, "b")) == (["a"], b)


def test_a_broken_manifest_leaves_no_authority_at_all(agent):
    def wipe() -> str:
        """One of the operator's own tools."""
        return "wiped"

    governed(agent, manifest={"approval": {"tools": {"wipe": "deny"}}}, a=puppet())
    with ferrule.connect_sync(agent, approve=ferrule.approve_all, tools=[wipe]) as session:
        a = pid(session, "a")
        write(agent / "agent.yaml", "capabilities: [")
        with pytest.raises(ferrule.DeclarationError, match=r"agent\.yaml"):
            session.refresh()
        assert not alive(a)
        with pytest.raises(ferrule.DeniedError):
            session.call("wipe")
        governed(agent)
        session.refresh()
        assert (session.call("wipe").text, alive(pid(session, "a"))) == ("wiped", True)


def test_each_turn_starts_with_a_refresh(tmp_path, agent):
    script = write(tmp_path / "script.json", [{"tool_calls": [{"name": "a__echo", "arguments": {"text": "new"}}]}])
    options = {"approve": ferrule.approve_all, "provider": "fake", "fake_script": script}
    with ferrule.connect_sync(governed(agent), **options) as session:
        governed(agent, a=puppet())
        assert session.run("go").output.endswith("new")


async def test_four_servers_are_discovered_at_once_across_sessions(tmp_path):
    mark, go = tmp_path / "mark", tmp_path / "go"
    source = config(**{name: puppet(f"--mark={mark}", f"--wait-for={go}") for name in "abc"})
    sessions = [ferrule.connect(source) for _ in range(2)]
    opening = asyncio.gather(*sessions)
    try:
        await until(lambda: len(starts(mark)) >= 4)
        # A session with no server passes through the same loop, after any fifth launch would have.
        async with ferrule.connect(config()):
            assert (
                sum(
                    entry.server._started_at > 0
                    for each in sessions
                    for entry in backend(each)._catalog.entries.values()
                )
                == 4
            )
        go.touch()
        await opening
        assert [len(servers(session)) for session in sessions] == [3, 3]
    finally:
        await asyncio.gather(*(session.close() for session in sessions))


async def test_a_silent_server_times_out_and_blocks_no_peer(tmp_path, agent):
    connected = []
    governed(agent, a=puppet(f"--wait-for={tmp_path / 'never'}", connect_timeout_seconds=0.5), b=puppet())
    async with ferrule.connect(agent, approve=ferrule.approve_all, on_event=connected.append) as session:
        assert "connect_timeout_seconds" in session.diagnostics[0].message
        assert (await session.call("b__echo", {"text": "hi"})).text == "hi"
    assert [event.server for event in connected if event.kind == "connected"] == ["b"]


def test_why_discovery_failed_is_in_the_stderr_log(agent, home):
    ferrule.connect_sync(governed(agent, a=puppet("--exit=no database")), approve=ferrule.approve_all).close()
    assert "no database" in (home / "logs" / "mcp-stderr.log").read_text()


async def test_refreshes_at_once_ask_once_and_a_cancelled_one_is_made_good(agent):
    asked, release = [], asyncio.Event()

    async def approve(request):
        asked.append(request.server)
        await release.wait()
        return Decision.ONCE

    async with ferrule.connect(governed(agent), approve=approve) as session:
        governed(agent, a=puppet())
        first = asyncio.create_task(session.refresh())
        await until(lambda: asked)
        first.cancel()
        await asyncio.wait([first])
        release.set()
        await asyncio.gather(*(session.refresh() for _ in range(5)))
        assert (asked, list(servers(session))) == (["a", "a"], ["a"])


async def test_a_session_closed_during_a_question_starts_nothing(tmp_path, agent):
    async def approve(request):
        await session.close()
        return True

    async with ferrule.connect(governed(agent), approve=approve) as session:
        governed(agent, a=puppet(f"--mark={tmp_path / 'mark'}"))
        await session.refresh()
        with pytest.raises(ferrule.UsageError, match="closed"):
            await session.refresh()
    assert (starts(tmp_path / "mark"), session.tools) == ([], ())


def test_cycles_of_open_edit_refresh_and_close_leave_nothing_behind(agent):
    cycles = runpy.run_path(str(ROOT / "benches" / "cycles.py"))
    first, *_, last = cycles["run"](agent, puppet(), cycles=9, samples=3)
    # The pool that starts servers gains a thread when starts first overlap: at most two, where a leak would add six.
    assert cycles["grown"](first._replace(threads=first.threads + 2), last) == []


@pytest.mark.parametrize("edit", [{"grants": ()}, {"a": puppet(enabled=False)}], ids=["grant", "declaration"])
def test_a_yes_does_not_start_what_was_withdrawn_while_the_question_was_open(agent, tmp_path, edit):
    def approve(request):
        governed(agent, **edit)
        return Decision.SESSION

    with ferrule.connect_sync(governed(agent, a=puppet(f"--mark={tmp_path / 'mark'}")), approve=approve) as session:
        assert (session.tools, starts(tmp_path / "mark")) == ((), [])


def test_calling_the_tool_of_a_broken_declaration_names_the_file(agent):
    with ferrule.connect_sync(governed(agent, a=puppet()), approve=ferrule.approve_all) as session:
        write(agent / "agent/mcp/a.yaml", "command: [")
        with pytest.raises(ferrule.DeclarationError):
            session.refresh()
        with pytest.raises(ferrule.UnknownToolError, match=r"missing because of this: .*a\.yaml"):
            session.call("a__echo")
