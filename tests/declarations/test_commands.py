"""`check`, `init`, `add` and `schema`, run as a user runs them."""

import json
import os
import sys
import tomllib

import jsonschema
import pytest
import yaml

from ferrule._config import Source
from support import ROOT, cli

CALC = str(ROOT / "examples/calc/server.py")


@pytest.fixture
def ferrule(tmp_path):
    def run(*args, status=0):
        env = os.environ | {"FERRULE_HOME": str(tmp_path / "home")}
        done = cli(*args, cwd=tmp_path, env=env)
        assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stderr
        return done.stdout + done.stderr

    return run


def snapshot(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def test_init_makes_an_agent_that_runs_and_grows(ferrule, tmp_path):
    ferrule("init", "new agent")
    assert "no problems" in ferrule("check", "new agent")
    assert "Hello, world!" in ferrule("run", "new agent", "hi", "--yes")
    manifest = tmp_path / "new agent/agent.yaml"
    before = manifest.read_text()
    ferrule("add", "new agent", "calc", "--", sys.executable, CALC)
    assert manifest.read_text() == before + "    mcp.connect:calc: true\n    mcp.call:calc: true\n"
    assert "42" in ferrule("call", "new agent", "calc__multiply", "a=6", "b=7", "--yes")


def test_init_overwrites_nothing(ferrule, folder):
    root = folder({"server.py": "mine"})
    assert "already has server.py" in ferrule("init", root, status=2)
    assert snapshot(root) == {root / "server.py": b"mine"}


def test_add_keeps_values_as_typed_and_the_manifest_as_saved(ferrule, folder):
    saved = "\ufeff# café\r\nslots: {mcp: servers}\r\ncapabilities:\r\n  defaults:\r\n    mcp.call:*: true\r\n".encode()
    root = folder({"agent.yaml": saved})
    ferrule("add", root, "a", "-e", "TOKEN", "-e", "N=010", "--", "npx", "-y", "@a/b", "no", "", "x: #y")
    ferrule("add", root, "b", "https://a.test/mcp", "-H", "Authorization: Bearer ${T}")
    a, b = Source(root).load().servers
    assert (a.path, a.args) == (root / "servers/a.yaml", ("-y", "@a/b", "no", "", "x: #y"))
    assert a.env == {"TOKEN": "${TOKEN}", "N": "010"}
    assert (b.transport, b.headers) == ("streamable_http", {"Authorization": "Bearer ${T}"})
    assert (root / "agent.yaml").read_bytes() == saved + b"    mcp.connect:a: true\r\n    mcp.connect:b: true\r\n"


def test_add_leaves_an_ungoverned_agent_ungoverned(ferrule, folder):
    root = folder({"connections/a.toml": 'kind = "mcp-stdio"\ncommand = "x"'})
    ferrule("add", root, "b", "--", "y")
    ferrule("add", root / "mcp.json", "c", "https://a.test")
    found = Source(root).load()
    assert ({spec.id for spec in found.servers}, found.manifest.path) == ({"a", "b", "c"}, None)


@pytest.mark.parametrize(
    ("args", "says"),
    [
        (["A", "x"], "already declared"),
        (["../b", "x"], "a server's name"),
        (["b", "ftp://a.test"], "http:// or https://"),
        (["off", "x"], "set to false"),
    ],
)
def test_a_refused_add_changes_nothing(ferrule, folder, args, says):
    root = folder({"agent/mcp/a.yaml": "command: x", "agent.yaml": "capabilities: {defaults: {mcp.call:off: false}}"})
    before = snapshot(root)
    assert says in ferrule("add", root, *args, status=2)
    assert snapshot(root) == before


def test_check_reports_every_problem_and_launches_nothing(ferrule, folder, tmp_path):
    marker = tmp_path / "launched"
    root = folder(
        {
            "agent.yaml": "capabilities: {defaults: [mcp.call:*, mcp.connect:a, mcp.connect:b, mcp.connect:ok]}",
            "agent/mcp/a.yaml": "command: no-such-npx\nenv: {K: '${NOT_SET}'}\nrsk: low",
            "agent/mcp/b.yaml": "transport: streamable_http\nurl: http://localhost:1/hunter2",
            "agent/mcp/off.yaml": "command: no-such-npx\nenabled: false",
            "agent/mcp/ok.yaml": json.dumps({"command": "${PYTHON}", "args": ["-c", f"open({str(marker)!r}, 'w')"]}),
            "connections/c.toml": 'kind = "mcp-stdio"\ncommand = "${PYTHON}"\ncwd = ".."',
            "tools/w.wasm": "",
            "tools/w.yaml": "read: data",
            "subagents/child/mcp.json": "{\n[",
        }
    )
    expected = [
        ("a.yaml:1", "command not found"),
        ("a.yaml:2", "NOT_SET"),
        ("a.yaml:3", "did you mean 'risk'"),
        ("b.yaml:2", "--allow-private"),
        ("c.toml:1", "mcp.connect:c"),
        ("c.toml:3", "--workspace"),
        ("w.wasm", "wasm.read:w"),
        ("w.wasm", "tool.call:<name>"),
        ("child", "agents.spawn:child"),
        ("mcp.json:2", "not valid JSON"),
    ]
    output = ferrule("check", root, status=2)
    for place, says in expected:
        assert any(f"{place}: " in line and says in line for line in output.splitlines()), (place, output)
    assert f"{len(expected)} problems" in output
    assert "hunter2" not in output
    assert not marker.exists()
    assert "no problems" in ferrule("check", root / "agent/mcp/b.yaml", "--allow-private", "localhost:1")


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        ("agent", yaml.safe_load((ROOT / "examples/governed/agent.yaml").read_text()), {"approval": {"x": 1}}),
        ("server", yaml.safe_load((ROOT / "examples/governed/agent/mcp/calc.yaml").read_text()), {"risk": "x"}),
        ("connection", tomllib.loads((ROOT / "examples/calc/connections/calc.toml").read_text()), {"url": "x"}),
        ("mcp", {"servers": {"a": {"command": "x", "other": 1}}}, {"servers": {"a": {"disabled": "true"}}}),
        ("config", {"allow_private": ["localhost"], "approval": {"default": "deny"}}, {"max_discovery": 0}),
    ],
)
def test_schemas(ferrule, kind, good, bad):
    printed = ferrule("schema", kind)
    saved = f"schemas/{kind}.schema.json"
    assert printed == (ROOT / saved).read_text(), f"run: ferrule schema {kind} > {saved}"
    jsonschema.validate(good, json.loads(printed))
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(bad, json.loads(printed))


@pytest.mark.parametrize(
    ("words", "says"),
    [
        ([".", "new", "npx -y pkg"], "without quotes"),
        ([".", "new", "localhost:8000/mcp"], "must start with http://"),
        ([".", "new", "docker", "run", "-e", "TOKEN", "image"], "put -- before the command"),
        (["agent/mcp", "new", "x"], "name the agent's folder"),
    ],
)
def test_add_writes_nothing_that_was_not_meant(ferrule, folder, words, says):
    root = folder({"agent.yaml": "capabilities: {}", "agent/mcp/old.yaml": "command: x"})
    before = snapshot(root)
    assert says in ferrule("add", root / words[0], *words[1:], status=2)
    assert snapshot(root) == before


@pytest.mark.parametrize("command", ["check", "tools"])
def test_a_folder_without_servers_says_why(ferrule, folder, command):
    root = folder({".vscode/mcp.json": '{"servers": {"a": {"command": "x", "disabled": true}}}'})
    assert "has to be named itself" in ferrule(command, root)
    assert "a is disabled" in ferrule(command, root / ".vscode/mcp.json")
