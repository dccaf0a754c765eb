"""Claude Code: the projects in `~/.claude.json`, and the settings that restrict servers and tools."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ferrule._config.clients import CLAUDE, Surroundings, json_entry
from ferrule._config.clients.restrictions import Rule, apply_rules, disabled, refused, restricted_by, unprefixed
from ferrule._config.document import Document, Place
from ferrule._config.entries import NAMES
from ferrule._config.shapes import MAPPING, NAME, TEXT, list_of, map_of, picked
from ferrule._config.spec import Policy, ServerSpec

_MATCHERS = list_of(picked({"serverName": NAME, "serverCommand": list_of(TEXT), "serverUrl": NAME}))
_SETTINGS = picked(
    {
        "disabledMcpServers": NAMES,
        "disabledMcpjsonServers": NAMES,
        "allowedMcpServers": _MATCHERS,
        "deniedMcpServers": _MATCHERS,
        "permissions": picked({"deny": NAMES, "ask": NAMES}),
    }
)
_PROJECT = picked({"mcpServers": map_of(MAPPING)})
_PERMISSIONS: dict[str, Policy] = {"ask": "prompt", "deny": "deny"}


def with_project_servers(specs: list[ServerSpec], document: Document, around: Surroundings) -> list[ServerSpec]:
    """The workspace's project adds its servers, which replace the user's of the same name."""
    data: Any = document.data
    folders = _project_folders(around)
    here = [name for folder in folders for name in data["projects"] if Path(str(name)) == folder]
    by_id = {spec.id: spec for spec in specs}
    for name in here:
        project = _PROJECT.read(data["projects"][name], ("projects", name), document) or {}
        for server, entry in project.get("mcpServers", {}).items():
            if spec := json_entry.read(document, ("projects", name, "mcpServers", server), entry, CLAUDE):
                by_id[server] = spec
    specs = list(by_id.values())
    for name in here:
        specs = _by_settings(specs, document, ("projects", name), data["projects"][name], from_mcp_json=False)
    for name, project in data["projects"].items():
        if name not in here and isinstance(project, dict) and project.get("mcpServers"):
            tell = document.note if specs else document.report
            tell(("projects", name), "Claude Code's servers for this project load only when it is the workspace")
    return specs


def restrict(specs: list[ServerSpec], document: Document, around: Surroundings) -> list[ServerSpec]:
    specs = _by_settings(specs, document, (), document.data, from_mcp_json=True)
    path = document.path
    if path is None or path.name not in (".mcp.json", ".claude.json"):
        return specs

    def by_file(specs: list[ServerSpec], settings: Document) -> list[ServerSpec]:
        return _by_settings(specs, settings, (), settings.data, from_mcp_json=path.name == ".mcp.json")

    for folder in dict.fromkeys((path.parent, *(_project_folders(around) if path.name == ".claude.json" else ()))):
        for name in ("settings.json", "settings.local.json"):
            specs = restricted_by(folder / ".claude" / name, by_file, specs, document, around.files)
    return specs


def _project_folders(around: Surroundings) -> list[Path]:
    """Claude Code knows a project by the root of its Git repository, or else by the folder that it was started in."""
    workspace = Path(os.path.realpath(around.workspace or "."))
    root = next((folder for folder in (workspace, *workspace.parents) if os.path.exists(folder / ".git")), workspace)
    return list(dict.fromkeys((root, workspace)))


def _by_settings(
    specs: list[ServerSpec], document: Document, top: Place, data: object, *, from_mcp_json: bool
) -> list[ServerSpec]:
    settings = _SETTINGS.read(data, top, document) or {}
    if not from_mcp_json:
        settings.pop("disabledMcpjsonServers", None)
    return [_restricted(spec, settings, document, top) for spec in specs]


def _restricted(spec: ServerSpec, settings: Mapping[str, Any], document: Document, top: Place) -> ServerSpec:
    for key in ("disabledMcpServers", "disabledMcpjsonServers"):
        if spec.id in settings.get(key, ()):
            spec = disabled(spec, document, (*top, key))
    denied = settings.get("deniedMcpServers", ())
    if any(_matches(spec, each) for each in denied):
        spec = disabled(spec, document, (*top, "deniedMcpServers"))
    elif any(_kind(spec) in each for each in denied) and "${" in repr((spec.url, spec.command, spec.args)):
        spec = refused(
            spec, "Claude Code's deniedMcpServers cannot be checked against a command or URL with a variable"
        )
    if (allowed := settings.get("allowedMcpServers")) is not None:
        # Once the list names any command, or any URL, a name alone no longer admits a server of that kind.
        deciding = [each for each in allowed if _kind(spec) in each] or allowed
        if not any(_matches(spec, each) for each in deciding):
            spec = disabled(spec, document, (*top, "allowedMcpServers"))
    rules: list[Rule] = []
    for key, policy in _PERMISSIONS.items():
        for written in settings.get("permissions", {}).get(key, ()):
            name = written.partition("(")[0]
            # `mcp__server` stands for all of its tools.
            rules += [(name, policy), (f"{name}__*", policy)] if name.count("__") == 1 else [(name, policy)]
    return apply_rules(spec, unprefixed(f"mcp__{spec.id}__", rules), document, (*top, "permissions"))


def _kind(spec: ServerSpec) -> str:
    return "serverCommand" if spec.url is None else "serverUrl"


def _matches(spec: ServerSpec, matcher: Mapping[str, Any]) -> bool:
    if "serverUrl" in matcher:
        return spec.url is not None and _url_matches(spec.url, matcher["serverUrl"])
    return matcher.get("serverName") == spec.id or matcher.get("serverCommand") == (spec.command, *spec.args)


def _url_matches(url: str, pattern: str) -> bool:
    """The origin and the path are matched apart, so that a `*` in the host cannot reach into the path."""
    from fnmatch import fnmatchcase

    def parts(text: str) -> tuple[str, str]:
        found = re.match(r"(?:[^/]*//)?[^/?#]*", text)
        assert found is not None
        return re.sub(r"//.*@", "//", found[0]).lower().rstrip("."), text[found.end() :]

    (origin, path), (origins, paths) = parts(url), parts(re.sub(r"\[", "[[]", pattern))
    return fnmatchcase(origin, origins) and fnmatchcase(path or "/", paths or "*")
