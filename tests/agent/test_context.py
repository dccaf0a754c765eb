"""A request that is too large, and a set of tools that is."""

import json
import sqlite3
from contextlib import closing

import pytest

import ferrule
from agent.model_server import KEY, PNG, Say, error
from ferrule.agent import ContextFullError, Request, TooManyToolsError
from support import backend, cli, config, puppet, write


def read(letter: str) -> str:
    """Read a page."""
    return letter * 10_000


def shoot() -> ferrule.ToolResult:
    return ferrule.ToolResult({"content": [{"type": "image", "mimeType": "image/png", "data": PNG}]})


def holds(model, characters):
    model.refuses = lambda body: len(json.dumps(model.sent())) > characters and error(400, "prompt is too long")


def reading(letters):
    return [Say(calls=[("read", {"letter": letter})]) for letter in letters]


def through_pair(name, arguments):
    return Say(calls=[("call_tool", {"name": name, "arguments": arguments})], thinking="hm")


def many(tmp_path, count):
    about = "Look up, filter and sort the records of the table number {}, and return them with their totals. " * 2
    tools = [{"name": f"t{n}", "description": about.format(n, n)} for n in range(count)]
    return config(s=puppet(f"--tools={write(tmp_path / 'tools.json', tools)}"))


async def test_what_filled_the_context_is_named(model):
    holds(model, 25_000)
    model.script += reading("abc")
    async with ferrule.connect(config(s=puppet()), tools=[read], **model.options) as session:
        named = r"about [\d,]+ tokens of results \(read [\d,]+\), \d+ tokens of tool definitions \(s \d+.*--trim"
        with pytest.raises(ContextFullError, match=named):
            await session.run("go")


async def test_trimming_leaves_out_the_oldest_and_loses_nothing(model):
    holds(model, 25_000)
    model.script += [Say(calls=[("shoot", {})]), *reading("abc"), Say("ok"), Say("again")]
    async with ferrule.connect(config(), tools=[read, shoot], **model.options) as session:
        answer = await session.run("go", trim=True)
        sent, requests = json.dumps(model.sent()), len(model.requests)
        await session.run("more", messages=answer.messages)
    assert [part in sent for part in (PNG, read("a"), read("b"), read("c"))] == [False, False, True, True]
    assert [notice.rpartition(": ")[2] for notice in answer.notices] == ["1 image", "1 result"]
    assert (answer.messages[4]["content"], answer.messages[4]["left_out"]) == (read("a"), ["content"])
    assert len(model.requests) == requests + 1


async def test_a_result_that_the_model_has_not_seen_is_cut_rather_than_left_out(model):
    holds(model, 4000)
    model.script += [*reading("a"), Say("ok")]
    async with ferrule.connect(config(), tools=[read], **model.options) as session:
        answer = await session.run("go", trim=True)
    assert "a" * 2000 in json.dumps(model.sent()) and answer.messages[2]["full_content"] == read("a")
    assert ["were cut to" in notice for notice in answer.notices] == [True, True]


async def test_trimming_ends(model):
    holds(model, 25_000)
    async with ferrule.connect(config(), trim=True, **model.options) as session:
        with pytest.raises(ContextFullError, match="shorten the prompt"):
            await session.run("word " * 6000)


def test_chat_trims_says_so_and_remembers(local_model, tmp_path, home):
    source, page = write(tmp_path / "mcp.json", config(s=puppet())), ("s__echo", {"text": "a" * 3000})
    holds(local_model, 11_000)
    local_model.script += [Say(calls=[page]), Say("one"), Say(calls=[page]), Say("two"), Say("three")]
    first = cli("chat", source, "--base-url", local_model.url, input=f"a\n{'b' * 12_000}\nb\n")
    assert (first.stdout, first.stderr.count("left out: 1 result")) == ("one\ntwo\n", 2), first.stderr
    second = cli("chat", source, "--base-url", local_model.url, "--resume", input="c\n")
    assert (second.stdout, "left out" in second.stderr) == ("three\n", False)
    with closing(sqlite3.connect(home / "conversations.sqlite3")) as db:
        results = [json.loads(text) for (text,) in db.execute("SELECT json FROM messages WHERE role = 'tool'")]
    assert [(len(each["content"]), each.get("left_out")) for each in results] == [(3000, ["content"]), (3000, None)]


