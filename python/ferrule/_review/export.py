"""Writes a Git tree into an empty folder, and nowhere else, whatever the tree holds."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath

from ferrule._config import Declarations, Source
from ferrule._config.options import Limits
from ferrule._review.git import Blob, Repository
from ferrule.errors import DeclarationError, FerruleError, Problem


def export(repository: Repository, blobs: Mapping[str, Blob], root: Path, *, largest: int | None = None) -> None:
    """A file over `largest` bytes gets no content, only enough size for a reader to refuse it."""
    for name in blobs:
        if PurePath(name).anchor or any(part.lower() in ("..", ".git") for part in PurePath(name).parts):
            raise DeclarationError([Problem(f"the revision holds a file with the unsafe path {name!r}")])
    links = {name: blob for name, blob in blobs.items() if blob.is_symlink}
    files = {name: blob for name, blob in blobs.items() if not blob.is_symlink}
    wanted = [blob for blob in files.values() if largest is None or blob.size <= largest]
    contents = repository.contents([*wanted, *links.values()])
    try:
        # Folders first and symlinks last, so that nothing is ever written through a symlink.
        for name in blobs:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
        for name, blob in files.items():
            with open(root / name, "xb") as file:
                if largest is None or blob.size <= largest:
                    file.writelines(next(contents))
                else:
                    file.truncate(largest + 1)
            os.chmod(root / name, 0o755 if blob.is_executable else 0o644)
        for name, target in zip(links, contents, strict=True):
            os.symlink(os.fsdecode(b"".join(target)), root / name)
    except (OSError, ValueError) as error:
        raise FerruleError(f"cannot write the revision's {name}: {error}") from None
    for name in links:
        # By its text too: a way out and back in would lead elsewhere once the folder is renamed.
        steps = os.path.normpath(os.path.join(os.path.dirname(name), os.readlink(root / name)))
        if PurePath(steps).parts[:1] == ("..",) or not Path(os.path.realpath(root / name)).is_relative_to(root):
            raise DeclarationError([Problem("this symlink leads out of the agent folder; commit a copy", Path(name))])


def agents(root: Path, limits: Limits) -> Iterator[tuple[Declarations, list[Problem]]]:
    """The agent in `root` and every subagent below it, however deep: the operator may raise the limit later."""
    waiting, seen = [root], set()
    for folder in waiting:
        if (real := os.path.realpath(folder)) not in seen:
            seen.add(real)
            declarations, problems = Source(folder, max_bytes=limits.max_declaration_bytes).survey()
            waiting += declarations.subagents
            yield declarations, problems


def declaring_files(declarations: Declarations) -> set[Path]:
    paths = (declarations.manifest.path, *(spec.path for spec in declarations.servers))
    settings = (path.with_suffix(".yaml") for path in declarations.wasm)
    return {path for path in (*paths, *declarations.wasm, *settings) if path is not None and path.exists()}


def matches(path: Path, blob: Blob) -> bool:
    """Whether `path` still holds what `export` wrote."""
    digest = hashlib.new("sha1" if len(blob.id) == 40 else "sha256", b"blob %d\0" % blob.size)
    if blob.is_symlink and path.is_symlink():
        digest.update(os.fsencode(os.readlink(path)))
    elif not blob.is_symlink and os.path.realpath(path) == str(path) and path.is_file():
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    else:
        return False
    return digest.hexdigest() == blob.id
