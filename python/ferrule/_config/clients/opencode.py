"""opencode's `opencode.json`: servers under `mcp`, and `{env:NAME}` for a variable."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ferrule._config import entries
from ferrule._config.clients import json_entry
from ferrule._config.clients.restrictions import Rule, apply_rules, refused, unprefixed
from ferrule._config.document import Document, Place
from ferrule._config.entries import COMMON, REMOTE
from ferrule._config.escaping import literal
from ferrule._config.shapes import (
    FLAG,
    MAPPING,
    MILLISECONDS,
    NAME,
    TEXT,
    UNCHECKED,
    Shape,
    list_of,
    map_of,
    one_of,
    picked,
    table,
)
from ferrule._config.spec import Policy, ServerSpec

_VARIABLE = re.compile(r"\{env:([A-Za-z_]\w*)\}", re.ASCII)
_POLICIES: dict[str, Policy] = {"allow": "auto", "ask": "prompt", "deny": "deny"}
_ACTION = one_of(*_POLICIES)


def _action(value: object, place: Place, document: Document) -> Policy:
    """An action may depend on a tool's input, which for an MCP tool is always `*`."""
    if not isinstance(value, dict):
        return _POLICIES[_ACTION.convert(value, place, document)]
    actions = map_of(_ACTION).convert(value, place, document)
    return _POLICIES[actions.get("*") or max(actions.values(), key=list(_POLICIES).index, default="allow")]


def _permission(value: object, place: Place, document: Document) -> Any:
    return map_of(Shape(_action, {})).convert({"*": value} if isinstance(value, str) else value, place, document)


_RULES = {"tools": map_of(FLAG), "permission": Shape(_permission, {})}
_FILE = picked({"mcp": map_of(MAPPING), "default_agent": NAME, "agent": map_of(picked(_RULES)), **_RULES})
_FIELDS = {
    "type": one_of("local", "remote"),
    "enabled": FLAG,
    "command": list_of(TEXT).where(len, "must not be empty"),
    "environment": COMMON["env"],
    "cwd": TEXT,
    "url": NAME,
    "headers": REMOTE["headers"],
    "oauth": UNCHECKED,
    "timeout": MILLISECONDS,
}
_SERVER = table(_FIELDS, lenient=True, misplaced={"env": 'under "environment"', "args": 'in the "command" list'})


def read(document: Document) -> list[ServerSpec]:
    if document.path is None:
        # A dict's values have to mean one thing, or `literal` could not make them safe.
        document.report(("mcp",), "this is opencode's format, which is read only from a file; pass the file's path")
        return []
    file = _FILE.convert(document.data, (), document)
    if "servers" in file.get("mcp", ()):
        document.report(("mcp", "servers"), 'this layout is not supported; put opencode\'s servers right under "mcp"')
        return []
    if "mcp" not in file and not document.problems:
        document.report((), 'this is opencode\'s format, but it has no servers under "mcp"')
    agent = file.get("agent", {}).get(file.get("default_agent", "build"), {})
    rules = [*_rules(file), *_rules(agent)]
    where = next(((key,) for key in ("permission", "tools", "agent") if key in file), ())
    specs = []
    for name, entry in file.get("mcp", {}).items():
        if spec := _server(document, name, entry):
            # opencode's manual turns a server off by its bare name, too.
            named = [(f"{name}_*" if rule == (name, "deny") else rule[0], rule[1]) for rule in rules]
            specs.append(apply_rules(spec, unprefixed(f"{name}_", named), document, where))
    return specs


def _rules(section: Mapping[str, Any]) -> Iterator[Rule]:
    for pattern, is_on in section.get("tools", {}).items():
        yield pattern, "auto" if is_on else "deny"
    yield from section.get("permission", {}).items()


def _server(document: Document, name: str, entry: Mapping[str, Any]) -> ServerSpec | None:
    """Rewritten as an entry of `mcp.json`, whose reader does the rest."""
    place = ("mcp", name)
    given = _SERVER.convert(entry, place, document)
    if entry.keys() == {"enabled"}:
        given["unsupported"] = "it only turns on a server that another of opencode's files declares"
        return entries.build(document, place, name, given)
    common = {key: _with_references(given[key]) for key in ("cwd", "url", "headers", "oauth") if key in given}
    if "command" in given:
        common["command"], *common["args"] = map(_with_references, given["command"])
    if isinstance(oauth := common.get("oauth"), dict) and oauth.keys() & {"clientId", "callbackPort"}:
        # The client was registered with opencode's own callback.
        port = oauth.pop("callbackPort", 19876)
        oauth.setdefault("redirectUri", f"http://127.0.0.1:{port}/mcp/oauth/callback")
    if "type" in given:
        common["type"] = "stdio" if given["type"] == "local" else "http"
    if "timeout" in given:
        common |= entries.timeouts(given["timeout"])
    common |= {"env": _with_references(given.get("environment")), "enabled": given.get("enabled")}
    spec = json_entry.read(document, place, common, None)
    reason = entries.unknown_restriction(entry, _FIELDS.keys(), place, document)
    if "{file:" in repr(given):
        reason = "opencode's {file:…} is not supported; put the value in a variable, and write {env:NAME}"
    return refused(spec, reason) if spec and reason else spec


def _with_references(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_references(item) for key, item in value.items()}
    if type(value) is not str:
        return value
    # Every second piece is a variable's name.
    pieces = _VARIABLE.split(value)
    return "".join(f"${{env:{piece}}}" if index % 2 else literal(piece) for index, piece in enumerate(pieces))
