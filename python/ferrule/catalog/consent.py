"""What the operator agreed to by pointing ferrule at an ungoverned agent: its files as they stood at opening."""

from __future__ import annotations

from pathlib import Path

from ferrule.declarations import Declarations, ServerSpec, Source
from ferrule.policy.options import Limits


class Consent:
    """Covers subagents too, or an agent could write one a new declaration and then spawn it."""

    def __init__(self, declarations: Declarations, limits: Limits) -> None:
        self._specs: dict[tuple[Path | None, str], ServerSpec] = {}
        self._local: dict[Path, tuple[int, ...]] = {}
        self._governed: set[Path] = set()
        self._record(declarations, limits, limits.max_subagent_depth)

    def covers(self, spec: ServerSpec) -> bool:
        return self._specs.get((spec.path, spec.id)) == spec

    def covers_path(self, path: Path) -> bool:
        """For a WASM file or a subagent's folder."""
        return self._local.get(path) == _stamp(path)

    def was_governed(self, root: Path) -> bool:
        return root in self._governed

    def _record(self, declarations: Declarations, limits: Limits, depth: int) -> None:
        self._specs |= {(spec.path, spec.id): spec for spec in declarations.servers}
        self._local |= {path: _stamp(path) for path in (*declarations.wasm, *declarations.subagents)}
        if declarations.manifest.governed:
            self._governed.add(declarations.root)
        for folder in declarations.subagents if depth else ():
            self._record(Source(folder, max_bytes=limits.max_declaration_bytes).survey()[0], limits, depth - 1)


def _stamp(path: Path) -> tuple[int, ...]:
    """A folder's contents answer for themselves, when it is opened."""
    if not path.is_file():
        return ()
    status = path.stat()
    return status.st_ino, status.st_size, status.st_ctime_ns
