"""`ferrule call` starts only the server that it needs."""

import json

import pytest

import ferrule
from support import cli, config, write


def connection(folder, name, declaration):
    keys = "".join(f"{key} = {json.dumps(value)}\n" for key, value in declaration.items())
    write(folder / "connections" / f"{name}.toml", f'kind = "mcp-stdio"\n{keys}')


def test_a_prefix_names_the_server(a, b, tmp_path):
    write(tmp_path / "mcp.json", config(a=a.declaration, b=b.declaration, broken={"command": "no-such-program"}))
    connection(tmp_path, "plain", {"command": "no-such-program"})
    done = cli("call", tmp_path, "a__echo", "text=hi")
    assert (done.returncode, done.stdout, done.stderr, a.starts, b.starts) == (0, "hi\n", "", 1, 0)
    done = cli("call", tmp_path, "broken__echo")
    assert (done.returncode, "command not found" in done.stderr, a.starts, b.starts) == (1, True, 1, 0)


def test_without_a_prefix_the_last_listings_do(a, b, tmp_path):
    b.lists("other")
    connection(tmp_path, "a", a.declaration)
    connection(tmp_path, "b", b.declaration)
    for _ in range(3):
        assert cli("call", tmp_path, "other").stdout == "other\n"
    assert (a.starts, b.starts) == (1, 3)
    a.lists("gained")
    assert cli("call", tmp_path, "gained").stdout == "gained\n"


def test_a_connection_that_fails_is_fatal_only_if_the_tool_is_not_found(a, tmp_path):
    connection(tmp_path, "a", a.declaration)
    connection(tmp_path, "broken", {"command": "no-such-program"})
    assert cli("call", tmp_path, "echo", "text=hi").stdout == "hi\n"
    for arguments in (("call", tmp_path, "missing"), ("tools", tmp_path)):
        done = cli(*arguments)
        assert (done.returncode, "command not found" in done.stderr) == (1, True)


def test_a_name_without_its_prefix_still_gets_advice(a, tmp_path):
    done = cli("call", write(tmp_path / "mcp.json", config(a=a.declaration)), "echo")
    assert "did you mean a__echo?" in done.stderr


def test_a_clash_that_has_been_mended_is_gone(a, b, tmp_path):
    connection(tmp_path, "a", a.declaration)
    connection(tmp_path, "b", b.declaration)
    assert "both offer" in cli("call", tmp_path, "echo").stderr
    b.lists("other")
    assert cli("call", tmp_path, "echo", "text=hi").stdout == "hi\n"


def test_a_broken_connection_hides_no_tool_that_another_has_gained(a, b, tmp_path):
    b.lists("other")
    connection(tmp_path, "a", a.declaration)
    connection(tmp_path, "b", b.declaration)
    ferrule.connect_sync(tmp_path).close()
    write(tmp_path / "a.json", {"not": "a list"})
    b.lists("gained")
    with ferrule.connect_sync(tmp_path, lazy=True) as session:
        assert session.call("gained").text == "gained"
        with pytest.raises(ferrule.UnknownToolError, match="new to a, whose tools cannot be listed"):
            session.call("neither")
