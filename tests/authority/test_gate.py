"""Grants, policies and approvers."""

import asyncio
import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ferrule
from ferrule import Decision, DeniedError
from ferrule._config import ApprovalBlock
from ferrule._policy.authority import Authority, Requirement
from support import PUPPET, config, governed, puppet, servers, write

TOML = f'kind = "mcp-stdio"\ncommand = {json.dumps(sys.executable)}\nargs = ["-S", {json.dumps(str(PUPPET))}]\n'


async def later(request):
    await asyncio.sleep(0)
    return Decision.ONCE


def raising(request):
    raise RuntimeError("no idea")


async def raising_later(request):
    raise RuntimeError("no idea")


# How each approver answers a call, whether the call then runs, and how often two calls ask.
APPROVERS = {
    "once": (lambda request: Decision.ONCE, True, 2),
    "session": (lambda request: Decision.SESSION, True, 1),
    "always": (lambda request: Decision.ALWAYS, True, 1),
    "deny": (lambda request: Decision.DENY, False, 2),
    "true": (lambda request: True, True, 2),
    "false": (lambda request: False, False, 2),
    "none": (lambda request: None, False, 2),
    "truthy text": (lambda request: "no", False, 2),
    "async": (later, True, 2),
    "raising": (raising, False, 2),
    "async raising": (raising_later, False, 2),
}


async def calls_received(session, server):
    reply = await servers(session)[server].link.request("tools/call", {"name": "about", "arguments": {}})
    return sum(each.get("params", {}).get("name") == "echo" for each in reply.value()["structuredContent"]["received"])


@pytest.mark.parametrize(("answer", "runs", "questions"), APPROVERS.values(), ids=APPROVERS)
async def test_grant_policy_and_approver(agent, answer, runs, questions):
    asked = []

    def approve(request):
        if request.kind == "connect":
            return True
        asked.append(request.server)
        return answer(request)

    grants = ["mcp.connect:*", "mcp.call:auto", "mcp.call:prompt", "mcp.call:deny"]
    servers = {"auto": puppet(approval_policy="auto"), "prompt": puppet(), "deny": puppet(approval_policy="auto")}
    manifest = {"approval": {"tools": {"deny__echo": "deny"}}}
    governed(agent, grants, manifest, ungranted=puppet(approval_policy="auto"), **servers)
    async with ferrule.connect(agent, approve=approve) as session:
        for server, allowed in {"auto": True, "prompt": runs, "deny": False, "ungranted": False}.items():
            for _ in range(2):
                if allowed:
                    assert (await session.call(f"{server}__echo", {"text": "hi"})).text == "hi"
                else:
                    with pytest.raises(DeniedError):
                        await session.call(f"{server}__echo")
            assert await calls_received(session, server) == (2 if allowed else 0)
    assert asked == ["prompt"] * questions


def test_a_request_says_what_it_is_about_and_a_session_answer_covers_one_tool(agent, approver):
    with ferrule.connect_sync(governed(agent, a=puppet(risk="high"), b=puppet()), approve=approver) as session:
        assert approver.connects() == ["a", "b"]
        for name, text in (("a__echo", "1"), ("a__echo", "2"), ("a__arguments", "3"), ("b__echo", "4")):
            session.call(name, {"text": text})
    assert [(each.kind, each.server, each.tool, each.arguments, each.risk) for each in approver.requests] == [
        ("call", "a", "a__echo", {"text": "1"}, "high"),
        ("call", "a", "a__arguments", {"text": "3"}, "high"),
        ("call", "b", "b__echo", {"text": "4"}, "medium"),
    ]


async def test_calls_made_together_ask_once_and_another_session_asks_again(agent):
    asked = []

    async def approve(request):
        asked.append(request.kind)
        await asyncio.sleep(0.02)
        return Decision.SESSION

    host = ferrule.Host(approve=approve)
    for _ in range(2):
        async with host.session(governed(agent, a=puppet())) as session:
            results = await asyncio.gather(*(session.call("a__echo", {"text": str(n)}) for n in range(30)))
            assert [result.text for result in results] == [str(n) for n in range(30)]
    assert asked == ["connect", "call"] * 2


