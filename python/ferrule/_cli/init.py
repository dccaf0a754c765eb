"""`ferrule init`: scaffold an agent that runs."""

from __future__ import annotations

import shlex
from pathlib import Path

import click

from ferrule._cli.output import say
from ferrule._support import safe_files
from ferrule.errors import UsageError

_STARTER = Path(__file__).with_name("starter")
_FILES = ("agent.yaml", "agent/SOUL.md", "agent/mcp/hello.yaml", "fake-script.json", "server.py")


@click.command("init", epilog="Example: ferrule init my-agent")
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path), default="my-agent")
def command(folder: Path) -> None:
    """Create an agent that runs, with one small server.

    FOLDER defaults to my-agent. No existing file is overwritten.
    """
    if taken := [name for name in (*_FILES, "agent.yml") if (folder / name).exists()]:
        raise UsageError(f"{folder} already has {', '.join(taken)}; choose another folder")
    try:
        files = {folder / name: (_STARTER / name).read_bytes() for name in _FILES}
        safe_files.write_together(replacing={}, creating=files)
    except OSError as error:
        raise UsageError(f"cannot write {error.filename}: {error.strerror}") from None
    source = shlex.quote(str(folder))
    say(
        f"Created {folder}. Try:\n"
        f"  ferrule call {source} hello__greet name=you\n"
        f"  ferrule run {source} 'say hello'\n"
        f"  ferrule add {source} time -- uvx mcp-server-time"
    )
