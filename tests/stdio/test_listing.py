"""Tool lists as servers really send them."""

import json
import re
import sys

import pytest

import ferrule
from support import PUPPET, config, puppet, until, write


def names(session):
    return [tool.name for tool in session.tools]


@pytest.fixture
def offering(start, tmp_path):
    return lambda tools, **options: start(f"--tools={write(tmp_path / 'tools.json', tools)}", **options)


@pytest.mark.parametrize(
    "pages",
    [
        {"first": [["a"], "2"], "2": [["b"], None]},
        {"first": [["a"], ""], "": [["b"], ""]},
        {"first": [["a"], "2"], "2": [["a", "b"], "3"], "3": [[], "2"]},
    ],
)
async def test_pages_are_followed_once_each(start, pages):
    assert names(await start(f"--pages={json.dumps(pages)}")) == ["p__a", "p__b"]


async def test_endless_pages_end(start):
    assert not (await start("--pages=endless")).diagnostics
    [diagnostic] = (await start("--pages=endless", "--per-page=500")).diagnostics
    assert "more than 10000 tools" in diagnostic.message


async def test_a_bad_tool_is_skipped_alone_with_its_reason(offering):
    schema = {"type": "object", "required": None, "properties": {"child": {"$ref": "#"}}}
    good = [{"name": "a", "inputSchema": schema, "description": None}, {"name": "b", "inputSchema": None}]
    session = await offering([None, {"name": 3}, {"name": "c", "inputSchema": "{}"}, *good])
    assert [(tool.name, tool.server, tool.description, tool.input_schema) for tool in session.tools] == [
        ("p__a", "p", "", schema),
        ("p__b", "p", "", {"type": "object", "properties": {}}),
    ]
    assert [diagnostic.tool for diagnostic in session.diagnostics] == ["#1", "#2", "c"]


async def test_awkward_names_get_safe_aliases_that_lead_back(offering):
    originals = ["files.read", "files-read", "files/read", "x" * 70, "x" * 71, "поиск"]
    session = await offering([{"name": name} for name in originals])
    assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) for name in names(session))
    assert [(await session.call(name)).text for name in names(session)] == originals


async def test_two_servers_may_offer_one_name_only_under_prefixes(tmp_path):
    async with ferrule.connect(config(a=puppet(), b=puppet())) as session:
        assert {"a__echo", "b__echo"} <= set(names(session))
    for name in "ab":
        declaration = f'kind = "mcp-stdio"\ncommand = "{sys.executable}"\nargs = ["{PUPPET}"]\ntools.allow = ["echo"]'
        write(tmp_path / "connections" / f"{name}.toml", declaration)
    with pytest.raises(ferrule.DeclarationError, match=r"a\.toml.*b\.toml.*echo"):
        await ferrule.connect(tmp_path)


async def test_one_filter_serves_listing_and_calling(start):
    session = await start(keys={"tools": {"include": ["a*", "echo"], "exclude": ["ask"]}})
    assert names(session) == ["p__echo", "p__arguments", "p__about"]
    with pytest.raises(ferrule.UnknownToolError):
        await session.call("p__ask")


@pytest.mark.parametrize("era", ["modern", "-32601"])
async def test_a_burst_of_list_changes_is_coalesced(start, about, era):
    session = await start(f"--discover={era}")
    await session.call("p__relist", {"definitions": [{"name": "fresh"}], "times": 500})
    await until(lambda: "p__fresh" in names(session))
    assert (await session.call("p__fresh")).text == "fresh"
    assert sum(message["method"] == "tools/list" for message in (await about(session))["received"]) < 50


async def test_pages_cannot_add_up_to_more_than_a_message(start):
    session = await start("--pages=endless", "--per-page=10", limits={"max_message_bytes": 10_000})
    assert "pages of tools add up to more than 10000 bytes" in session.diagnostics[0].message


async def test_a_change_announced_just_after_a_restart_is_followed(session, monkeypatch):
    # The pause after one listing spans the restart.
    monkeypatch.setattr("ferrule._servers.tool_list._RELIST_PAUSE", 1)
    await session.call("p__relist", {"definitions": [{"name": "before"}], "times": 1})
    await until(lambda: "p__before" in names(session))
    with pytest.raises(ferrule.ServerLostError):
        await session.call("p__crash")
    await session.call("p__relist", {"definitions": [{"name": "after"}], "times": 1})
    await until(lambda: "p__after" in names(session))
