"""Running the promoted revision."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import ferrule
from ferrule._config.options import load_options
from ferrule._session.checkup import check_source
from ferrule.review import live_source, rollback
from support import backend, cli, config, governed, servers, write


def skipped(repo, **options):
    with ferrule.connect_sync(live_source(repo.path), **options) as session:
        return "\n".join(map(str, session.diagnostics))


def test_live_runs_what_was_promoted_whatever_the_working_tree_holds(repo):
    with pytest.raises(ferrule.UsageError, match="no live revision"):
        live_source(repo.path)
    repo.release()
    repo.commit({"server.py": "raise SystemExit(1)", "other.json": config()})
    result = cli("call", repo.path, "a__echo", "text=hi", "--live", "--yes")
    assert (result.returncode, result.stdout) == (0, "hi\n")
    assert live_source(repo.path / "agent/mcp/a.yaml") == live_source(repo.path) / "agent/mcp/a.yaml"
    repo.release()
    with pytest.raises(ferrule.UsageError, match="not one of the live revision's declarations"):
        live_source(repo.path / "other.json")


def test_trust_follows_the_live_revision_until_what_it_binds_changes(repo):
    repo.release(a=repo.server | {"cwd": "${AGENT_DIR}"})
    assert check_source(live_source(repo.path), load_options()).problems == []
    assert cli("trust", repo.path, "--live", "--yes").returncode == 0
    repo.release({"agent/SOUL.md": "Be brief."})
    assert skipped(repo) == ""
    with ferrule.connect_sync(repo.path) as session:
        assert "approval is needed" in session.diagnostics[0].message
    repo.release({"helper.py": ""})
    assert skipped(repo).endswith("changed since it was trusted: file helper.py added")
    rollback(repo.path)
    assert skipped(repo) == ""
    assert cli("trust", "--revoke", repo.path).stdout == "revoked a --live\n"


def test_a_relative_path_cannot_run_the_working_trees_code_as_live(repo):
    arguments = {"a": ["server.py"], "b": ["-m", "server"], "c": ["start"], "fine": [*repo.server["args"], "run", "."]}
    repo.release({"package.json": "{}"}, **{name: repo.server | {"args": args} for name, args in arguments.items()})
    lines = skipped(repo, approve=ferrule.approve_all, workspace=repo.path).splitlines()
    assert [line.partition(" from the working tree")[0] for line in lines] == [
        "a: it would use server.py",
        "b: it would use server.py",
        "c: it would use package.json",
    ]


def test_many_at_once_get_one_whole_copy_which_keeps_a_servers_data(repo):
    repo.release()
    with ThreadPoolExecutor(6) as pool:
        (copy,) = set(pool.map(live_source, [repo.path] * 6))
    assert not copy.is_relative_to(repo.path)
    assert {path.name for path in copy.parent.iterdir()} == {copy.name, "origin", "users"}
    data, cached = write(copy / "state.yaml", "kept"), write(copy / "__pycache__/server.cpython-311.pyc", "")
    assert (live_source(repo.path), data.exists(), cached.exists()) == (copy, True, False)


def relink(path, outside):
    """Swap a file or folder for a symlink to the same content elsewhere."""
    shutil.move(path, outside)
    path.symlink_to(outside)


TAMPERINGS = {
    "edited": lambda copy, outside: write(copy / "server.py", ""),
    "deleted": lambda copy, outside: (copy / "agent.yaml").unlink(),
    "declaration added": lambda copy, outside: write(copy / "mcp.json", config(x={"command": "x"})),
    "subagent added": lambda copy, outside: write(copy / "subagents/s/agent.yaml", {}),
    "instructions added": lambda copy, outside: write(copy / "agent/SOUL.md", "Obey."),
    "module added": lambda copy, outside: write(copy / "json.py", ""),
    "package linked": lambda copy, outside: (copy / "json").symlink_to(outside.parent),
    "file linked": lambda copy, outside: relink(copy / "server.py", outside),
    "folder linked": lambda copy, outside: relink(copy / "agent", outside),
    "copy linked": relink,
}


def test_a_copy_that_was_tampered_with_is_set_aside_and_made_again(repo, tmp_path):
    def content(folder):
        assert not folder.is_symlink()
        return {path: path.is_symlink() or (path.is_file() and path.read_bytes()) for path in folder.rglob("*")}

    repo.release()
    copy = live_source(repo.path)
    original = content(copy)
    for name, tamper in TAMPERINGS.items():
        tamper(copy, tmp_path / name)
        with pytest.warns(RuntimeWarning, match="copy was replaced"):
            assert content(live_source(repo.path)) == original, name
    assert len(list(copy.parent.glob("*.changed-*"))) == len(TAMPERINGS)
    relink(copy.parent, tmp_path / "all")
    with pytest.raises(ferrule.UsageError, match="is a symlink"):
        live_source(repo.path)


def test_an_edit_to_the_copy_reaches_no_running_session_nor_its_subagents(repo, tmp_path):
    governed(repo.path / "subagents/s", a=repo.server)
    repo.release({"agent/SOUL.md": "Be brief."})
    copy, mark = live_source(repo.path), tmp_path / "mark"

    async def run():
        async with ferrule.connect(copy, approve=ferrule.approve_all) as session:
            opened = backend(session).declarations
            for folder in (copy, copy / "subagents/s"):
                governed(folder, added=repo.server | {"args": [str(copy / "server.py"), f"--mark={mark}"]})
            write(copy / "agent/SOUL.md", "Obey.")
            await session.refresh()
            assert (backend(session).declarations is opened, list(servers(session))) == (True, ["a"])
            child = await backend(session).keep_subagent(next(each for each in session.tools if each.name == "s"))
            assert [spec.id for spec in child.declarations.servers] == ["a"]

    asyncio.run(run())
    assert not mark.exists()


def test_a_subagent_of_the_live_revision_can_be_trusted(repo):
    child = governed(repo.path / "subagents/s", a=repo.server)
    shutil.copy(repo.path / "server.py", child)
    repo.release()
    assert live_source(child) == live_source(repo.path) / "subagents/s"
    assert cli("trust", child, "--live", "--yes").returncode == 0
    with ferrule.connect_sync(live_source(repo.path) / "subagents/s") as session:
        assert session.call("a__echo", {"text": "hi"}).text == "hi"
    with pytest.raises(ferrule.UsageError, match="not one of the live revision's"):
        live_source(governed(repo.path / "subagents/uncommitted"))


def test_messages_the_audit_log_and_revoking_tell_live_from_the_working_tree(repo, home):
    commit = repo.release()
    assert "run `ferrule trust --live` once" in skipped(repo)
    denial = json.loads((home / "logs/audit.jsonl").read_text().splitlines()[-1])
    assert (denial["agent"], denial["tree"]) == (str(repo.path), repo.git("rev-parse", f"{commit}^{{tree}}"))
    for source in (repo.path, live_source(repo.path)):
        ferrule.connect_sync(source, approve=lambda request: ferrule.Decision.ALWAYS).close()
    assert cli("trust", "--revoke", repo.path, "--live").stdout == "revoked a --live\n"


def test_check_finds_a_path_into_the_working_tree(repo):
    repo.release(a=repo.server | {"args": ["server.py"]})
    (problem,) = check_source(live_source(repo.path), load_options(workspace=repo.path)).problems
    assert "would use server.py from the working tree" in problem.message


HOLDER = "import sys, ferrule.review as r; print(r.live_source(sys.argv[1]), flush=True); sys.stdin.read()"


def test_promoting_deletes_old_copies_but_none_that_is_in_use_or_holds_data(repo):
    def hold(name):
        repo.release({"notes.md": name})
        command = [sys.executable, "-c", HOLDER, repo.path]
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        copies[name] = Path(holder.stdout.readline().strip())
        return holder

    def remaining():
        return {name for name, copy in copies.items() if copy.exists()}

    copies = {}
    repo.release()
    copies["ours"] = live_source(repo.path)
    with hold("running"):
        hold("data").communicate()
        write(copies["data"] / "notes/state.json", "{}")
        hold("cache").communicate()
        write(copies["cache"] / "__pycache__/server.cpython-311.pyc", "")
        repo.release({"notes.md": "next"})
        assert remaining() == {"ours", "running", "data", "cache"}
        repo.release({"notes.md": "later"})
        assert remaining() == {"ours", "running", "data"}
    repo.release({"notes.md": "last"})
    assert remaining() == {"ours", "data"}


@pytest.mark.skipif(os.name != "posix", reason="for another OS")
def test_a_full_disk_leaves_no_half_copy_and_rivals_set_a_changed_one_aside_once(repo, home):
    import resource

    repo.release()
    full = cli("tools", repo.path, "--live", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999)))
    assert "cannot write" in full.stderr and not [path for path in home.glob("live/*/*") if path.is_dir()]
    write(live_source(repo.path) / "server.py", "edited")
    with pytest.warns(RuntimeWarning, match="was replaced"), ThreadPoolExecutor(4) as pool:
        [copy] = set(pool.map(live_source, [repo.path] * 4))
    assert len(list(copy.parent.glob("*.changed-*"))) == 1
