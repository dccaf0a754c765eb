"""`ferrule rollback`"""

from __future__ import annotations

import click

from ferrule._cli.common import source_argument
from ferrule._cli.promote import show_move
from ferrule.review import rollback


@click.command("rollback", epilog="\b\nExample:\n  ferrule rollback my-agent")
@source_argument
def command(source: str) -> None:
    """Swap the live revision and the previous one. A second rollback undoes the first."""
    show_move(rollback(source))
