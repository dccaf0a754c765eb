"""The three server formats, each read into a ServerSpec."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ferrule.declarations.document import Document, Place
from ferrule.declarations.shapes import (
    FLAG,
    IGNORED,
    NAME,
    SECONDS,
    TEXT,
    Mismatch,
    Shape,
    list_of,
    map_of,
    one_of,
    table,
)
from ferrule.declarations.spec import OAuthSpec, ServerSpec, ToolFilter

POLICY = one_of("auto", "prompt", "deny")
RISK = one_of("low", "medium", "high", "critical")
HTTP_URL = re.compile(r"https?://[^/?#\s]", re.IGNORECASE)

_GROUPS = ("mcpServers", "servers")
_TARGETS = {"command", "url", "serverUrl", "httpUrl"}
_NAMES = list_of(NAME, or_one=True)
_TRANSPORT = one_of(
    "stdio",
    "streamable_http",
    "sse",
    aliases={"local": "stdio"} | dict.fromkeys(("http", "streamable-http", "streamableHttp"), "streamable_http"),
)
_URL = NAME.where(
    lambda url: HTTP_URL.match(url) or "${" in url.partition("/")[0], "must start with http:// or https://"
).about("The server's endpoint.")
_VARIABLE = NAME.where(lambda name: "=" not in name, "a variable's name cannot have '=' in it")
_HEADER = NAME.where(re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII).fullmatch, "is not a valid header name")
_FILTER = table(
    {
        "include": _NAMES.about("Expose only these tools; * matches any text. Empty means all."),
        "exclude": _NAMES.about("Drop these tools, even if included."),
    }
)
_OAUTH = {
    "grant": one_of("authorization_code", "client_credentials"),
    "client_id": NAME,
    "client_secret": NAME,
    "private_key": NAME,
    "signing_algorithm": NAME,
    "client_metadata_url": NAME,
    "issuer": NAME,
    "redirect_uri": NAME,
    "scopes": _NAMES,
}
_OAUTH_SPELLINGS = {"clientId": "client_id", "clientSecret": "client_secret", "redirectUri": "redirect_uri"}


def _command(value: object, place: Place, document: Document) -> Any:
    if isinstance(value, list):
        raise Mismatch("must be the executable alone; move the rest of the list into args")
    return NAME.convert(value, place, document)


_COMMAND = Shape(_command, NAME.schema)
_COMMON = {
    "enabled": FLAG.about("A disabled server is checked but never started."),
    "command": _COMMAND.about("The executable: a path, or a name on PATH. No shell is used."),
    "args": list_of(TEXT).about("The command's arguments."),
    "env": map_of(TEXT, _VARIABLE).about("Variables for the server. Name secrets as ${VAR}."),
    "cwd": TEXT.about("The server's working directory, relative to the workspace."),
    "risk": RISK.about("A label that approval blocks can match. Default: medium."),
    "approval_policy": POLICY.about("Whether a call needs approval. Default: prompt."),
    "capability": NAME.about("The grant that a call needs. Default: mcp.call:<id>."),
    "connect_timeout_seconds": SECONDS.about("For starting and listing tools. Default: 30."),
    "timeout_seconds": SECONDS.about("For each call. Default: 60."),
    "supports_parallel_tool_calls": FLAG.about("If false, the server gets one call at a time."),
}
_REMOTE = {
    "transport": _TRANSPORT,
    "url": _URL,
    "headers": map_of(TEXT, _HEADER).about("Sent with each request to the URL's origin."),
}

YAML_SERVER = table({**_COMMON, **_REMOTE, "oauth": table(_OAUTH), "tools": _FILTER})
TOML_SERVER = table(
    {
        "kind": one_of("mcp-stdio"),
        **_COMMON,
        "tools": table(
            {
                "allow": _NAMES.about("Expose only these tools, by exact name. Empty means all."),
                "block": _NAMES.about("Drop these tools, even if allowed."),
            }
        ),
    }
)


def _json_filter(value: object, place: Place, document: Document) -> Any:
    """Copilot saves `tools` as a plain list."""
    return _FILTER.convert({"include": value} if isinstance(value, list) else value, place, document)


_JSON_SERVER = table(
    {
        **_COMMON,
        **_REMOTE,
        "type": _TRANSPORT,
        "serverUrl": _URL,
        "httpUrl": _URL,
        "envFile": NAME.about("A file of NAME=value lines for the server, relative to the workspace."),
        "disabled": FLAG,
        "oauth": table(_OAUTH | dict.fromkeys(_OAUTH_SPELLINGS, NAME), lenient=True),
        "tools": Shape(_json_filter, {"anyOf": [_FILTER.schema, _NAMES.schema]}),
        **dict.fromkeys(("includeTools", "enabledTools", "excludeTools", "disabledTools"), _NAMES),
    },
    lenient=True,
    foreign=(
        "auth",
        "transportType",
        "capabilities",
        "timeout_ms",
        "timeoutMs",
        "connectTimeout",
        "comment",
        "tags",
        "toolset",
        "toolsets",
    ),
    misplaced=dict.fromkeys(("include", "exclude"), 'inside "tools"'),
)
_JSON_SERVERS = map_of(_JSON_SERVER).about("Servers by id.")
JSON_FILE = table(
    {
        "mcpServers": _JSON_SERVERS,
        "servers": _JSON_SERVERS,
        "inputs": list_of(table({"id": NAME, "description": TEXT}, lenient=True)),
        "$schema": IGNORED,
    },
    lenient=True,
)


def read_yaml(document: Document, server_id: str) -> ServerSpec | None:
    values = YAML_SERVER.read(document.data, (), document) or {}
    tools = values.get("tools", {})
    values.setdefault("supports_parallel_tool_calls", False)
    selected = ToolFilter(tools.get("include", ()), tools.get("exclude", ()))
    return _spec(document, (), server_id, values, tools=selected, always_gated=True)


def read_toml(document: Document, server_id: str) -> ServerSpec | None:
    values = TOML_SERVER.read(document.data, (), document)
    if "kind" not in values and not document.problems:
        document.report((), 'add the line kind = "mcp-stdio"')
    tools = values.get("tools", {})
    selected = ToolFilter(tools.get("allow", ()), tools.get("block", ()), wildcards=False)
    return _spec(
        document, (), server_id, values, tools=selected, prefixed=False, required=True, command_from_process_dir=True
    )


def read_json(document: Document) -> tuple[list[ServerSpec], dict[str, str]]:
    """The servers of an `mcp.json`, and the question to ask for each of its inputs."""
    data: Any = document.data
    top: list[str] = []
    if isinstance(data, Mapping) and isinstance(data.get("mcp"), Mapping) and "servers" in data["mcp"]:
        data, top = data["mcp"], ["mcp"]  # VS Code's settings.json
    ungrouped = isinstance(data, Mapping) and data and not data.keys() & set(_GROUPS)
    values: dict[str, Any] = {}
    groups: dict[Place, Any]
    if ungrouped and all(isinstance(entry, Mapping) and entry.keys() & _TARGETS for entry in data.values()):
        groups = {(): _JSON_SERVERS.read(data, (), document)}  # a Claude Code plugin's .mcp.json
    else:
        values = JSON_FILE.read(data, (*top,), document) or {}
        groups = {(*top, key): values[key] for key in _GROUPS if key in values}
        if ungrouped and not document.problems:
            document.report((), 'no servers here; write them as {"mcpServers": {"NAME": {"command": "..."}}}')
        elif groups:
            _report_strays(data, (*top,), document)
    specs = [
        _json_spec(document, (*place, server_id), server_id, entry)
        for place, group in groups.items()
        for server_id, entry in group.items()
    ]
    inputs = {entry["id"]: entry.get("description", entry["id"]) for entry in values.get("inputs", ()) if "id" in entry}
    return [spec for spec in specs if spec], inputs


def _report_strays(data: Mapping[str, Any], top: Place, document: Document) -> None:
    """One brace out of place leaves a server beside its group, or inside another server, where it would be ignored."""
    holders = {top: data}
    for group in _GROUPS:
        if isinstance(entries := data.get(group), Mapping):
            holders |= {(*top, group, str(name)): each for name, each in entries.items() if isinstance(each, Mapping)}
    for place, holder in holders.items():
        for key, value in holder.items():
            if isinstance(value, dict) and _is_server(value) and not document.faulted((*place, key)):
                document.report((*place, str(key)), "looks like a server in the wrong place; check the braces above it")


def _is_server(value: dict[str, Any]) -> bool:
    """Strict, because other programs' settings have a `command` or a `url` too."""
    if "command" in value:
        return "args" in value and value.get("type", "stdio") == "stdio"
    url = value.get("url")
    return isinstance(url, str) and (value.get("type") in ("http", "sse") or url.rstrip("/").endswith(("/mcp", "/sse")))


