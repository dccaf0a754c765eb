import os
import subprocess
import sys

import pytest

from ferrule._config import ApprovalBlock, ModelSpec, Source
from ferrule._config.manifest import is_granted
from ferrule._support import stamps
from ferrule.errors import DeclarationError, UsageError

SERVER = "command: x\n"
CONNECTION = 'kind = "mcp-stdio"\ncommand = "x"\n'
unix = pytest.mark.skipif(os.name == "nt", reason="needs symlinks and named pipes")


def test_a_folder_with_everything(load):
    found = load(
        {
            "agent/SOUL.md": "Be brief.\n",
            "agent/mcp/b.YML": SERVER,
            "agent/mcp/a.v2.yaml": SERVER,
            "agent/mcp/._a.yaml": b"\0\5\26\7",
            "agent/mcp/nested/z.yaml": SERVER,
            "connections/c.toml": CONNECTION,
            "mcp.json": '{"mcpServers": {"e": {"command": "x"}}}',
            ".mcp.json": '{"servers": {"d": {"command": "x"}}, "inputs": [{"id": "key", "description": "Key?"}]}',
            "tools/add.wasm": b"\0asm",
            "subagents/helper/agent.yaml": "",
            "subagents/README.md": "",
        }
    )
    assert [spec.id for spec in found.servers] == ["a.v2", "b", "c", "d", "e"]
    assert (found.instructions, found.inputs, found.manifest.governed) == ("Be brief.", {"key": "Key?"}, False)
    assert (found.wasm, found.subagents) == ((found.root / "tools/add.wasm",), (found.root / "subagents/helper",))


def test_a_demiurge_manifest(load):
    text = """
    schema_version: 1
    agent: {id: assistant, summary: Helps.}
    runtime: {surface_root: core, max_model_steps: 12, workspace: null}
    model: {provider: auto, model_name: m, model_options: {temperature: 0.5, n: 2, stop: [x, "1"], stream: no}}
    ui: {tool_display: null}
    channels: {telegram: {enabled: false}}
    slots: {soul: me.md, input: core/input, tools: core/tools, skills: core/skills, mcp: null}
    tools: {toolsets: [coding], metadata: {}}
    approval: {default: null, tools: {}, capabilities: {}, risks: {high: deny}}
    capabilities:
      slots: {}
      defaults:
        fs.read: {scope: workspace}
        mcp.call:*:
        mcp.connect:a: true
        mcp.connect:b: false
        mcp.connect:c: no
    dependencies: {mode: host_shared}
    """
    found = load({"agent.yaml": text, "me.md": "One.", "core/SOUL.md": "Two.", "core/mcp/a.yaml": SERVER})
    manifest = found.manifest
    assert (manifest.summary, manifest.max_steps, manifest.governed) == ("Helps.", 12, True)
    assert manifest.grants == {"fs.read", "mcp.call:*", "mcp.connect:a"}
    assert manifest.approval == ApprovalBlock(risks={"high": "deny"})
    assert manifest.model == ModelSpec(None, "m", {"temperature": 0.5, "n": 2, "stop": ["x", "1"], "stream": False})
    assert (found.instructions, found.servers[0].id) == ("One.\n\nTwo.", "a")


def test_slots_mcp_replaces_the_default_folder(load):
    found = load({"agent.yaml": "slots: {mcp: servers}", "servers/a.yaml": SERVER, "agent/mcp/b.yaml": SERVER})
    assert [spec.id for spec in found.servers] == ["a"]


@pytest.mark.parametrize(("text", "grants"), [("capabilities:", set()), ("capabilities: {defaults: [a:b]}", {"a:b"})])
def test_the_key_alone_makes_an_agent_governed(load, text, grants):
    manifest = load({"agent.yaml": text}).manifest
    assert (manifest.governed, manifest.grants) == (True, grants)


@pytest.mark.parametrize(
    ("grant", "covers"),
    [("mcp.call:docs", True), ("mcp.call:*", True), *[(g, False) for g in ("*", "mcp.*", "mcp.call:do*", "mcp.call")]],
)
def test_only_a_final_wildcard_counts(grant, covers):
    assert is_granted("mcp.call:docs", frozenset([grant])) is covers


def test_tool_metadata_only_tightens(load):
    text = """
    approval: {risks: {critical: deny}}
    tools:
      metadata:
        loose: {approval_policy: auto, risk: low}
        asks: {approval_policy: prompt}
        hidden: {enabled: false}
        risky: {risk: critical}
        special: {capability: not.granted}
    """
    tools = load({"agent.yaml": text}).manifest.tool_approval.tools
    assert tools == {"asks": "prompt", "hidden": "deny", "risky": "deny", "special": "deny"}


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("capabilites: {}", "did you mean 'capabilities'?"),
        ("agent: {id: a, capabilities: {}}", "belongs at the top"),
        ("default: deny", "belongs under approval"),
        ("\xa0\xa0default2: deny", "no-break spaces"),
        ("Approval: {default: deny}", "did you mean 'approval'?"),
        ("capabilities: {mcp.call:a: true}", "the keys here are defaults"),
        ('capabilities: {defaults: {a: "false"}}', "without quotes"),
        ("approval: {risks: {severe: deny}}", "low, medium, high or critical"),
        ("approval: {tools: {a: no}}", "auto, prompt or deny"),
        ("slots: {mcp: a/../../b}", "inside the agent folder"),
        ("slots: {soul: /etc/hostname}", "inside the agent folder"),
        ("model: {fake_script: ../script.json}", "inside the agent folder"),
        ("model: {base_url: http://a.test}", "unknown key"),
    ],
)
def test_manifest_mistakes(problems, text, says):
    (problem,) = problems({"agent.yaml": text})
    assert problem.startswith("agent.yaml:1: ")
    assert says in problem


