"""`ferrule batch`"""

from __future__ import annotations

import asyncio
import gc
import sys
from itertools import zip_longest
from typing import Any

import click

from ferrule._cli import questions
from ferrule._cli.batch_view import closing_lines, showing_progress
from ferrule._cli.common import chosen_source, host_flags, host_options, model_flags, source_argument
from ferrule._cli.output import say
from ferrule._cli.task_flags import schema_flag, task_flags
from ferrule._policy.approval import ApprovalRequest, Decision, approve_all
from ferrule._support import background
from ferrule.batch import Batch
from ferrule.batch._records import KINDS, RETRIED_KINDS
from ferrule.batch._settings import Settings

_ALL = "*"
_BARE = {"--share": f"--share={_ALL}", "--retry-errors": f"--retry-errors={','.join(RETRIED_KINDS)}"}
_DEFAULTS = Settings()
_EXAMPLES = """\b
Examples:
  ferrule batch examples/calc prompts.txt -o answers.jsonl --provider fake
  ferrule batch my-agent eval.csv -o out.jsonl --template 'Q: {question}' --model NAME --yes
  ferrule batch mcp.json calls.jsonl -o out.jsonl --share --concurrency 64
"""


class _Command(click.Command):
    """Two flags may go without a value, and click would take the argument after one for its value."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        args = [
            _BARE[arg] if arg == "--retry-errors" and not {*KINDS, "all"} & set(following.split(",")) else arg
            for arg, following in zip_longest(args, args[1:], fillvalue="")
        ]
        try:
            return super().parse_args(ctx, list(args))
        except click.MissingParameter:
            pass
        try:
            return super().parse_args(ctx, [_BARE[arg] if arg == "--share" else arg for arg in args])
        except click.MissingParameter:
            # The agent's folder is named like a kind of error.
            return super().parse_args(ctx, [_BARE.get(arg, arg) for arg in args])


@click.command("batch", cls=_Command, epilog=_EXAMPLES)
@source_argument
@click.argument("rows", metavar="INPUT", type=click.Path(allow_dash=True))
@click.option("--output", "-o", required=True, type=click.Path(), help="Where results go, as JSON Lines.")
@click.option("--template", metavar="TEXT", help="Make each prompt from columns, as in 'Translate: {text}'.")
@click.option("--format", type=click.Choice(["jsonl", "csv", "text"]), help="Default: by the file's suffix.")
@click.option("--concurrency", "-c", default=_DEFAULTS.concurrency, show_default=True, help="Rows in flight.")
@click.option(
    "--share",
    is_flag=False,
    flag_value=_ALL,
    multiple=True,
    metavar="[ID,...]",
    help="Let rows share all servers, or these. By default each row gets its own.",
)
@click.option("--replicas", default=_DEFAULTS.replicas, help="Copies of each shared server.")
@click.option("--spares", type=int, help=f"Most copies to start ahead of need. Default: {_DEFAULTS.spares}.")
@click.option("--rpm", "requests_per_minute", type=float, metavar="N", help="Model requests a minute.")
@click.option("--tpm", "tokens_per_minute", type=float, metavar="N", help="Tokens a minute.")
@click.option("--row-timeout", type=float, metavar="SECONDS", help="Give up on a row after this long.")
@click.option("--max-failures", default=25, show_default=True, help="Stop after this many in a row; 0 never stops.")
@click.option(
    "--retry-errors",
    multiple=True,
    metavar="[KIND,...]",
    help=f"Run failed rows again: of these kinds, or all. Default: {','.join(RETRIED_KINDS)}.",
)
@click.option("--allow-changes", is_flag=True, help="Resume although the agent, model or limits have changed.")
@click.option("--ray", metavar="ADDRESS", help="Run rows on this Ray cluster, such as auto or HOST:6379.")
@click.option("--workers", type=int, help="Ray actors. Default: one for each CPU.")
@task_flags
@schema_flag
@model_flags
@host_flags
def command(source: str, rows: str, output: str, share: tuple[str, ...], **flags: Any) -> None:
    """Run the agent over each row of INPUT: JSON Lines, CSV or text. The same command again resumes."""
    options = host_options(flags)
    if questions.at_terminal():
        options |= {"approve": _JobApprover(), "read_input": questions.read_input}
    if flags["yes"]:
        options["approve"] = approve_all
    shared = _ALL in share or [name.strip() for names in share for name in names.split(",")]
    batch = Batch(chosen_source(source, flags), rows, output, share=shared, notify=say, **options)

    async def run() -> None:
        async with batch:
            # Rows make no cycles, and with thousands in flight each collection walks them all.
            gc.freeze()
            gc.set_threshold(100_000)
            try:
                async with showing_progress(batch.summary):
                    await batch.run()
            finally:
                for line in closing_lines(batch.summary, batch.output or output, shares_all=shared is True):
                    say(line)

    asyncio.run(run())
    sys.exit(1 if batch.summary.errors or batch.summary.resumed_errors else 0)


class _JobApprover:
    """Asks about a tool for the whole job, as no row's arguments are known yet."""

    def __init__(self) -> None:
        self._servers: set[str] = set()

    async def __call__(self, request: ApprovalRequest) -> Decision:
        if request.kind == "connect":
            return await questions.approve(request)
        if request.server in self._servers:
            return Decision.SESSION
        say(f"Let every row {request.summary}, with any arguments? (risk: {request.risk})")
        click.echo(f"[y]es{', [a]ll tools of this server' if request.server else ''}, [N]o: ", nl=False, err=True)
        answer = (await background.in_thread(sys.stdin.readline)).strip().lower()
        if request.server and answer in ("a", "all"):
            self._servers.add(request.server)
        return Decision.SESSION if answer in ("y", "yes") or request.server in self._servers else Decision.DENY
