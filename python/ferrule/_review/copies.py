"""The promoted revision as files that can be run: a copy in the home, checked against Git before each use."""

from __future__ import annotations

import os
import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Unpack

from ferrule._config.options import Limits, OptionKeywords, load_options
from ferrule._config.snapshot import ORIGIN, snapshots_folder
from ferrule._review.export import agents, declaring_files, export, matches
from ferrule._review.git import Blob, Repository
from ferrule._review.pruning import hold
from ferrule._support import safe_files
from ferrule._trust.code import all_code
from ferrule.errors import FerruleError, UsageError


def live_source(source: str | os.PathLike[str], **options: Unpack[OptionKeywords]) -> Path:
    """What to open in place of `source` to run its promoted revision. `options` are host options."""
    repository, host = Repository(source), load_options(**options)
    named = repository.named
    while (live := repository.refs()[0]) is None:
        # A subagent is promoted with its parent.
        if repository.folder.parent.name != "subagents" or "/" not in repository.prefix:
            raise UsageError(f"{source} has no live revision yet; run `ferrule review`, then `ferrule promote`")
        named = Path("subagents", repository.folder.name, named)
        repository = Repository(repository.folder.parent.parent)
    tree = repository.tree(live)
    copy = snapshots_folder(host.home, repository.folder) / tree
    try:
        host.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        for folder in (copy.parent.parent, copy.parent):
            folder.mkdir(mode=0o700, exist_ok=True)
            if folder.is_symlink():
                raise UsageError(f"{folder} is a symlink; remove it")
        hold(copy)
        _ensure_copy(repository, repository.blobs(tree), copy, host.limits)
    except OSError as error:
        raise FerruleError(f"cannot copy the live revision to {copy}: {error}") from None
    named = copy / named
    if not any(named == each.root or named in declaring_files(each) for each, _ in agents(copy, host.limits)):
        raise UsageError(f"{source} is not one of the live revision's declarations; name the agent's folder")
    return named


def _ensure_copy(repository: Repository, blobs: Mapping[str, Blob], copy: Path, limits: Limits) -> None:
    """A copy appears whole, by a rename. The lock keeps one process from setting aside what another has just made."""
    note, origin = copy.parent / ORIGIN, os.fsencode(repository.folder)
    if note.is_file() and note.read_bytes() == origin and not _difference(copy, blobs, limits):
        return
    with safe_files.locked(copy.parent):
        safe_files.replace(note, origin, private=True)
        if not (difference := _difference(copy, blobs, limits)):
            return
        with TemporaryDirectory(dir=copy.parent, prefix="draft-") as scratch:
            (draft := Path(scratch, "copy")).mkdir()
            export(repository, blobs, draft)
            if os.path.lexists(copy):
                # Kept, because it may hold a server's data.
                aside = copy.rename(f"{copy}.changed-{os.urandom(4).hex()}")
                message = f"the live revision's copy was replaced, because {difference}; the old one is {aside}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
            draft.rename(copy)
        if difference := _difference(copy, blobs, limits):
            raise FerruleError(f"a new copy of the live revision in {copy} already differs from it: {difference}")


def _difference(copy: Path, blobs: Mapping[str, Blob], limits: Limits) -> str | None:
    """How the copy differs from the revision. Data that a server has added is no difference."""
    try:
        if copy.is_symlink() or not copy.is_dir():
            return "it is not a folder"
        for name, blob in blobs.items():
            if not matches(copy / name, blob):
                return f"{name} was changed"
        for cache in {(copy / name).parent / "__pycache__" for name in blobs if name.endswith(".py")}:
            _clear_bytecode(cache, copy, blobs)
        used = {copy / name for name in all_code(copy)}
        for declarations, problems in agents(copy, limits):
            used |= declaring_files(declarations) | {each.path for each in problems if each.path}
            slots = declarations.manifest.slots
            souls = (slots.get("soul"), f"{slots.get('surface_root', 'agent')}/SOUL.md")
            used.update(declarations.root / soul for soul in souls if soul)
        # A symlink to a folder is not walked into, yet a module can be imported through it.
        for folder in {parent for name in blobs for parent in Path(name).parents}:
            if links := [each for each in (copy / folder).iterdir() if each.is_symlink()]:
                names = (each.relative_to(copy).as_posix() for each in links)
                if added := next((name for name in names if name not in blobs), None):
                    return f"the symlink {added} was added"
    except OSError as error:
        return f"it cannot be read ({error.strerror})"
    for path in filter(os.path.isfile, used):
        if (name := Path(os.path.relpath(os.path.realpath(path), copy)).as_posix()) not in blobs:
            return f"{name} was added"
    return None


def _clear_bytecode(cache: Path, copy: Path, blobs: Mapping[str, Blob]) -> None:
    """Python would run a cached module in place of the source that was just checked."""
    if cache.is_dir() and not any(each.relative_to(copy).as_posix() in blobs for each in cache.iterdir()):
        shutil.rmtree(cache, ignore_errors=True)
