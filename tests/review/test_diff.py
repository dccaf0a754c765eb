"""What a review shows, and what it hides."""

import json
import re
import shlex
import uuid

import pytest
from click.testing import CliRunner

import ferrule
from ferrule._cli import main
from ferrule.review import review
from support import cli, config, write

GRANTS = {"capabilities": {"defaults": ["mcp.connect:*", "mcp.call:*"]}}
NPX = {"command": "npx", "args": ["-y", "@scope/server-files@1.2"]}
EDITS = {
    "yaml": ({"agent/mcp/b.yaml": NPX}, "+ server b (agent/mcp/b.yaml)\n    + runs: npx -y @scope/server-files@1.2"),
    "toml": ({"connections/t.toml": 'kind = "mcp-stdio"\ncommand = "uvx"'}, "+ server t (connections/t.toml)"),
    "json": ({".mcp.json": config(j={"url": "https://example.test/x"})}, "+ url: https://example.test\n"),
    "removed": ({"agent/mcp/a.yaml": None}, "- server a"),
    "grant": ({"agent.yaml": {"capabilities": {"defaults": ["mcp.connect:*", "x:y"]}}}, "+ grant x:y"),
    "ungoverned": ({"agent.yaml": {"agent": {"id": "x"}}}, "- governed: yes\n    + governed: no"),
    "no manifest": ({"agent.yaml": None}, "+ governed: no"),
    "approval": ({"agent.yaml": GRANTS | {"approval": {"risks": {"low": "deny"}}}}, "+ approval of risk low: deny"),
    "metadata": (
        {"agent.yaml": GRANTS | {"tools": {"metadata": {"t": {"enabled": False}}}}},
        "metadata of tool t: deny",
    ),
    "slot": ({"agent.yaml": GRANTS | {"slots": {"mcp": "other"}}, "other/b.yaml": NPX}, "+ slot mcp: other"),
    "wasm": ({"tools/w.wasm": "x", "tools/w.yaml": {"write": ["out"]}}, "+ content: 1 bytes\n    + writes: out"),
    "subagent": ({"subagents/s/mcp.json": config(j=NPX)}, "+ server j (subagents/s/mcp.json)"),
    "script": ({"server.py": "print()"}, "~ code server.py"),
    "sibling module": ({"lib/json.py": ""}, "+ code lib/json.py"),
    "committed package": ({"node_modules/x/index.js": ""}, "+ code node_modules/x/index.js"),
}


