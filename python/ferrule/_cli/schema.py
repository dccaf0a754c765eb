"""`ferrule schema`: JSON Schemas of the files, for editors."""

from __future__ import annotations

import json

import click

from ferrule._config.manifest import MANIFEST
from ferrule._config.options import CONFIG
from ferrule._config.servers import JSON_FILE, TOML_SERVER, YAML_SERVER

_KINDS = {
    "agent": ("agent.yaml", MANIFEST),
    "server": ("agent/mcp/*.yaml", YAML_SERVER),
    "connection": ("connections/*.toml", TOML_SERVER),
    "mcp": ("mcp.json", JSON_FILE),
    "config": ("config.yaml", CONFIG),
}


@click.command("schema", epilog="Example: ferrule schema server > server.schema.json")
@click.argument("kind", type=click.Choice(list(_KINDS)), metavar="KIND")
def command(kind: str) -> None:
    """Print a file's JSON Schema, for editors.

    KIND is agent (agent.yaml), server (agent/mcp/*.yaml), connection (connections/*.toml), mcp (mcp.json)
    or config (config.yaml).
    """
    file, shape = _KINDS[kind]
    header = {"$schema": "http://json-schema.org/draft-07/schema#", "title": f"ferrule {file}"}
    click.echo(json.dumps(header | shape.schema, indent=2))
