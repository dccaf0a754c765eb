"""`ferrule review`"""

from __future__ import annotations

import hashlib
import shlex
from dataclasses import asdict

import click

from ferrule._cli.common import source_argument
from ferrule._cli.output import say, show, show_json
from ferrule._trust.facts import Difference
from ferrule.review import Change, Review, review

_EXAMPLES = """\b
Examples:
  ferrule review my-agent HEAD
  ferrule review my-agent proposal --json
"""
_MARKS = {"added": "+", "removed": "-", "changed": "~"}


@click.command("review", epilog=_EXAMPLES)
@source_argument
@click.argument("revision", metavar="REV")
@click.option("--json", "as_json", is_flag=True, help='Print {"token", "changes"}.')
def command(source: str, revision: str, as_json: bool) -> None:
    """Show how the Git revision REV changes the authority of the live one, and print the token that promotes it."""
    found = review(source, revision)
    if as_json:
        show_json({"token": found.token, "changes": [asdict(change) for change in found.changes]})
        return
    live = f"live {found.live[:12]}" if found.live else "nothing (no revision is live yet)"
    lines = [f"{found.revision[:12]} against {live}", *map(_described, found.changes)]
    show("\n\n".join([*lines, found.token or "No authority changes, so no token is needed."]))
    if any(change.kind == "code" for change in found.changes):
        say(f"\nRead the code with: {_diff_command(found)}")
    if found.revision == found.live:
        say("\nIt is live already. Edits count once they are committed.")
    else:
        token = f" --token {found.token}" if found.token else ""
        say(f"\nPromote it with: ferrule promote {shlex.quote(source)} {found.revision[:12]}{token}")


def _diff_command(found: Review) -> str:
    """With --text, because the agent's own .gitattributes could call a script binary."""
    empty_tree = hashlib.new("sha1" if len(found.revision) == 40 else "sha256", b"tree 0\0").hexdigest()
    before = found.live[:12] if found.live else empty_tree
    return shlex.join(("git", "-C", str(found.folder), "diff", "--text", before, found.revision[:12], "--", "."))


def _described(change: Change) -> str:
    title = f"{change.kind} {change.name} ({change.path})" if change.name else f"{change.kind} {change.path}"
    lines = (f"    {line}" for detail in change.details for line in _lines(detail))
    return "\n".join((f"{_MARKS[change.change]} {title}", *lines))


def _lines(detail: Difference) -> list[str]:
    if detail.before == detail.after:
        return [f"~ {detail.name}: {detail.after} (what changed is not shown)"]
    sides = (("-", detail.before), ("+", detail.after))
    return [f"{mark} {detail.name}" + (f": {shown}" if shown else "") for mark, shown in sides if shown is not None]
