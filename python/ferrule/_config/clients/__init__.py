"""Other clients' files. This module only recognises them: a client's own module is imported when a file needs it."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from ferrule._config.files import Files


class Dialect(NamedTuple):
    """A client that uses the layout of `mcp.json`, but reads some of it in its own way."""

    name: str
    #: The unit of `timeout`.
    units_per_second: int
    #: In seconds. The client ignores a shorter one.
    least_timeout: float = 0
    #: The only `type` that it takes for streamable HTTP.
    http_type: str = "http"


CLAUDE = Dialect("Claude Code", 1000, least_timeout=1)
CLINE = Dialect("Cline", 1, http_type="streamableHttp")
COPILOT = Dialect("Copilot CLI", 1000)
GEMINI = Dialect("Gemini CLI", 1000)
ROO = Dialect("Roo Code", 1, http_type="streamable-http")

_BY_NAME = {
    ".mcp.json": CLAUDE,
    ".claude.json": CLAUDE,
    "cline_mcp_settings.json": CLINE,
    "gemini-extension.json": GEMINI,
}
_BY_FOLDER = {".claude": CLAUDE, ".copilot": COPILOT, ".gemini": GEMINI, ".roo": ROO}

#: Top-level keys that restrict servers. They are honoured in a file of any name.
CLAUDE_KEYS = ("disabledMcpServers", "disabledMcpjsonServers", "allowedMcpServers", "deniedMcpServers", "permissions")
GEMINI_KEYS = ("mcp", "tools", "admin", "allowMCPServers", "excludeMCPServers", "excludeTools")


class Surroundings(NamedTuple):
    """What a client consults besides the file itself."""

    files: Files
    workspace: Path | None


def client_of(path: Path | None) -> Dialect | None:
    if path is None:
        return None
    if path.name == "mcp_settings.json" and "roo-cline" in path.parent.parent.name:
        return ROO
    return _BY_NAME.get(path.name) or _BY_FOLDER.get(path.parent.name)


def has_opencode_servers(data: Mapping[str, Any]) -> bool:
    """Other clients have settings under `mcp` too."""
    group = data.get("mcp")
    return isinstance(group, dict) and "servers" not in group and any(map(_is_opencode_server, group.values()))


def _is_opencode_server(entry: object) -> bool:
    return isinstance(entry, dict) and (entry.get("type") in ("local", "remote") or type(entry.get("command")) is list)


def is_opencode(path: Path | None, data: Mapping[str, Any]) -> bool:
    named = path is not None and path.stem == "opencode"
    return named or "opencode.ai" in str(data.get("$schema")) or has_opencode_servers(data)


def has_claude_projects(path: Path | None, data: Mapping[str, Any]) -> bool:
    if not isinstance(projects := data.get("projects"), dict):
        return False
    return client_of(path) is CLAUDE or any(
        isinstance(each, dict) and "mcpServers" in each for each in projects.values()
    )


def has_claude_settings(path: Path | None, data: Mapping[str, Any], around: Surroundings) -> bool:
    if not data.keys().isdisjoint(CLAUDE_KEYS):
        return True
    if path is None:
        return False
    return path.name == ".claude.json" or (path.name == ".mcp.json" and around.files.is_folder(path.parent / ".claude"))


def has_gemini_settings(path: Path | None, data: Mapping[str, Any]) -> bool:
    return client_of(path) is GEMINI or not (data.keys().isdisjoint(GEMINI_KEYS) or has_opencode_servers(data))