async def test_a_search_and_a_call_under_its_real_name(model, tmp_path):
    events = []
    search = Say(calls=[("search_tools", {"query": "echo", "limit": 1})], thinking="hm")
    model.script += [search, through_pair("s__echo", {"text": "x"}), search, Say("ok"), Say("again")]
    text = write(tmp_path / "told", '"Open first."')
    source = config(s=puppet(f"--instructions={text}"))
    async with ferrule.connect(source, tool_search="always", on_event=events.append, **model.options) as session:
        answer = await session.run("go")
        later = await session.run("more", messages=json.loads(json.dumps(answer.messages)))
    found, _, result, _, found_again = (each["content"] for each in answer.messages[2:7])
    assert (json.loads(found_again)["name"], result) == ("s__echo", "x")
    assert found.startswith(found_again) and json.dumps(model.requests[-1]).count("Open first.") == 1
    [call] = answer.messages[3]["tool_calls"]
    assert (call["name"], call["arguments"], answer.messages[4]["name"]) == ("s__echo", {"text": "x"}, "s__echo")
    assert [event.tool for event in events if event.kind == "call"] == ["s__echo"]
    # Each request is the one before it and more, which is what a prompt cache needs.
    assert all(model.sent()[: len(model.sent(n))] == model.sent(n) for n in range(4))
    assert len({json.dumps(body["tools"]) for body in model.requests}) == 1
    assert (len(model.requests[0]["tools"]), answer.notices, later.notices) == (2, [], [])


async def test_a_call_through_the_pair_passes_the_gate(local_model, tmp_path):
    touch = {"path": str(tmp_path / "touched")}
    misplaced = Say(calls=[("call_tool", {"name": "s__echo", "text": "x"})])
    local_model.script += [through_pair("s__touch", touch), misplaced, through_pair("s__echo", "{"), Say("ok")]
    options = {"tool_search": "always", "approval": {"tools": {"s__touch": "deny"}}}
    async with ferrule.connect(config(s=puppet()), **local_model.options | options) as session:
        answer = await session.run("go")
    assert [each["is_error"] for each in answer.messages if each["role"] == "tool"] == [True] * 3
    assert ([type(fault) for fault in answer.faults], (tmp_path / "touched").exists()) == ([ferrule.DeniedError], False)


async def test_a_real_tool_with_one_of_the_pairs_names(local_model):
    def search_tools(query: str) -> str:
        return "the real one"

    local_model.script += [through_pair("search_tools", {"query": "a"}), Say("ok")]
    async with ferrule.connect(config(), tools=[search_tools], **local_model.options) as session:
        assert (await session.run("go", tool_search="always")).messages[2]["content"] == "the real one"


@pytest.mark.parametrize("model", ["openai"], indirect=True)
async def test_auto_searches_only_where_the_endpoint_refuses(model, tmp_path):
    model.script += [Say("ok")] * 3
    async with ferrule.connect(many(tmp_path, 129), **model.options) as session:
        with pytest.raises(TooManyToolsError, match="--tool-search always"):
            await session.run("go", tool_search="never")
        notices = [(await session.run("go", tools=tools)).notices for tools in (None, None, ["s__t1*"])]
    assert [len(body["tools"]) for body in model.requests] == [129, 129, 2, 2, 40]
    assert list(map(len, notices)) == [1, 1, 0]


async def test_a_limit_that_is_known_takes_no_request(tmp_path):
    async with ferrule.connect(many(tmp_path, 129), provider="openai-chat", model="m", api_key=KEY) as session:
        agent = backend(session).agent
        with pytest.raises(TooManyToolsError, match="takes 128"):
            agent.provider.body(Request("", [], agent.toolset()))


async def test_a_request_is_under_a_twentieth_of_the_size_at_500_tools(local_model, tmp_path):
    local_model.script += [Say("ok"), Say(calls=[("search_tools", {"query": "table 7"})]), Say("ok")]
    async with ferrule.connect(many(tmp_path, 500), **local_model.options) as session:
        await session.run("go")
        await session.run("go", tool_search="always")
    whole, _, after_a_search = (len(json.dumps(body)) for body in local_model.requests)
    assert after_a_search < whole / 20


def test_the_cost_of_one_servers_tools(tmp_path):
    source = write(tmp_path / "mcp.json", many(tmp_path, 3))
    each, whole = (json.loads(cli("tools", source, "--tokens", "--json", *name).stdout) for name in (["s"], []))
    assert (len(each), sum(tool["estimated_tokens"] for tool in each)) == (3, whole["estimated_tokens"])
