"""What an approval to connect is about, and how that compares with the approval that was stored."""

from __future__ import annotations

import hashlib
import json
import os
import stat
import time
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from ferrule.declarations import Declarations, ServerSpec
from ferrule.definitions import expanded
from ferrule.errors import UsageError
from ferrule.policy import trust_store
from ferrule.policy.authority import Authority
from ferrule.policy.code import files_run
from ferrule.policy.facts import Fact, Facts, differences, plain, server_facts
from ferrule.policy.launch import Launch, Preview
from ferrule.policy.options import HostOptions
from ferrule.policy.secrets import scrub, shown_url
from ferrule.policy.trust_store import Record, TrustStore
from ferrule.policy.variables import Expander, FullExpander

Definitions = Mapping[str, dict[str, Any]]

#: A larger file is known by its size and times, so that connecting stays quick.
_LARGEST_HASHED = 64 << 20
#: Within a tick of the coarsest file system's clock, a second edit may leave a file's times as they were.
_TICK_NS = 2_000_000_000
_MOST_CHANGES = 40
_DAMAGED = "its trust record is damaged"


class Trust:
    """One declaration, as it stood when this was made, against its record."""

    def __init__(
        self, store: TrustStore, declarations: Declarations, spec: ServerSpec, preview: Preview, options: HostOptions
    ) -> None:
        self._store, self._spec, self._preview, self._workspace = store, spec, preview, options.workspace
        self._path = store.path_of(spec)
        self.reload()
        #: Why it cannot be stored, if it cannot.
        self._obstacle: UsageError | None = None
        self._expand = Expander(store.root, options.workspace)
        self._cwd = preview.cwd
        self._files = self._code()
        # As if governed, so that a subagent's record holds whether it is opened alone or by its parent.
        terms = replace(Authority.from_files(declarations), governed=True).terms(spec)
        self.declared = server_facts(spec, terms) | self._whereabouts(preview, "") | self._files
        self.resolved: Facts = {}

    @property
    def is_stored(self) -> bool:
        return self._record is not None

    @property
    def is_outdated(self) -> bool:
        """Whether the record was replaced or revoked since it was read. Safe on any thread."""
        return self._stamp is not None and trust_store.stamp(self._path) != self._stamp

    def reload(self) -> None:
        self._stamp = trust_store.stamp(self._path)
        self._record = trust_store.read(self._path)

    def resolve(self, launch: Launch, inputs: Mapping[str, str]) -> None:
        """Note what the variables decided, and any file that was edited while the approver was thinking."""
        self._expand, self._cwd = FullExpander(self._store.root, self._workspace, inputs), launch.cwd
        self._files = self._code()
        self.resolved = {name: fact for name, fact in self._files.items() if self.declared.get(name) != fact}
        if self._preview.deferred:
            self.resolved |= self._whereabouts(launch, "real ")

    def covers(self, *, resolved: bool) -> bool:
        """Whether exactly this was trusted: the declaration, or also what it resolved to."""
        return self.is_stored and self._obstacle is None and not self.changes(resolved=resolved)

    def changes(self, *, resolved: bool) -> tuple[str, ...]:
        """How it differs from the record, without secrets."""
        if (record := self._record) is None:
            return ()
        if record.damaged:
            return (_DAMAGED,)
        then, now = record.declared, self.declared
        if resolved:
            then, now = then | record.resolved, now | self.resolved
        return tuple(_abridged([str(each) for each in differences(then, record.sealed(now))]))

    def edited_files(self) -> list[str]:
        """The files that the server runs, and that have changed since it was admitted."""
        return _abridged([each.name for each in differences(self._files, self._code())])

    def unpinned(self, definitions: Definitions) -> dict[str, str]:
        """Each tool that is new or changed since the record was made, and how. Only a new record lifts a pin."""
        if (record := self._record) is None:
            return {}
        if record.damaged:
            return dict.fromkeys(definitions, _DAMAGED)
        return {
            name: _tool_diff(record.tools.get(name), fact)
            for name, fact in record.sealed(_tool_facts(definitions)).items()
            if name not in record.tools or record.tools[name].exact != fact.exact
        }

    def remember(self, definitions: Definitions) -> None:
        if self._obstacle is not None:
            raise self._obstacle
        store, spec = self._store, self._spec
        record = Record(
            server=spec.id,
            root=store.portable(str(store.root)),
            file=store.portable(str(spec.path or "")),
            live=store.copy is not None,
            time=datetime.now(UTC).isoformat(timespec="seconds"),
            salt=os.urandom(16).hex(),
        )

        def kept(facts: Facts) -> Facts:
            return {name: Fact(scrub(shown), digest) for name, (shown, digest) in record.sealed(facts).items()}

        tools = kept(_tool_facts(definitions))
        record = replace(record, declared=kept(self.declared), resolved=kept(self.resolved), tools=tools)
        trust_store.write(self._path, record)
        self.reload()

    def _whereabouts(self, found: Preview | Launch, prefix: str) -> Facts:
        # A preview's command is still as written, which the declaration's facts show more carefully.
        if isinstance(found, Preview) and (found.deferred or not os.path.isabs(found.command or "")):
            return {}
        places = {"executable": found.command, "directory": found.cwd, "host": found.url and shown_url(found.url)}
        return {prefix + name: plain(self._store.portable(place)) for name, place in places.items() if place}

    def _code(self) -> Facts:
        if self._cwd is None:
            return {}
        root = self._store.root
        try:
            names = files_run(self._spec, root, self._cwd, self._expand, workspace=self._workspace)
        except UsageError as error:
            self._obstacle = UsageError(f"it cannot be trusted: {error}", server=self._spec.id)
            return {}
        return {f"file {name}": Fact("", _digest(f"{root}{os.sep}{name}")) for name in sorted(names)}