def _json_spec(document: Document, place: Place, server_id: str, values: dict[str, Any]) -> ServerSpec | None:
    if url := values.get("url") or values.get("serverUrl") or values.get("httpUrl"):
        values["url"] = url
    if declared := values.get("type") or values.get("transport"):
        values["transport"] = declared
    elif url and "command" in values:
        document.report(place, 'has both a command and a url; remove one, or set "type"')
    elif url:
        values["transport"] = "streamable_http"
    if values.get("disabled"):
        values["enabled"] = False
    tools = values.get("tools", {})
    keep = (*tools.get("include", ()), *values.get("includeTools", ()), *values.get("enabledTools", ()))
    drop = (*tools.get("exclude", ()), *values.get("excludeTools", ()), *values.get("disabledTools", ()))
    return _spec(document, place, server_id, values, tools=ToolFilter(keep, drop))


def _spec(document: Document, place: Place, server_id: str, values: dict[str, Any], **fields: Any) -> ServerSpec | None:
    """Keys of the transport that is not in use are checked, then left out."""
    transport = values.get("transport", "stdio")
    needed = "command" if transport == "stdio" else "url"
    if needed not in values:
        if not document.faulted(place):
            hint = "; for a url, set the transport to streamable_http" if "url" in values else ""
            document.report(place, f"a {transport} server needs a '{needed}'{hint}")
        return None
    if transport == "stdio":
        fields.update(command=values["command"], args=values.get("args", ()), env=values.get("env", {}))
        fields.update(cwd=values.get("cwd") or None, env_file=values.get("envFile"))
    else:
        fields.update(url=values["url"], headers=values.get("headers", {}))
        if "oauth" in values:
            fields["oauth"] = _oauth(values["oauth"], (*place, "oauth"), document)
    for key in ("enabled", "risk", "approval_policy", "connect_timeout_seconds", "timeout_seconds"):
        if key in values:
            fields[key] = values[key]
    return ServerSpec(
        id=server_id,
        path=document.path,
        line=document.line(place),
        lines={key: document.lines.get((*place, key), 0) for key in values},
        transport=transport,
        capability=values.get("capability", f"mcp.call:{server_id}"),
        parallel=values.get("supports_parallel_tool_calls", True),
        **fields,
    )


def _oauth(values: dict[str, Any], place: Place, document: Document) -> OAuthSpec:
    values["scopes"] = tuple(scope for scopes in values.get("scopes", ()) for scope in scopes.split())
    oauth = OAuthSpec(**{_OAUTH_SPELLINGS.get(key, key): value for key, value in values.items()})
    if oauth.grant == "client_credentials" and not (oauth.client_id and (oauth.client_secret or oauth.private_key)):
        document.report(place, "client_credentials needs a client_id, and a client_secret or a private_key")
    return oauth
