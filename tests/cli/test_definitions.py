"""`ferrule tools` with a name, and with --tokens."""

import json

import pytest

from support import cli, config, governed, puppet, write

SEARCH = {
    "name": "search",
    "description": "Searches.\nIn two lines.\x1b[2J",
    "inputSchema": {"type": "object", "$defs": {"unused": {"description": "word " * 1000}}},
    "outputSchema": {"type": "object", "required": ["hits"]},
    "annotations": {"readOnlyHint": True},
}
LONG = [{"name": name, "description": "word " * 200} for name in ("a", "b", "c")]


def listing(folder, name, tools):
    return puppet(f"--tools={write(folder / f'{name}.json', tools)}", f"--mark={folder / f'{name}.pid'}")


@pytest.fixture
def source(tmp_path):
    servers = config(small=listing(tmp_path, "small", [SEARCH]), large=listing(tmp_path, "large", LONG))
    return write(tmp_path / "mcp.json", servers)


def test_one_definition_is_whole_and_starts_only_its_server(source, tmp_path):
    assert json.loads(cli("tools", source, "small__search", "--json").stdout) == SEARCH | {"name": "small__search"}
    heading, description, rest = cli("tools", source, "small__search").stdout.split("\n\n")
    assert (heading, description) == ("small__search (from small)", "Searches.\nIn two lines.\\x1b[2J")
    assert json.loads(rest) == {key: SEARCH[key] for key in ("inputSchema", "outputSchema", "annotations")}
    assert not (tmp_path / "large.pid").exists()


def test_a_wrong_name_gets_advice(source):
    done = cli("tools", source, "search")
    assert (done.returncode, done.stdout) == (1, "")
    assert "did you mean small__search?" in done.stderr


def test_tokens_are_those_of_what_is_sent_largest_first(source):
    cost = json.loads(cli("tools", source, "--tokens", "--json").stdout)
    large, small = cost["servers"]
    assert [(each["server"], each["tools"]) for each in cost["servers"]] == [("large", 3), ("small", 1)]
    assert 500 < large["estimated_tokens"] < 800 and small["estimated_tokens"] < 60
    assert (cost["tools"], cost["estimated_tokens"]) == (4, large["estimated_tokens"] + small["estimated_tokens"])

    done = cli("tools", source, "--tokens")
    rows = [line.split() for line in done.stdout.splitlines()]
    assert rows[1] == ["large", "3", str(large["estimated_tokens"]), f"{large['share']:.0%}"]
    assert rows[3] == ["total", "4", str(cost["estimated_tokens"])]
    assert "estimate" in done.stderr


def test_a_tool_that_no_model_is_offered_costs_nothing(tmp_path):
    agent = governed(tmp_path / "agent", grants=["mcp.connect:*"], p=listing(tmp_path, "p", LONG))
    done = cli("tools", agent, "--tokens", "--yes")
    assert done.stdout.splitlines()[1].split() == ["total", "0", "0"]
    assert "not counted: 3 tools" in done.stderr
    assert "it is denied" in cli("tools", agent, "p__a", "--yes").stderr