def test_every_problem_is_reported_together(problems):
    found = problems({"agent.yaml": "[", "agent/mcp/a.yaml": "risk: x\nenv: 1", "connections/b.toml": "="})
    assert [problem.split(": ")[0] for problem in found] == ["agent.yaml:1", "a.yaml:1", "a.yaml:2", "b.toml:1"]


@pytest.mark.parametrize(("second", "text"), [("connections/a.b.toml", CONNECTION), ("agent/mcp/a_b.yaml", SERVER)])
def test_a_clash_names_both_files(problems, second, text):
    (problem,) = problems({"agent/mcp/a.b.yaml": SERVER, second.replace("_", "-"): text})
    assert "a.b.yaml" in problem
    assert second.replace("_", "-").split("/")[-1] in problem


def test_a_lone_yaml_file_grants_itself(folder):
    root = folder({"docs.yaml": SERVER + "capability: docs.read"})
    found = Source(root / "docs.yaml").load()
    assert (found.root, found.implied_grants) == (root, {"mcp.connect:docs", "docs.read"})


@pytest.mark.parametrize("name", ["agent/mcp/a.yaml", "connections/b.toml"])
def test_a_file_belongs_to_its_agent_folder(folder, name):
    root = folder({"agent/mcp/a.yaml": SERVER, "connections/b.toml": CONNECTION})
    source = Source(root / name)
    assert source.load().root == root
    folder({"agent.yaml": "capabilities: {}"})
    assert source.changed()
    found = source.load()
    assert (found.manifest.governed, found.implied_grants, len(found.servers)) == (True, set(), 1)
    assert len(Source(root / "agent.yaml").load().servers) == 2


def test_what_is_no_source(folder):
    root = folder({"notes.txt": ""})
    with pytest.raises(DeclarationError, match="no such file or folder"):
        Source(root / "absent").load()
    with pytest.raises(DeclarationError, match="not a declaration"):
        Source(root / "notes.txt").load()
    with pytest.raises(UsageError):
        Source(None)


@unix
@pytest.mark.parametrize("link", ["agent/mcp/a.yaml", "agent/SOUL.md", "connections", "agent.yaml", "subagents/a"])
def test_symlinks_cannot_leave_the_folder(folder, problems, link):
    root = folder({})
    (root / link).parent.mkdir(parents=True, exist_ok=True)
    (root / link).symlink_to(root.parent)
    (problem,) = problems({})
    assert "leads out of the agent folder" in problem


@unix
def test_symlinks_inside_the_folder_and_to_it_are_followed(folder):
    root = folder({"shared.txt": SERVER, "agent/mcp/.keep": ""})
    (root / "agent/mcp/a.yaml").symlink_to(root / "shared.txt")
    (root.parent / "link").symlink_to(root)
    found = Source(root.parent / "link").load()
    assert (found.root, found.servers[0].id) == (root, "a")


@unix
def test_a_named_pipe_does_not_hang_the_load(folder, problems):
    os.mkfifo(folder({}) / "mcp.json")
    assert "not a regular file" in problems({})[0]


EDITS = {
    "same size": lambda root: (root / "agent/mcp/a.yaml").write_text("command: y\n"),
    "added": lambda root: (root / "agent/mcp/b.yaml").write_text(SERVER),
    "removed": lambda root: (root / "agent/mcp/a.yaml").unlink(),
    "manifest": lambda root: (root / "agent.yaml").write_text(""),
    "soul": lambda root: (root / "agent/SOUL.md").write_text("x"),
    "wasm": lambda root: (root / "tools/a.wasm").write_text("longer"),
    "wasm settings": lambda root: (root / "tools/a.yaml").write_text(""),
    "subagent": lambda root: (root / "subagents/a").mkdir(parents=True),
    "folder": lambda root: root.rename(root.with_name("gone")),
}


@pytest.mark.parametrize("edit", EDITS)
def test_changed(folder, edit):
    root = folder({"agent/mcp/a.yaml": SERVER, "tools/a.wasm": ""})
    source = Source(root)
    source.load()
    folder({"notes.txt": "", "agent/mcp/a.yaml": SERVER})
    assert not source.changed()
    EDITS[edit](root)
    assert source.changed()
    assert source.changed()


def test_changed_when_the_clock_did_not_tick(folder, monkeypatch):
    root = folder({"a.yaml": SERVER})
    stamp = stamps.stamp(str(root / "a.yaml"))
    monkeypatch.setattr(stamps, "stamp", lambda path: stamp)
    monkeypatch.setattr(stamps.time, "time_ns", lambda: stamp[3])
    source = Source(root / "a.yaml")
    source.load()
    folder({"a.yaml": "command: y\n"})
    assert source.changed()


def test_changed_after_a_failed_load(folder):
    source = Source(folder({"mcp.json": "{"}))
    with pytest.raises(DeclarationError):
        source.load()
    assert not source.changed()
    folder({"mcp.json": "{}"})
    assert source.changed()


def test_only_the_parsers_in_use_are_imported(folder):
    root = folder({"connections/a.toml": CONNECTION})
    code = f"""if True:
        import sys
        from ferrule._config import Source
        from ferrule._config.options import load_options
        load_options(home={str(root)!r}, max_discovery=2)
        Source({str(root)!r}).load()
        print(*sorted(sys.modules.keys() & {{"yaml", "pydantic", "dotenv", "tomllib"}}))
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["tomllib"]
