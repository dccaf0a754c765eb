"""`ferrule check`: every problem in the files, with nothing launched."""

from __future__ import annotations

import os
import sys
from typing import Any

import click

from ferrule._cli.common import WHERE_SERVERS_ARE, chosen_source, host_flags, host_options, source_argument
from ferrule._cli.output import counted, say, show
from ferrule._config.options import load_options
from ferrule._core import scrub
from ferrule._session.checkup import check_source


@click.command("check", epilog="\b\nExample:\n  ferrule check my-agent")
@source_argument
@host_flags
def command(source: str, **flags: Any) -> None:
    """Report every problem in SOURCE, launching nothing.

    It finds bad keys, missing grants, commands not found, unset variables and refused URLs, each with its file
    and line. It exits with 2 if there is any.
    """
    checkup = check_source(chosen_source(source, flags), load_options(**host_options(flags)))
    for note in checkup.notes:
        say(f"note: {note}")
    if checkup.problems:
        for problem in checkup.problems:
            say(scrub(str(problem)))
        say(counted(len(checkup.problems), "problem", commas=False))
        sys.exit(2)
    if not checkup.servers and not checkup.notes and os.path.isdir(source):
        say(f"note: {WHERE_SERVERS_ARE}")
    show(f"{source}: {counted(checkup.servers, 'server', commas=False)}, no problems")