def shown(repo, revision, *flags):
    result = CliRunner().invoke(main, ["review", str(repo.path), revision, *flags], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_all_that_changes_authority_is_shown_and_needs_a_token(repo):
    live = repo.release()
    for name, (files, expected) in EDITS.items():
        text = shown(repo, repo.commit(files))
        assert expected in text, name
        assert re.search(r"\nmcp-review:[0-9a-f]{64}\n$", text), name
        repo.git("reset", "-q", "--hard", live)


def test_the_first_review_is_against_nothing(repo):
    result = cli("review", repo.path, repo.commit(), "--json")
    found = json.loads(result.stdout)
    assert found.keys() == {"token", "changes"}
    assert [(each["kind"], each["path"], each["change"]) for each in found["changes"]] == [
        ("agent", "agent.yaml", "added"),
        ("server", "agent/mcp/a.yaml", "added"),
        ("code", "server.py", "added"),
    ]
    assert {"name": "governed", "before": None, "after": "yes"} in found["changes"][0]["details"]


def test_instructions_data_and_comments_change_no_authority(repo):
    repo.release()
    commit = repo.commit({"agent/SOUL.md": "Be brief.", "notes.json": "{}"}, a="# why\n" + json.dumps(repo.server))
    assert json.loads(shown(repo, commit, "--json")) == {"token": None, "changes": []}


@pytest.mark.parametrize(
    "args",
    [["server.py"], ["-m", "server"], ["${SOMEWHERE}/server.py"], ["my agent/server.py"], ["@/server.py"]],
    ids=str,
)
def test_code_is_found_wherever_the_workspace_may_be(repo, args):
    repo.release(a=repo.server | {"args": [arg.replace("@", str(repo.path)) for arg in args]})
    assert "~ code server.py" in shown(repo, repo.commit({"server.py": ""}))


def test_dropping_an_ungoverned_servers_own_policy_is_shown(repo):
    repo.release({"agent.yaml": None, "mcp.json": config(j=NPX | {"approval_policy": "prompt"})})
    assert "- call policy: prompt\n    + call policy: auto" in shown(repo, repo.commit({"mcp.json": config(j=NPX)}))


def test_secrets_are_hidden_but_their_change_is_not(repo):
    def files(secret):
        args = [
            *NPX["args"],
            "--api-key",
            f"1{secret}",
            f"ghp_0{secret}",
            f"--token=2{secret}",
            f"postgres://u:3{secret}@db.test/x",
        ]
        remote = {"url": f"https://u:4{secret}@example.test/5{secret}?q=6{secret}", "headers": {"X-Any": f"7{secret}"}}
        remote["oauth"] = {"client_id": "me", "client_secret": f"8{secret}"}
        local = {"command": "npx", "args": args, "env": {"PLAIN": f"9{secret}", "B": f"${{VAR:-{secret}}}"}}
        return {"mcp.json": config(local=local, remote=remote), "server.py": f"KEY = '{secret}'"}

    old, new = uuid.uuid4().hex, uuid.uuid4().hex
    first = shown(repo, repo.commit(files(old)))
    repo.release()
    commit = repo.commit(files(new))
    text = first + shown(repo, commit) + shown(repo, commit, "--json") + repr(review(repo.path, commit))
    assert old not in text and new not in text
    assert "npx -y @scope/server-files@1.2 --api-key ***" in first and "env B: *** (reads VAR)" in first
    for name in ("runs", "env PLAIN", "env B", "url", "header X-Any", "oauth", "content"):
        assert f"~ {name}: " in text


def test_a_revision_cannot_forge_lines_or_drive_the_terminal(repo):
    trick = "x\n+ server fake\x1b[2K"
    manifest = {"capabilities": {"defaults": [trick]}}
    text = shown(
        repo, repo.commit({"agent.yaml": manifest, f"{trick}.py": ""}, b=NPX | {"args": [trick], "cwd": trick})
    )
    assert "\n+ server fake" not in text and "\x1b" not in text and text.count("server fake") == 4


def test_mistakes_are_named(repo, tmp_path):
    repo.commit({"other.json": config(j=NPX)})
    for source, revision, message in (
        (repo.path, "nope", "'nope' is not a commit"),
        (repo.path, "--all", "is not a commit"),
        (repo.path, "HEAD:server.py", "is not a commit"),
        (tmp_path, "HEAD", "not in a usable Git repository"),
        (tmp_path / "gone", "HEAD", "no such file"),
        (write(repo.path / "new/agent.yaml", "").parent, "HEAD", "commit the agent first"),
        (repo.path / "other.json", "HEAD", "not one of the folder's declarations"),
    ):
        with pytest.raises((ferrule.UsageError, ferrule.DeclarationError), match=message):
            review(source, revision)
    for content, message in (("comand: x", r": agent/mcp/b\.yaml:1: .*command"), ("#" * (2 << 20), "larger than")):
        with pytest.raises(ferrule.DeclarationError, match=message):
            review(repo.path, repo.commit(b=content))


def test_a_symlink_is_shown_and_may_not_lead_out(repo, tmp_path):
    link = repo.path / "link"
    link.symlink_to("server.py")
    assert "+ symlink link\n    + target: server.py" in shown(repo, repo.commit())
    for target in (tmp_path, "../my agent/server.py"):
        link.unlink()
        link.symlink_to(target)
        with pytest.raises(ferrule.DeclarationError, match="link: this symlink leads out"):
            review(repo.path, repo.commit())


def test_a_malformed_tree_writes_nothing_outside(repo, tmp_path):
    (tmp_path / "outside").mkdir()
    target = repo.git("hash-object", "-w", "--stdin", input=str(tmp_path / "outside"))
    inner = repo.git("mktree", input=f"100644 blob {target}\tplanted\n")
    for entries in (f"120000 blob {target}\tx\n040000 tree {inner}\tx\n", f"040000 tree {inner}\t..\n"):
        with pytest.raises(ferrule.FerruleError, match=r"cannot write|unsafe path"):
            review(repo.path, repo.git("commit-tree", "-m", "odd", repo.git("mktree", input=entries)))
    assert not list((tmp_path / "outside").iterdir())


def test_a_replacement_object_cannot_hide_a_change(repo):
    live = repo.release()
    commit = repo.commit(b=NPX)
    repo.git("replace", commit, live)
    assert "+ server b" in shown(repo, commit)


def test_the_command_that_a_review_prints_shows_the_code(repo):
    def advice(source):
        return CliRunner().invoke(main, ["review", str(source), "HEAD"]).stderr

    def code(source):
        command = shlex.split(re.search("Read the code with: (.*)", advice(source))[1])
        return repo.git(*command[1:])

    repo.commit({"helper.py": "first = 1", ".gitattributes": "*.py binary"})
    assert "+first = 1" in code(repo.path)
    repo.release()
    assert advice(repo.path).strip() == "It is live already. Edits count once they are committed."
    repo.commit({"helper.py": "second = 2"})
    assert "+second = 2" in code(repo.path / "agent/mcp/a.yaml")
