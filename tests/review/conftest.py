import os
import shutil
import subprocess

import pytest

from ferrule.review import promote, review
from support import PUPPET, governed, write

SERVER = {"command": "${PYTHON}", "args": ["-S", "${AGENT_DIR}/server.py"], "approval_policy": "auto"}


class Repo:
    """A real Git repository with a governed agent at its root, not yet committed."""

    server = SERVER

    def __init__(self, path, *flags):
        self.path = governed(path, a=SERVER)
        shutil.copy(PUPPET, path / "server.py")
        self.git("init", "-q", *flags)

    def git(self, *args, input=None):
        done = subprocess.run(["git", *args], cwd=self.path, input=input, capture_output=True, text=True, check=True)
        return done.stdout.strip()

    def commit(self, files=None, **servers):
        """None deletes a file."""
        files = (files or {}) | {f"agent/mcp/{name}.yaml": content for name, content in servers.items()}
        for name, content in files.items():
            (self.path / name).unlink() if content is None else write(self.path / name, content)
        self.git("add", "-A")
        self.git("commit", "-q", "--allow-empty", "-m", "edit")
        return self.git("rev-parse", "HEAD")

    def release(self, files=None, source=None, **servers):
        commit, source = self.commit(files, **servers), source or self.path
        promote(source, commit, review(source, commit).token)
        return commit

    def refs(self):
        listed = self.git("for-each-ref", "--format=%(refname:lstrip=2) %(objectname)", "refs/ferrule")
        return dict(line.split() for line in listed.splitlines())


@pytest.fixture
def new_repo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{role}_NAME", "test")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "test@example.com")
    return lambda *flags: Repo(tmp_path / "my agent", *flags)


@pytest.fixture
def repo(new_repo):
    return new_repo()
