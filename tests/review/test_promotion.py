"""The two refs move together, on the right token, or not at all."""

import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import ferrule
from ferrule._review.git import Repository
from ferrule.review import live_source, promote, review, rollback
from support import cli, governed, wait_until, write


def test_review_promote_and_rollback_at_the_command_line(repo):
    first, second = repo.release(), repo.commit(b=repo.server)
    assert cli("promote", repo.path, "HEAD").returncode == 3
    token = cli("review", repo.path, "HEAD").stdout.split()[-1]
    assert cli("promote", repo.path, "HEAD", "--token", token).stdout.startswith(f"live is now {second[:12]}")
    assert repo.refs() == {"live": second, "previous": first}
    assert cli("rollback", repo.path).returncode == 0
    assert repo.refs() == {"live": first, "previous": second}
    rollback(repo.path)
    assert repo.refs() == {"live": second, "previous": first}


def test_a_missing_stale_or_foreign_token_moves_neither_ref(repo):
    repo.release()
    proposal = repo.commit(b=repo.server)
    stale = review(repo.path, proposal).token
    # The same changes to authority, in a revision with other content.
    other = repo.commit({"agent/SOUL.md": "Other."})
    repo.release(b=None, c=repo.server)
    before, right = repo.refs(), review(repo.path, proposal).token
    for token in (None, "", stale, review(repo.path, other).token, right.upper(), right[:-1], right.split(":")[1]):
        with pytest.raises(ferrule.DeniedError, match="was not promoted"):
            promote(repo.path, proposal, token)
        assert repo.refs() == before
    promote(repo.path, proposal, right)
    with pytest.raises(ferrule.DeniedError, match="already live"):
        promote(repo.path, proposal, right)
    assert not promote(repo.path, proposal).moved
    assert repo.refs() == {"live": proposal, "previous": before["live"]}


def test_an_empty_diff_needs_no_token_and_the_first_promotion_has_no_way_back(new_repo):
    repo = new_repo("--object-format=sha256")
    first = repo.release()
    with pytest.raises(ferrule.UsageError, match="nothing to go back to"):
        rollback(repo.path)
    second = repo.commit({"agent/SOUL.md": "Be brief."})
    promote(repo.path, second)
    assert repo.refs() == {"live": second, "previous": first}
    assert (live_source(repo.path) / "agent/SOUL.md").read_text() == "Be brief."


@pytest.mark.parametrize("first_ever", [True, False])
def test_of_two_racing_promotions_one_wins(repo, monkeypatch, first_ever):
    old = {} if first_ever else {"previous": repo.release()}
    commits = [repo.commit(b=repo.server), repo.commit(c=repo.server)]
    tokens = [review(repo.path, commit).token for commit in commits]
    # Both have passed every check before either moves a ref.
    both_ready, move = threading.Barrier(2, timeout=60), Repository.move
    monkeypatch.setattr(Repository, "move", lambda *args: (both_ready.wait(), move(*args)))
    with ThreadPoolExecutor() as pool:
        attempts = [pool.submit(promote, repo.path, *pair) for pair in zip(commits, tokens, strict=True)]
    (winner,) = [attempt.result().live for attempt in attempts if not attempt.exception()]
    assert any("review again" in str(attempt.exception()) for attempt in attempts)
    assert repo.refs() == old | {"live": winner}


# What stands in for `git update-ref`: it kills ferrule's whole process group, and passes on some of the transaction.
KILLS = {
    "before Git starts": ("kill -9 -$PPID", False),
    "with half of it sent": ('head -n 2 | {{ kill -9 -$PPID; {git} "$@"; }}', False),
    "with all but the commit sent": ('head -n 3 | {{ kill -9 -$PPID; {git} "$@"; }}', False),
    "with all of it sent": ('sent=$(cat); kill -9 -$PPID; echo "$sent" | {git} "$@"', True),
}