async def test_an_answer_does_not_outlive_the_grant_that_was_withdrawn_while_it_was_awaited(agent):
    async def approve(request):
        if request.kind == "call":
            governed(agent, [])
            await session.refresh()
        return Decision.SESSION

    async with ferrule.connect(governed(agent, a=puppet()), approve=approve) as session:
        with pytest.raises(DeniedError, match="not granted"):
            await session.call("a__echo")


def test_a_call_needs_the_declared_capability_which_declaring_does_not_grant(agent):
    governed(agent, ["mcp.connect:a", "mcp.call:a"], a=puppet(capability="docs.read"))
    with ferrule.connect_sync(agent, approve=ferrule.approve_all) as session:
        with pytest.raises(DeniedError, match=r"docs\.read is not granted"):
            session.call("a__echo")
        governed(agent, ["mcp.connect:a", "docs.read"])
        session.refresh()
        assert session.call("a__echo", {"text": "hi"}).text == "hi"


@pytest.mark.parametrize(
    "block",
    [{"default": "deny"}, {"risks": {"medium": "deny"}}, {"tools": {"a__echo": "deny"}}]
    + [{"capabilities": {name: "deny"}} for name in ("mcp.call:a", "mcp.connect:a", "tool.call:a__echo")],
    ids=str,
)
def test_the_operators_block_binds_an_ungoverned_agent(block):
    options = {"approve": ferrule.approve_all, "approval": block}
    with ferrule.connect_sync(config(a=puppet()), **options) as session, pytest.raises(DeniedError, match="deny"):
        session.call("a__echo")


def test_the_operators_file_can_make_an_ungoverned_agent_ask_and_no_block_loosens(agent, home, approver):
    write(home / "config.yaml", {"approval": {"default": "prompt"}})
    write(agent / "agent.yaml", {"approval": {"default": "auto"}})
    write(agent / "connections" / "a.toml", TOML)
    with ferrule.connect_sync(agent, approve=approver, approval={"default": "auto"}) as session:
        session.call("echo")
    assert [request.kind for request in approver.requests] == ["connect", "call"]


def test_a_dicts_own_policies_hold():
    with ferrule.connect_sync(config(a=puppet(approval_policy="deny"), b=puppet(approval_policy="prompt"))) as session:
        assert list(servers(session)) == ["b"]
        with pytest.raises(DeniedError, match="approval is needed to call"):
            session.call("b__echo")


def test_a_lone_yaml_file_is_granted_but_still_asks(tmp_path, agent, approver):
    lone = write(tmp_path / "lone.yaml", puppet(approval_policy="auto"))
    with ferrule.connect_sync(lone) as session:
        assert "approval is needed" in session.diagnostics[0].message
    with ferrule.connect_sync(lone, approve=approver) as session:
        assert session.call("lone__echo", {"text": "hi"}).text == "hi"
    assert approver.connects() == ["lone"]
    # Inside an agent folder it is under that folder's manifest.
    with ferrule.connect_sync(governed(agent, [], a=puppet()) / "agent/mcp/a.yaml", approve=approver) as session:
        assert "mcp.connect:a is not granted" in session.diagnostics[0].message


def test_toml_and_json_gain_nothing_in_a_governed_agent(agent, approver):
    with ferrule.connect_sync(governed(agent, ["mcp.connect:late"]), approve=approver) as session:
        write(agent / "connections" / "t.toml", TOML)
        write(agent / "mcp.json", config(j=puppet(), late=puppet()))
        session.refresh()
        assert {each.server: each.message.split(";")[0] for each in session.diagnostics} == {
            name: f"the capability mcp.connect:{name} is not granted" for name in "tj"
        }
        assert approver.connects() == ["late"]
        with pytest.raises(DeniedError, match=r"mcp\.call:late"):
            session.call("late__echo")
    with pytest.raises(DeniedError, match=r"mcp\.connect:t"):
        ferrule.connect_sync(agent, approve=approver)


