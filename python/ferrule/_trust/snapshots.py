"""A promoted revision runs from a copy, `live/<agent>/<tree>/` in the home. Beside it is a note of where it is from."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path
from typing import NamedTuple

from ferrule._config import ServerSpec
from ferrule._config.options import HostOptions
from ferrule._config.variables import Expander
from ferrule._trust.code import paths_named, runs_project, within
from ferrule.errors import DeniedError

ORIGIN = "origin"


class Copy(NamedTuple):
    path: Path
    #: The agent folder in the working tree.
    origin: Path


def copies_folder(home: Path, origin: Path) -> Path:
    return home.resolve() / "live" / hashlib.sha256(os.fsencode(origin)).hexdigest()[:16]


def copy_holding(root: Path, home: Path) -> Copy | None:
    """The promoted revision that an agent folder is, or is a subagent of."""
    if "live" not in root.parts or not root.is_relative_to(copies := home.resolve() / "live"):
        return None
    parts = root.relative_to(copies).parts
    try:
        return Copy(copies / parts[0] / parts[1], Path(os.fsdecode((copies / parts[0] / ORIGIN).read_bytes())))
    except (OSError, IndexError):
        return None


def works_in_copy(spec: ServerSpec, root: Path, options: HostOptions) -> bool:
    """A promoted revision lies outside every workspace, yet may be its own servers' working directory."""
    if not spec.cwd or copy_holding(root, options.home) is None:
        return False
    cwd = Expander(root, options.workspace).path(spec.cwd)
    return "${" not in cwd and (options.workspace / cwd).resolve().is_relative_to(root)


def refuse_working_tree(spec: ServerSpec, copy: Copy, cwd: str, expand: Expander) -> None:
    """A relative path starts at the workspace, where it would find the unreviewed twin of a promoted file."""
    names, entry_points = set(paths_named(spec, copy.origin, cwd, expand)), ["", "__main__.py", "index.js"]
    if runs_project(spec) and not any(paths_named(spec, copy.path, cwd, expand)):
        names.update(within(copy.origin, cwd))
        entry_points += "package.json", "pyproject.toml"
    for path in sorted(Path(name, entry) for name in names for entry in entry_points):
        if os.path.isfile(copy.path / path):
            message = f"it would use {path} from the working tree, not from the promoted revision"
            raise DeniedError(f"{message}; start the path, or its cwd, with ${{AGENT_DIR}}", server=spec.id)
