"""Keeps the servers of a snapshot on the snapshot's own files."""

from __future__ import annotations

import os
from pathlib import Path

from ferrule._config import Declarations, ServerSpec
from ferrule._config.snapshot import Snapshot
from ferrule._config.variables import Expander
from ferrule._trust.code import paths_named, runs_project, within
from ferrule.errors import DeniedError


def works_in_snapshot(spec: ServerSpec, declarations: Declarations, workspace: Path) -> bool:
    """A snapshot lies outside every workspace, yet may be its own servers' working directory."""
    if not spec.cwd or declarations.snapshot is None:
        return False
    cwd = Expander(declarations.root, workspace).path(spec.cwd)
    return "${" not in cwd and (workspace / cwd).resolve().is_relative_to(declarations.root)


def refuse_origin(spec: ServerSpec, copy: Snapshot, cwd: str, expand: Expander) -> None:
    """A relative path starts at the workspace, where it would find the unreviewed original of a snapshot's file."""
    names, entry_points = set(paths_named(spec, copy.origin, cwd, expand)), ["", "__main__.py", "index.js"]
    if runs_project(spec) and not any(paths_named(spec, copy.path, cwd, expand)):
        names.update(within(copy.origin, cwd))
        entry_points += "package.json", "pyproject.toml"
    for path in sorted(Path(name, entry) for name in names for entry in entry_points):
        if os.path.isfile(copy.path / path):
            message = f"it would use {path} from the working tree, not from the promoted revision"
            raise DeniedError(f"{message}; start the path, or its cwd, with ${{AGENT_DIR}}", server=spec.id)