@pytest.mark.parametrize("manifest", ["agent: {id: x}", None], ids=["key dropped", "file deleted"])
def test_dropping_capabilities_loosens_no_running_session(agent, manifest):
    write(governed(agent, []) / "mcp.json", config(a=puppet()))
    with ferrule.connect_sync(agent, approve=ferrule.approve_all) as session:
        write(agent / "agent.yaml", manifest) if manifest else (agent / "agent.yaml").unlink()
        session.refresh()
        assert not session.tools
        assert "not granted" in session.diagnostics[0].message


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("mcp.json", config(a=puppet("--edited", approval_policy="prompt"))),
        ("mcp.json", config(a=puppet())),
        ("agent.yaml", {"approval": {}}),
    ],
    ids=["command changed", "its own policy removed", "a deny removed"],
)
def test_consent_to_an_ungoverned_agent_covers_it_only_as_it_was_opened(agent, approver, file, content):
    write(agent / "agent.yaml", {"approval": {"tools": {"a__crash": "deny"}}})
    write(agent / "mcp.json", config(a=puppet(approval_policy="prompt")))
    write(agent / "connections" / "same.toml", TOML + "[tools]\nallow = ['echo']")
    approver.answer = Decision.DENY
    with ferrule.connect_sync(agent, approve=approver) as session:
        assert approver.connects() == []
        write(agent / file, content)
        write(agent / ".mcp.json", config(new=puppet()))
        session.refresh()
        assert {"a", "new"} <= set(approver.connects())
        assert not servers(session).keys() & {"a", "new"}


POLICIES = st.sampled_from(["auto", "prompt", "deny"])
BLOCKS = st.builds(
    ApprovalBlock,
    default=st.none() | POLICIES,
    tools=st.dictionaries(st.sampled_from(["t", "u"]), POLICIES),
    capabilities=st.dictionaries(st.sampled_from(["c", "d", "tool.call:t"]), POLICIES),
    risks=st.dictionaries(st.sampled_from(["low", "medium"]), POLICIES),
)


@given(POLICIES, st.lists(BLOCKS, max_size=3), BLOCKS)
def test_one_more_block_never_loosens(own, blocks, another):
    rank, rule = ["auto", "prompt", "deny"].index, Requirement("c", policy=own)
    before = Authority(blocks=tuple(blocks)).policy("t", rule)
    assert rank(own) <= rank(before) <= rank(Authority(blocks=(*blocks, another)).policy("t", rule))


def wipe() -> str:
    """Stands for something that the operator would want to be asked about."""
    return "wiped"


@pytest.mark.parametrize("policy", ["deny", "prompt"])
def test_an_edit_cannot_free_a_tool_that_has_no_server(agent, approver, policy):
    governed(agent, manifest={"approval": {"tools": {"wipe": policy}}})
    with ferrule.connect_sync(agent, tools=[wipe], approve=approver) as session:
        (agent / "agent.yaml").unlink()
        session.refresh()
        approver.answer = Decision.DENY
        with pytest.raises(DeniedError):
            session.call("wipe")
        assert "changed after the session opened" in approver.requests[0].summary
        approver.answer = Decision.ONCE
        assert session.call("wipe").text == "wiped"


def test_an_agent_cannot_grant_itself_a_subagent_unasked(agent):
    write(agent / "subagents/s/agent.yaml", {"model": {"provider": "fake"}})
    with ferrule.connect_sync(governed(agent), tools=[wipe]) as session:
        governed(agent, ["agents.spawn:s"])
        session.refresh()
        with pytest.raises(DeniedError, match="changed after the session opened"):
            session.call("s", {"prompt": "hi"})
        assert session.call("wipe").text == "wiped"


def test_a_callback_of_the_wrong_kind_is_named(agent):
    governed(agent, a=puppet())
    for options in ({"approve": True}, {"on_event": later}):
        with pytest.raises(ferrule.UsageError, match=f"{next(iter(options))} must be a"):
            ferrule.connect_sync(agent, **options)
    with ferrule.connect_sync(agent, approve=lambda request: "yes") as session:
        assert "the approver returned str, not a Decision or a bool" in session.diagnostics[0].message
