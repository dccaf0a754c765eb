"""Trust records on disk: one private, versioned JSON file for each declaration."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from ferrule._config import Declarations, ServerSpec
from ferrule._config.redaction import shown_args, shown_command, shown_url
from ferrule._support import safe_files
from ferrule._support.secrets import HIDDEN
from ferrule._trust.facts import Fact, Facts
from ferrule.errors import DeclarationError, Problem, UsageError

VERSION = 1


@dataclass(frozen=True, kw_only=True)
class TrustRecord:
    """The exact part of each fact is a salted digest. The defaults stand for a damaged record, which covers nothing."""

    server: str = ""
    #: The agent folder and the declaration's file, as they are in the working tree.
    root: str = ""
    file: str = ""
    #: It is for the agent's snapshots.
    live: bool = False
    time: str = ""
    salt: str = ""
    declared: Facts = field(default_factory=dict)
    #: What became known only when variables were expanded.
    resolved: Facts = field(default_factory=dict)
    tools: Facts = field(default_factory=dict)
    #: Empty if the server had none, or if ferrule 0.1.0 made it.
    instructions: Facts = field(default_factory=dict)
    #: False if ferrule 0.1.0 made it, when an approval entry could name a tool only in full.
    binds_entries: bool = True

    @property
    def damaged(self) -> bool:
        return not self.salt

    def sealed(self, facts: Facts) -> Facts:
        """`facts` in the form in which this record holds them."""

        def digest(exact: str) -> str:
            return hashlib.sha256(f"{self.salt}{exact}".encode(errors="surrogatepass")).hexdigest()

        return {name: Fact(fact.shown, digest(fact.exact)) for name, fact in facts.items()}


class TrustStore:
    """The records of one agent folder's declarations. All of its snapshots share one set."""

    def __init__(self, home: Path, declarations: Declarations) -> None:
        self.root, self.snapshot = declarations.root, declarations.snapshot
        #: What a message tells the operator to run.
        self.command = "ferrule trust --live" if self.snapshot else "ferrule trust"
        self._folder = os.path.join(home, "trust")

    def path_of(self, spec: ServerSpec) -> str:
        # A dict has no path to tell it from another that uses the same id.
        place = spec.path or (self.root, shown_command(spec.command or ""), shown_args(spec.args))
        key = f"{self.portable(str(place))}\0{spec.id}\0{'' if spec.path else shown_url(spec.url or '')}"
        name = hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()
        return f"{self._folder}{os.sep}{'live-' if self.snapshot else ''}{name}.json"

    def has_record(self, spec: ServerSpec) -> bool:
        return os.path.exists(self.path_of(spec))

    def adopt(self, spec: ServerSpec) -> None:
        """Give a dict's record its present name. 0.1.0 hid fewer secrets, and so named some records otherwise."""
        if spec.path or HIDDEN not in "".join(shown_args(spec.args)) or os.path.exists(target := self.path_of(spec)):
            return
        runs = {"runs": Fact("", json.dumps([spec.command, *spec.args]))}
        for path, record in stored(Path(self._folder).parent):
            if record.binds_entries or (record.server, record.root, record.file) != (spec.id, str(self.root), ""):
                continue
            if record.declared.get("runs", runs["runs"]).exact == record.sealed(runs)["runs"].exact:
                with suppress(OSError):
                    path.rename(target)

    def portable(self, text: str) -> str:
        return self.snapshot.at_origin(text) if self.snapshot else text


def read(path: str | Path) -> TrustRecord | None:
    try:
        with open(path, "rb") as file:
            data = {"binds_entries": False, "instructions": {}} | json.load(file)
        if data["version"] > VERSION:
            raise DeclarationError([Problem("a newer ferrule wrote this record; upgrade, or delete it", Path(path))])
        return TrustRecord(
            **{each.name: _like(getattr(TrustRecord(), each.name), data[each.name]) for each in fields(TrustRecord)}
        )
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return TrustRecord()


def write(path: str, record: TrustRecord) -> None:
    """A reader, or a crash, finds the old record or the new one."""
    folder = Path(path).parent
    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        content = json.dumps({"version": VERSION, **asdict(record)}, indent=1)
        safe_files.replace(Path(path), content.encode(), private=True)
    except OSError as error:
        raise UsageError(f"cannot store trust in {folder}: {error.strerror}", server=record.server) from None


def stored(home: Path) -> Iterator[tuple[Path, TrustRecord]]:
    for path in sorted((home / "trust").glob("*.json")):
        if record := read(path):
            yield path, record


def _like(example: object, value: object) -> Any:
    if not isinstance(value, type(example)):
        raise TypeError
    if isinstance(value, dict):
        return {name: Fact(*map(str, pair)) for name, pair in value.items()}
    return value
