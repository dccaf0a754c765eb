"""Adds a server to an agent folder or an `mcp.json`. Every edit is worked out before any file is written."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ferrule._config.document import decode
from ferrule._config.editing import as_yaml, with_grants, with_server
from ferrule._config.manifest import is_granted, mcp_folder
from ferrule._config.names import server_prefix
from ferrule._config.source import Source
from ferrule._config.spec import Declarations, ServerSpec
from ferrule._support import safe_files
from ferrule.errors import UsageError

_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")


def add_server(source: str, name: str, entry: Mapping[str, Any]) -> list[Path]:
    """Declare `entry`, written as in an `mcp.json`, and grant it where that is needed. Returns the files written."""
    if not _ID.fullmatch(name):
        raise UsageError("a server's name is up to 64 letters, digits, - and _, and starts with a letter or a digit")
    (spec,) = Source({"mcpServers": {name: entry}}).load().servers
    path = Path(os.path.abspath(os.path.expanduser(source)))
    declared, json_file = _destination(path)
    # The folders of the files' real selves too, which another agent may share by a symlink.
    shared = (file.resolve().parent for file in (json_file, declared.manifest.path) if file)
    try:
        with safe_files.locked(declared.root, *filter(Path.is_dir, shared)):
            return _add(path, spec, entry)
    except OSError as error:
        raise UsageError(f"cannot write {error.filename or path}: {error.strerror}; nothing was changed") from None


def _add(path: Path, spec: ServerSpec, entry: Mapping[str, Any]) -> list[Path]:
    """Under the lock, so all is read afresh."""
    declared, json_file = _destination(path)
    for other in declared.servers:
        if server_prefix(other).lower() == server_prefix(spec).lower():
            raise UsageError(f"{other.id!r} is already declared in {other.path}; edit it there, or choose another name")

    name, manifest = spec.id, declared.manifest
    grants = [grant for grant in (f"mcp.connect:{name}", spec.capability) if not is_granted(grant, manifest.grants)]
    edited, new = {}, {}
    # The grants go first: after a kill between the two files, the same command finishes the work.
    if grants and (manifest.governed or not json_file):
        target = manifest.path or declared.root / "agent.yaml"
        edited[target] = _edited(target, lambda text: with_grants(text, target, grants))
    if json_file:
        typed = {"type": "http", **entry} if spec.url else entry
        edited[json_file] = _edited(json_file, lambda text: with_server(text, name, typed, json_file))
    else:
        yaml_file = declared.root / mcp_folder(manifest) / f"{name}.yaml"
        new[yaml_file] = as_yaml({"transport": spec.transport, **entry}).encode()
    safe_files.write_together(replacing=edited, creating=new)
    return [*edited, *new][::-1]


def _destination(path: Path) -> tuple[Declarations, Path | None]:
    """What is declared already, and the JSON file to add to, if it is not to be a YAML declaration."""
    if path.suffix.lower() in (".json", ".jsonc"):
        if not path.exists():
            return Source(path.parent).load(), path
        declared = Source(path).load()
        in_folder = path.name in ("mcp.json", ".mcp.json") and declared.root == path.parent.resolve()
        return Source(path.parent).load() if in_folder else declared, path
    if not path.is_dir():
        raise UsageError(f"{path} is neither an agent folder nor a .json file; `ferrule init` creates an agent")
    for part in ("agent", "agent/mcp", "connections"):
        # A manifest written there would be read as one of the agent's servers, or hide them from their own.
        if (
            path.match(part)
            and not (path / "agent.yaml").exists()
            and ((root := path.parents[part.count("/")]) / "agent.yaml").exists()
        ):
            raise UsageError(f"{path} is part of an agent; name the agent's folder, {root}")
    declared = Source(path).load()
    ungated = declared.wasm or declared.subagents or not all(spec.always_gated for spec in declared.servers)
    if declared.manifest.governed or not ungated:
        return declared, None
    # Grants would make the agent governed, and so cut off the tools that it has.
    hidden = path / ".mcp.json"
    return declared, hidden if hidden.exists() else path / "mcp.json"


def _edited(path: Path, edit: Callable[[str], str]) -> bytes:
    """The file's new content, in the encoding and with the line endings that it has."""
    content = path.read_bytes() if path.exists() else b""
    encoding = json.detect_encoding(content)
    newline = "\r\n" if "\r\n" in content.decode(encoding) else "\n"
    return edit(decode(content, path)).replace("\n", newline).encode(encoding)
