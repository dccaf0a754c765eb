"""Review, promote and roll back. Only two refs ever change, and always together."""

from __future__ import annotations

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from ferrule._config.options import HostOptions, OptionKeywords, load_options
from ferrule._config.snapshot import snapshots_folder
from ferrule._review.changes import Change, changes, read_revision
from ferrule._review.git import Repository
from ferrule._review.pruning import prune
from ferrule._support.audit import Identity, Reporter
from ferrule.errors import DeclarationError, DeniedError, UsageError

#: Part of every token, so that none outlives the rules under which its diff was made.
VERSION = 1


@dataclass(frozen=True, slots=True)
class Review:
    #: The two commits. Before the first promotion there is no live one.
    live: str | None
    revision: str
    changes: tuple[Change, ...]
    #: None where no authority changes.
    token: str | None
    #: The agent folder in the working tree.
    folder: Path


@dataclass(frozen=True, slots=True)
class Move:
    """Where the refs now stand."""

    live: str
    previous: str | None
    moved: bool = True


def review(source: str | os.PathLike[str], revision: str, **options: Unpack[OptionKeywords]) -> Review:
    """How `revision` changes the live revision's authority. `options` are host options."""
    repository = Repository(source)
    return _review(repository, repository.refs()[0], revision, load_options(**options))


def promote(
    source: str | os.PathLike[str], revision: str, token: str | None = None, **options: Unpack[OptionKeywords]
) -> Move:
    """Make `revision` the live one. Raises DeniedError unless `token` is the one that its review gives now."""
    repository, host = Repository(source), load_options(**options)
    live, previous = repository.refs()
    found = _review(repository, live, revision, host)
    if (token or None) != found.token:
        if not token:
            why = "it changes the agent's authority, so it needs --token from `ferrule review`"
        elif found.revision == live:
            why = "it is already live, and the token is spent"
        else:
            why = "the token is not for this revision against the one that is live now; run `ferrule review` again"
        error = DeniedError(f"{found.revision[:12]} was not promoted: {why}")
        Reporter(host.home, Identity(str(repository.folder)), None).report("denied", None, reason=error.message)
        raise error
    if found.revision == live:
        return Move(live, previous, moved=False)
    keep = [repository.tree(commit) for commit in (live, found.revision) if commit]
    move = _move(repository, live, previous, found.revision, host)
    prune(repository, snapshots_folder(host.home, repository.folder), keep)
    return move


def rollback(source: str | os.PathLike[str], **options: Unpack[OptionKeywords]) -> Move:
    """Swap the live revision and the previous one, which has been reviewed. A second rollback undoes the first."""
    repository = Repository(source)
    live, previous = repository.refs()
    target = previous
    if live and previous == live:
        # Git was killed between the two refs of a move, which overwrote `previous` and changed nothing else.
        target = next((commit for commit in repository.earlier(repository.previous_ref) if commit != live), None)
    if live is None or target is None:
        raise UsageError(f"there is nothing to go back to: {repository.previous_ref} is set by the second promotion")
    return _move(repository, live, previous, target, load_options(**options))


def _review(repository: Repository, live: str | None, revision: str, options: HostOptions) -> Review:
    commit = repository.commit(revision)
    old, new = live and repository.tree(live), repository.tree(commit)
    after, problems = read_revision(repository, new, options)
    if problems:
        raise DeclarationError(problems, server=f"revision {commit[:12]}")
    found = tuple(changes(read_revision(repository, old, options)[0] if old else {}, after))
    digest = hashlib.sha256(f"{VERSION} {repository.live_ref} {old} {new}".encode()).hexdigest()
    return Review(live, commit, found, f"mcp-review:{digest}" if found else None, repository.folder)


def _move(repository: Repository, live: str | None, previous: str | None, new: str, options: HostOptions) -> Move:
    # `previous` goes first: were Git itself to die in between, the old revision would still be live.
    repository.move({repository.previous_ref: (previous, live), repository.live_ref: (live, new)})
    Reporter(options.home, Identity(str(repository.folder)), None).report("promoted", None, live=new, previous=live)
    return Move(new, live)