def _digest(path: str) -> str:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            return "not a file"
        stamp = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if status.st_size > _LARGEST_HASHED:
            return repr(stamp)
        settled = time.time_ns() - max(stamp[1:]) > _TICK_NS
        return _hashed_once(path, status.st_ino, stamp) if settled else _hashed(path)
    except OSError:
        return "unreadable"


def _hashed(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@lru_cache(maxsize=1 << 14)
def _hashed_once(path: str, *version: object) -> str:
    """Servers that share a folder share its code, and each checks it again before it starts."""
    return _hashed(path)


def _tool_facts(definitions: Definitions) -> Facts:
    """`_meta` reaches no model, and may differ on every run."""
    texts = {
        name: json.dumps({key: value for key, value in expanded(each).items() if key != "_meta"}, sort_keys=True)
        for name, each in definitions.items()
    }
    return {name: Fact(text, text) for name, text in texts.items()}


def _tool_diff(pinned: Fact | None, offered: Fact) -> str:
    """Never abridged: what is not shown could not be judged."""
    from difflib import unified_diff

    def lines(fact: Fact | None) -> list[str]:
        if fact is None:
            return []
        try:
            return json.dumps(json.loads(scrub(fact.shown)), indent=2, ensure_ascii=False).split("\n")[1:-1]
        except ValueError:  # scrubbing took a quote or a number with it
            return [scrub(fact.shown)]

    diff = list(unified_diff(lines(pinned), lines(offered), lineterm="", n=2))[2:]
    body = "".join(f"\n  {line}" for line in diff if not line.startswith("@@"))
    return ("it is new" if pinned is None else "it has changed") + body


def _abridged(lines: list[str]) -> list[str]:
    """A folder's files may change by the thousand. Everything else is always listed."""
    files = [line for line in lines if line.startswith("file ")]
    rest = [f"{len(files) - _MOST_CHANGES} more files"] if len(files) > _MOST_CHANGES else []
    return [line for line in lines if not line.startswith("file ")] + files[:_MOST_CHANGES] + rest
