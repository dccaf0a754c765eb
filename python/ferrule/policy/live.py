"""Where promoted revisions are copied to: `live/<agent>/<tree>/` in the home, beside a note of the agent's folder."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path
from typing import NamedTuple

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
