"""`ferrule add`: declare a server, with its grants."""

from __future__ import annotations

from typing import Any

import click

from ferrule.cli.output import say
from ferrule.declarations.adding import add_server
from ferrule.errors import UsageError

_EXAMPLES = """\b
Examples:
  ferrule add my-agent time -- uvx mcp-server-time
  ferrule add my-agent github --env GITHUB_TOKEN -- github-mcp-server stdio
  ferrule add mcp.json docs https://example.com/mcp -H 'Authorization: Bearer ${DOCS_TOKEN}'
"""


@click.command("add", epilog=_EXAMPLES)
@click.argument("source", type=click.Path())
@click.argument("name")
@click.argument("target", nargs=-1, required=True, metavar="URL | -- COMMAND...")
@click.option(
    "--env", "-e", multiple=True, metavar="NAME[=VALUE]", help="A variable for the server. NAME alone passes yours on."
)
@click.option("--header", "-H", "headers", multiple=True, metavar="'NAME: VALUE'", help="A header for a URL.")
def command(source: str, name: str, target: tuple[str, ...], env: tuple[str, ...], headers: tuple[str, ...]) -> None:
    """Declare a server and grant it.

    SOURCE is an agent folder or an mcp.json. Comments are kept, and no server is ever replaced.
    """
    entry = _remote(target, env, headers) if "://" in target[0] else _local(target, env, headers)
    for path in add_server(source, name, entry):
        say(f"Wrote {path}")


def _local(target: tuple[str, ...], env: tuple[str, ...], headers: tuple[str, ...]) -> dict[str, Any]:
    if headers:
        raise UsageError("--header is for a URL; put a command's own options after --")
    pairs = (setting.partition("=") for setting in env)
    variables = {name: value if equals else f"${{{name}}}" for name, equals, value in pairs}
    entry = {"command": target[0], "args": list(target[1:]), "env": variables}
    return {key: value for key, value in entry.items() if value}


def _remote(target: tuple[str, ...], env: tuple[str, ...], headers: tuple[str, ...]) -> dict[str, Any]:
    if env or target[1:]:
        raise UsageError("a URL takes no arguments and no --env; use --header")
    if not all(":" in header for header in headers):
        raise UsageError("write a header as 'Name: value'")
    values = {name.strip(): value.strip() for name, _, value in (header.partition(":") for header in headers)}
    return {"url": target[0], "headers": values} if values else {"url": target[0]}