@pytest.mark.parametrize(("script", "completes"), KILLS.values(), ids=KILLS)
def test_a_kill_in_mid_promotion_leaves_both_refs_old_or_both_new(repo, tmp_path, script, completes):
    oldest, old, new = repo.release(), repo.release({"x.txt": ""}), repo.commit(b=repo.server)
    git, done, token = shutil.which("git"), tmp_path / "done", review(repo.path, new).token
    body = f'case "$*" in *update-ref*) {script.format(git=git)}; touch "{done}";; *) exec {git} "$@";; esac'
    write(tmp_path / "bin/git", f"#!/bin/sh\n{body}\n").chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    command = [sys.executable, "-m", "ferrule", "promote", repo.path, new, "--token", token]
    assert subprocess.run(command, env=env, start_new_session=True, timeout=60).returncode == -9
    wait_until(done.exists)
    if not completes:
        assert repo.refs() == {"live": old, "previous": oldest}
        promote(repo.path, new, token)
    assert repo.refs() == {"live": new, "previous": old}


@pytest.mark.parametrize("has_older", [True, False])
def test_rollback_still_goes_back_after_git_died_between_the_two_refs(repo, has_older):
    older = repo.release() if has_older else None
    live = repo.release({"x.txt": ""})
    # What a kill at Git's second rename leaves, once its lock file is removed.
    repo.git("update-ref", "--create-reflog", "refs/ferrule/previous", live)
    if has_older:
        rollback(repo.path)
        assert repo.refs() == {"live": older, "previous": live}
    else:
        with pytest.raises(ferrule.UsageError, match="nothing to go back to"):
            rollback(repo.path)


def test_each_agent_in_a_repository_has_its_own_refs(repo):
    names = {"bots": "bots", "bots/live": "bots/%6Cive", "é v1.lock": "%C3%A9%20v1%2Elock"}
    for name in names:
        governed(repo.path / name, a=repo.server)
    commit = repo.commit()
    tokens = {name: review(repo.path / name, commit).token for name in names}
    assert len(set(tokens.values())) == 3
    for name, token in tokens.items():
        promote(repo.path / name / "agent.yaml", commit, token)
    assert repo.refs() == {f"agents/{ref}/live": commit for ref in names.values()}
    assert review(repo.path / "bots", repo.commit(b=repo.server)).token is None


def test_no_hook_or_filter_runs_and_the_working_tree_and_index_stay_untouched(repo, tmp_path):
    first = repo.commit({".gitattributes": "* filter=f diff=f export-ignore"})
    second = repo.commit(b=repo.server)
    write(repo.path / "agent.yaml", "half an edit: [")
    repo.git("add", "agent.yaml")
    spy = write(tmp_path / "spy", f"#!/bin/sh\ntouch {tmp_path / 'ran'}\n")
    spy.chmod(0o755)
    for hook in ("reference-transaction", "post-checkout", "post-index-change"):
        shutil.copy(spy, repo.path / ".git/hooks" / hook)
    for key in ("filter.f.smudge", "filter.f.clean", "diff.f.textconv", "core.fsmonitor"):
        repo.git("config", key, str(spy))

    def snapshot():
        ours = (repo.path / ".git" / name for name in ("refs/ferrule", "logs/refs/ferrule"))
        skipped = {path for folder in ours for path in folder.rglob("*")}
        return {path: path.stat().st_ctime_ns for path in set(repo.path.rglob("*")) - skipped if path.is_file()}

    before = snapshot()
    for commit in (first, second):
        promote(repo.path, commit, review(repo.path, commit).token)
    rollback(repo.path)
    assert (live_source(repo.path) / "server.py").is_file()
    assert (snapshot(), (tmp_path / "ran").exists()) == (before, False)


def test_a_tag_cannot_pose_as_the_live_ref(repo):
    commit = repo.commit()
    repo.git("tag", "refs/ferrule/live")
    assert review(repo.path, commit).live is None
