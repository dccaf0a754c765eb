"""Adds to a file's text by inserting, so that its comments and layout stay as their author left them."""

from __future__ import annotations

import json
import re
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from ferrule._config import clients, json_syntax, yaml_syntax
from ferrule._config.document import MAX_BYTES
from ferrule._config.manifest import read_manifest
from ferrule._config.servers import has_target
from ferrule.errors import DeclarationError, Problem, UsageError

_ZED_FOLDERS = ("zed", ".zed")


def as_yaml(value: object) -> str:
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=True, width=1 << 30)


def with_grants(text: str, path: Path, grants: Sequence[str]) -> str:
    """A valid manifest's text with `grants` added to `capabilities.defaults`."""
    before = read_manifest(yaml_syntax.parse(text, path, MAX_BYTES), path.parent)
    text += "\n" if text and not text.endswith("\n") else ""
    addition = {"capabilities": {"defaults": dict.fromkeys(grants, True)}}
    try:
        root = yaml.compose(text, yaml.BaseLoader)
        edited = _insert(text, root, addition, 0) if root and root.value else text + as_yaml(addition)
        document = yaml_syntax.parse(edited, path, MAX_BYTES)
        if read_manifest(document, path.parent).grants == before.grants | set(grants) and not document.problems:
            return edited
    except (yaml.YAMLError, DeclarationError):
        pass
    reason = "one is set to false here, or the section is shared through an alias"
    raise DeclarationError([Problem(f"cannot grant {' and '.join(grants)}: {reason}; edit it by hand", path)])


def _insert(text: str, node: Any, addition: Mapping[str, Any], indent: int) -> str:
    """Merge `addition`, a chain of single keys that ends in the grants, into `node`."""
    if isinstance(node, yaml.MappingNode):
        for key, child in node.value:
            if isinstance(addition.get(key.value), dict):
                inner = -1 if node.flow_style else key.start_mark.column + 2
                return _insert(text, child, addition[key.value], inner)
    start, end = node.start_mark.index, node.end_mark.index
    entries = list(addition) if isinstance(node, yaml.SequenceNode) else addition
    if isinstance(node, yaml.ScalarNode):  # a null
        if indent < 0:
            return f"{text[:start]} {json.dumps(entries)}{text[end:]}"
        return _below(text[:start].rstrip(" ") + text[end:], len(text[:start].rstrip(" ")), entries, indent)
    if node.flow_style:
        start = re.compile(r"[\[{]").search(text, start).end()  # type: ignore[union-attr]
        return text[:start] + json.dumps(entries)[1:-1] + (", " if node.value else "") + text[start:]
    first = node.value[0][0] if isinstance(node, yaml.MappingNode) else node.value[0]
    line = text[first.start_mark.index - first.start_mark.column :]
    return _below(text, _last_index(node), entries, len(line) - len(line.lstrip(" ")))


def _last_index(node: Any) -> int:
    """Where a node's own text ends. A block's end mark lies past the comments that follow it."""
    while not isinstance(node, yaml.ScalarNode) and not node.flow_style:
        node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
    return int(node.end_mark.index) - 1


def _below(text: str, index: int, entries: object, indent: int) -> str:
    at = text.index("\n", index) + 1
    return text[:at] + textwrap.indent(as_yaml(entries), " " * indent) + text[at:]


def with_server(text: str, name: str, entry: Mapping[str, Any], path: Path | None = None) -> str:
    """A valid `mcp.json`'s text with one more server. `path` tells whose file it is, where its content does not."""
    if not json_syntax.plain(text).strip():
        text += "{}\n"
    plain = json_syntax.plain(text)
    data = json.loads(plain) or {}
    _refuse_other_layouts(data, path)
    if entry.get("type") == "http":
        entry = {**entry, "type": _http_type(data, path)}
    places = {place: key.end() for place, key in json_syntax.keys(plain)}
    group = next((place for place in (("mcpServers",), ("servers",), ("mcp", "servers")) if place in places), ())
    has_home = group or (data and all(map(has_target, data.values())))
    addition: Mapping[str, Any] = {name: entry} if has_home else {"mcpServers": {name: entry}}
    start = len(plain) - len(plain[places.get(group, 0) :].lstrip())
    if plain.startswith("null", start):
        return with_server(f"{text[:start]}{{}}{text[start + 4 :]}", name, entry, path)

    first_indent = re.search(r"^[ \t]+(?=\")", plain, re.MULTILINE)
    step = first_indent[0] if first_indent else "  "
    lines = json.dumps(addition, indent=step, ensure_ascii=False).split("\n")[1:-1]
    inserted = "".join(f"\n{step * len(group)}{line}" for line in lines)
    is_first = plain[start + 1 :].lstrip().startswith("}")
    return text[: start + 1] + inserted + (f"\n{step * len(group)}" if is_first else ",") + text[start + 1 :]


def _refuse_other_layouts(data: Mapping[str, Any], path: Path | None) -> None:
    """Their clients would ignore an entry in the form of `mcp.json`, or reject the whole file."""
    if clients.is_opencode(path, data):
        raise UsageError("this is opencode's format, which ferrule reads but does not write; add the server by hand")
    if "context_servers" in data or (
        path and path.name == "settings.json" and path.parent.name.lower() in _ZED_FOLDERS
    ):
        raise UsageError("this is Zed's format, which ferrule reads but does not write; add the server in Zed")


def _http_type(data: Mapping[str, Any], path: Path | None) -> str:
    servers = data.get("mcpServers") or {}
    is_nested = any(isinstance(each, dict) and isinstance(each.get("transport"), dict) for each in servers.values())
    client = clients.CLINE if is_nested else clients.client_of(path)
    return client.http_type if client else "http"
