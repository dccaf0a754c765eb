"""Zed's `settings.json`: servers under `context_servers`, and what its agent may do with them under `agent`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ferrule._config import entries
from ferrule._config.clients import Dialect, json_entry
from ferrule._config.clients.restrictions import Rule, apply_rules, disabled, unprefixed
from ferrule._config.document import Document
from ferrule._config.shapes import FLAG, MAPPING, NAME, UNCHECKED, map_of, one_of, picked
from ferrule._config.spec import Policy, ServerSpec

_ZED = Dialect("Zed", 1)
_POLICIES: dict[str, Policy] = {"allow": "auto", "confirm": "prompt", "deny": "deny"}
_DEFAULT = {"default": one_of(*_POLICIES)}
_PROFILE = picked({"enable_all_context_servers": FLAG, "context_servers": map_of(picked({"tools": map_of(FLAG)}))})
_AGENT = {
    "default_profile": NAME,
    "profiles": map_of(_PROFILE),
    "tool_permissions": picked({**_DEFAULT, "tools": map_of(picked(_DEFAULT))}),
}
_FILE = picked(
    {
        "context_servers": map_of(MAPPING),
        "context_server_timeout": UNCHECKED,
        "disable_ai": FLAG,
        "agent": picked(_AGENT),
    }
)


def read(document: Document) -> list[ServerSpec]:
    file = _FILE.convert(document.data, (), document)
    agent, specs = file.get("agent", {}), []
    for name, entry in file.get("context_servers", {}).items():
        if spec := _server(document, name, {"timeout": file.get("context_server_timeout"), **entry}):
            spec = apply_rules(spec, _profile_rules(agent, name), document, ("agent", "default_profile"))
            spec = apply_rules(spec, _permission_rules(agent, name), document, ("agent", "tool_permissions"))
            specs.append(disabled(spec, document, ("disable_ai",)) if file.get("disable_ai") else spec)
    return specs


def _server(document: Document, name: str, entry: dict[str, Any]) -> ServerSpec | None:
    place = ("context_servers", name)
    if isinstance(nested := entry.get("command"), dict):
        entry = {**entry, **nested, "command": nested.get("path"), "path": None}
        document.alias(place, (*place, "command"), nested)
    if entry.get("command") is None and entry.get("url") is None:
        reason = "it comes from a Zed extension, which only Zed can start; give it a command or a url"
        return entries.build(
            document, place, name, {"enabled": entry.get("enabled") is not False, "unsupported": reason}
        )
    return json_entry.read(document, place, entry, _ZED)


def _profile_rules(agent: Mapping[str, Any], server: str) -> list[Rule]:
    name = agent.get("default_profile", "write")
    profile = agent.get("profiles", {}).get(name, {})
    # Of the profiles that Zed ships, only this one has every server's tools.
    tools = {"*": profile.get("enable_all_context_servers", name == "write")}
    tools |= profile.get("context_servers", {}).get(server, {}).get("tools", {})
    return [(tool, "auto" if is_on else "deny") for tool, is_on in tools.items()]


def _permission_rules(agent: Mapping[str, Any], server: str) -> list[Rule]:
    permissions = agent.get("tool_permissions", {})
    sections = {"*": permissions} | permissions.get("tools", {})
    rules = [(name, _POLICIES[section["default"]]) for name, section in sections.items() if "default" in section]
    return unprefixed(f"mcp:{server}:", rules)
