"""`ferrule promote`"""

from __future__ import annotations

import click

from ferrule._cli.common import source_argument
from ferrule._cli.output import show
from ferrule.review import Move, promote


@click.command("promote", epilog="\b\nExample:\n  ferrule promote my-agent HEAD --token mcp-review:3f9a...")
@source_argument
@click.argument("revision", metavar="REV")
@click.option("--token", help="What `ferrule review` printed. Needed if any authority changes.")
def command(source: str, revision: str, token: str | None) -> None:
    """Make the Git revision REV the live one, which --live runs. The working tree stays as it is."""
    show_move(promote(source, revision, token))


def show_move(move: Move) -> None:
    previous = f"; previous is {move.previous[:12]}" if move.previous else ""
    show(f"live is {'now' if move.moved else 'already'} {move.live[:12]}{previous}")
