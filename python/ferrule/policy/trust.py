"""Stored connect approvals. A record binds one exact declaration, and pins the tools that its server then had."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any

from ferrule.declarations import ServerSpec
from ferrule.errors import DeclarationError, Problem
from ferrule.policy.authority import Terms
from ferrule.policy.launch import Launch, Preview
from ferrule.policy.options import HostOptions

VERSION = 1


class Trust:
    """One declaration, as it stands now, against its record."""

    def __init__(self, options: HostOptions, root: Path, spec: ServerSpec, terms: Terms, preview: Preview) -> None:
        self._root, self._spec, self._terms, self._preview = root, spec, terms, preview
        self._files = files_run(root, preview)
        self._trusted = False
        name = hashlib.sha256(os.fsencode(f"{spec.path}\0{spec.id}")).hexdigest()
        self._path = options.home / "trust" / f"{name}.json"

    @property
    def files_digest(self) -> str:
        """Differs when a file that the command runs does."""
        return repr(self._files)

    def covers(self, launch: Launch | None) -> bool:
        """Whether exactly this was trusted. `launch` is given where a variable decides what runs."""
        self._trusted = self._record is not None and not self.changes(launch)
        return self._trusted

    def changes(self, launch: Launch | None) -> tuple[str, ...]:
        """How it differs from the record, without secrets."""
        if self._record is None:
            return ()
        then, now = self._record["binding"], self._binding(launch)
        return tuple(key for key in now if now[key] != then.get(key))

    def edited_files(self) -> list[str]:
        """The files that the command runs, and that have changed since this object was made."""
        now = files_run(self._root, self._preview)
        return sorted(name for name in now.keys() | self._files.keys() if now.get(name) != self._files.get(name))

    def unpinned(self, definitions: Mapping[str, dict[str, Any]]) -> dict[str, str]:
        """If it was admitted on trust: each tool that is new or changed since, and how."""
        if not self._trusted or self._record is None:
            return {}
        return {name: "changed" for name, each in definitions.items() if self._record["tools"].get(name) != each}

    def remember(self, launch: Launch, definitions: Mapping[str, dict[str, Any]]) -> None:
        self._record = {"version": VERSION, "binding": self._binding(launch), "tools": dict(definitions)}
        self._path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        self._path.write_text(json.dumps(self._record))
        self._trusted = True

    @cached_property
    def _record(self) -> dict[str, Any] | None:
        if not os.path.exists(self._path):
            return None
        record: dict[str, Any] = json.loads(self._path.read_bytes())
        if record["version"] != VERSION:
            raise DeclarationError([Problem("written by a newer ferrule", self._path)])
        return record

    def _binding(self, launch: Launch | None) -> dict[str, Any]:
        declared = [str(getattr(self._spec, field.name)) for field in fields(self._spec) if field.compare]
        binding = {
            "declaration": hashlib.sha256(ascii(declared).encode()).hexdigest(),
            "summary": self._preview.summary,
            "files": self._files,
            "grants": list(self._terms.grants),
        }
        return binding | ({"resolved": launch.summary} if launch else {})


def files_run(root: Path, preview: Preview) -> dict[str, str]:
    """The digest of each file in the agent folder that the command or an argument names."""
    digests = {}
    for word in (preview.command, *preview.args) if preview.command else ():
        path = os.path.join(preview.cwd or "", word)
        if os.path.isfile(path) and (real := Path(os.path.realpath(path))).is_relative_to(root):
            digests[str(real.relative_to(root))] = hashlib.sha256(real.read_bytes()).hexdigest()
    return digests
