"""A snapshot is a fixed copy of an agent folder, in the home, that stands for the folder that it was made from.

It lies at `live/<agent>/<version>/`, beside a note of its origin. That is all that a session knows of it.
"""

from __future__ import annotations

import hashlib
import os
from pathlib import Path
from typing import NamedTuple

ORIGIN = "origin"


class Snapshot(NamedTuple):
    path: Path
    #: The agent folder that it stands for.
    origin: Path

    def at_origin(self, text: str) -> str:
        """`text` with this copy's place, which each new version changes, as the agent's own."""
        return text.replace(str(self.path), str(self.origin))


def snapshots_folder(home: Path, origin: Path) -> Path:
    return home.resolve() / "live" / hashlib.sha256(os.fsencode(origin)).hexdigest()[:16]


def snapshot_holding(path: Path, home: Path) -> Snapshot | None:
    real = Path(os.path.realpath(path))
    if "live" not in real.parts or not real.is_relative_to(folder := home.resolve() / "live"):
        return None
    parts = real.relative_to(folder).parts
    try:
        return Snapshot(folder / parts[0] / parts[1], Path(os.fsdecode((folder / parts[0] / ORIGIN).read_bytes())))
    except (OSError, IndexError):
        return None
