"""`ferrule add`: declare a server, with its grants."""

from __future__ import annotations

import os
import re
import shutil
from typing import Any

import click

from ferrule._cli.output import say
from ferrule._config.adding import add_server
from ferrule.errors import UsageError

_EXAMPLES = """\b
Examples:
  ferrule add my-agent time -- uvx mcp-server-time
  ferrule add my-agent github --env GITHUB_TOKEN -- github-mcp-server stdio
  ferrule add mcp.json docs https://example.com/mcp -H 'Authorization: Bearer ${DOCS_TOKEN}'
"""
_ADDRESS = re.compile(r"[\w.-]+:\d+(/.*)?|[\w-]+(\.[\w-]+)+/(.*/)?(mcp|sse)/?")


class _Add(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        separated = "--" in args
        rest = super().parse_args(ctx, args)
        # In `docker run -e NAME image`, the option is docker's.
        if not separated and ctx.params.get("env") and len(ctx.params.get("target") or ()) > 1:
            raise click.UsageError("put -- before the command, to tell its options from ferrule's", ctx)
        return rest


@click.command("add", cls=_Add, epilog=_EXAMPLES)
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
    if not os.path.exists(program := target[0]):
        first, *rest = program.split() or [""]
        if _ADDRESS.fullmatch(program):
            raise UsageError("a URL must start with http:// or https://")
        if rest and (not os.path.dirname(first) or shutil.which(first)) and not shutil.which(program):
            raise UsageError("no shell is used, so write the command after -- without quotes around the whole of it")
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
