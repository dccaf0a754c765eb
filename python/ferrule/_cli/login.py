"""`ferrule login`"""

from __future__ import annotations

import asyncio
import threading
import webbrowser
from typing import Any

import click

from ferrule._cli import questions
from ferrule._cli.common import chosen_source, host_flags, make_host, source_argument
from ferrule._cli.output import say

_EXAMPLES = """\b
Examples:
  ferrule login mcp.json docs
  ferrule login my-agent docs --scope files:write
  ferrule login my-agent docs --forget
"""


@click.command("login", epilog=_EXAMPLES)
@source_argument
@click.argument("server")
@click.option("--scope", "scopes", multiple=True, metavar="NAME", help="A scope to ask for as well.")
@click.option("--no-browser", is_flag=True, help="Only print the address to open.")
@click.option("--forget", is_flag=True, help="Sign out: delete the tokens, and revoke them.")
@host_flags
def command(source: str, server: str, scopes: tuple[str, ...], no_browser: bool, forget: bool, **flags: Any) -> None:
    """Sign in to SERVER with OAuth, and store the tokens for later runs."""

    async def show_address(url: str) -> str | None:
        say(f"To sign in to {server}, open:\n  {url}")
        if not no_browser:
            # Some browsers do not return until they are closed.
            threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
        if not questions.at_terminal():
            return None
        return await questions.read_line("If the browser is on another machine, paste the address that it ends on: ")

    host, source = make_host(flags, login=show_address), chosen_source(source, flags)
    if forget:
        say(f"signed out of {server}" if asyncio.run(host.logout(source, server)) else f"{server} has no stored login")
    else:
        asyncio.run(host.login(source, server, scopes=scopes))
        say(f"signed in to {server}")
