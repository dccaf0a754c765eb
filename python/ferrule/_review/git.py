"""One agent folder's history, read through Git's plumbing: no hook, filter or attribute has a say."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from ferrule._config import Source
from ferrule.errors import FerruleError, UsageError

_GIT = ("git", "--no-replace-objects", "-c", f"core.hooksPath={os.devnull}", "-c", "core.fsmonitor=false")
#: Set inside a hook, where they would point at the repository that is running it.
_REDIRECTIONS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_COMMON_DIR", "GIT_INDEX_FILE", "GIT_NAMESPACE", "GIT_PREFIX")
_CHUNK = 1 << 20


class Blob(NamedTuple):
    mode: str
    id: str
    size: int

    @property
    def is_symlink(self) -> bool:
        return self.mode == "120000"

    @property
    def is_executable(self) -> bool:
        return self.mode == "100755"


class Repository:
    def __init__(self, source: str | os.PathLike[str]) -> None:
        path = Source(source).path
        assert path is not None
        if not path.exists():
            raise UsageError(f"{source}: no such file or folder")
        #: The agent folder in the working tree.
        self.folder = path.resolve() if path.is_dir() else Source(path).survey()[0].root
        #: What was named, relative to that.
        self.named = Path() if path.is_dir() else (path.parent.resolve() / path.name).relative_to(self.folder)
        found = self._run("rev-parse", "--show-prefix")
        if found.returncode:
            raise UsageError(f"{self.folder} is not in a usable Git repository: {_error_text(found)}")
        self.prefix = os.fsdecode(found.stdout).removesuffix("\n").removesuffix("/")
        refs = "/".join(("refs/ferrule/agents", *map(_ref_part, self.prefix.split("/")))) if self.prefix else None
        self.live_ref, self.previous_ref = (f"{refs or 'refs/ferrule'}/{name}" for name in ("live", "previous"))

    def commit(self, revision: str) -> str:
        # In two steps, because a suffix would become part of a revision such as `:/message`.
        if commit := (found := self._object(revision)) and self._object(f"{found}^{{commit}}"):
            return commit
        raise UsageError(f"{revision!r} is not a commit in the repository of {self.folder}")

    def refs(self) -> tuple[str | None, str | None]:
        """The live commit and the previous one. Only these exact names count, never a tag or branch that mimics one."""
        listed = self._run("for-each-ref", "--format=%(refname) %(objectname)", self.live_ref, self.previous_ref)
        if listed.returncode or listed.stderr:
            raise FerruleError(f"git cannot read {self.live_ref}: {_error_text(listed)}")
        found = dict(line.split(" ") for line in os.fsdecode(listed.stdout).splitlines())
        return found.get(self.live_ref), found.get(self.previous_ref)

    def earlier(self, ref: str) -> list[str]:
        """The commits that a ref has pointed at, the latest first."""
        return self._run("rev-list", "--walk-reflogs", ref, "--").stdout.decode().split()

    def tree(self, commit: str) -> str:
        """The agent folder's content in a commit."""
        if tree := (found := self._object(f"{commit}:{self.prefix}")) and self._object(f"{found}^{{tree}}"):
            return tree
        raise UsageError(f"the commit {commit[:12]} has no folder {self.prefix}; commit the agent first")

    def blobs(self, tree: str) -> dict[str, Blob]:
        """Every file by its path. Submodules are left out."""
        listed = self._run("ls-tree", "--full-tree", "-r", "-l", "-z", tree)
        if listed.returncode:
            raise FerruleError(f"git cannot read the tree {tree}: {_error_text(listed)}")
        blobs = {}
        for line in os.fsdecode(listed.stdout).split("\0")[:-1]:
            about, _, name = line.partition("\t")
            mode, kind, blob, size = about.split()
            if kind == "blob":
                if not size.isdecimal():
                    raise FerruleError(f"the repository lacks the content of {name}; fetch it first")
                blobs[name] = Blob(mode, blob, int(size))
        return blobs

    def contents(self, blobs: Iterable[Blob]) -> Iterator[Iterator[bytes]]:
        """Each blob's bytes in pieces, which have to be used up before the next blob's."""
        command = [*_GIT, "cat-file", "--batch"]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=self.folder, env=_environment()
        ) as git:
            assert git.stdin is not None and git.stdout is not None
            output = git.stdout
            for blob in blobs:
                git.stdin.write(f"{blob.id}\n".encode())
                git.stdin.flush()
                if output.readline() != f"{blob.id} blob {blob.size}\n".encode():
                    raise FerruleError(f"git cannot read the object {blob.id}")
                yield (output.read(min(_CHUNK, left)) for left in range(blob.size, 0, -_CHUNK))
                if output.read(1) != b"\n":
                    raise FerruleError(f"git cannot read all of the object {blob.id}")

    def move(self, moves: Mapping[str, tuple[str | None, str | None]]) -> None:
        """Take each ref from its first commit to its second, or move none. None is no such ref."""
        absent = "0" * max(len(new or "") for _, new in moves.values())
        updates = [f"update {ref} {new or absent} {old or absent}" for ref, (old, new) in moves.items()]
        # Git drops a transaction whose input ends before `commit`, so our death cannot send half of one.
        script = "\n".join(("start", *updates, "commit", ""))
        moved = self._run("update-ref", "--no-deref", "--create-reflog", "-m", "ferrule", "--stdin", script=script)
        if moved.returncode:
            raise FerruleError(
                f"nothing moved; if another promotion got there first, review again: {_error_text(moved)}"
            )

    def _object(self, name: str) -> str | None:
        found = self._run("rev-parse", "--quiet", "--verify", "--end-of-options", name)
        text = found.stdout.decode().strip()
        return text if not found.returncode and text.isalnum() else None

    def _run(self, *args: str, script: str = "") -> subprocess.CompletedProcess[bytes]:
        try:
            # In a session of its own, so that a signal to our process group does not stop it between two refs.
            return subprocess.run(
                [*_GIT, *args],
                input=script.encode(),
                # A transaction's acknowledgements would kill Git with SIGPIPE, if we had died.
                stdout=subprocess.DEVNULL if script else subprocess.PIPE,
                stderr=subprocess.PIPE,
                cwd=self.folder,
                env=_environment(),
                start_new_session=True,
            )
        except OSError as error:
            raise UsageError(f"this needs Git, which cannot be run: {error.strerror}") from None


def _environment() -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in _REDIRECTIONS}
    return inherited | {"GIT_NO_LAZY_FETCH": "1", "GIT_OPTIONAL_LOCKS": "0"}


def _error_text(result: subprocess.CompletedProcess[bytes]) -> str:
    said = result.stderr.decode(errors="replace").strip().removeprefix("fatal: ")
    return said or f"git ended with status {result.returncode}"


def _ref_part(folder: str) -> str:
    """A folder's name as Git allows it in a ref, and never as one of the two names that end ours."""
    part = quote(os.fsencode(folder), safe="").replace(".", "%2E").replace("~", "%7E")
    return f"%{ord(part[0]):02X}{part[1:]}" if part.lower() in ("live", "previous") else part
