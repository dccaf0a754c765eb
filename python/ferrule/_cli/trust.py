"""`ferrule trust`"""

from __future__ import annotations

import asyncio
import os
import sys
from pathlib import Path
from typing import Any

import click

from ferrule._cli import prompts
from ferrule._cli.common import chosen_source, host_flags, host_options
from ferrule._cli.output import exit_code, say, show, show_json
from ferrule._config import Declarations, ServerSpec, Source
from ferrule._config.options import HostOptions, load_options, source_of
from ferrule._mcp.client import Client
from ferrule._policy.approval import ApprovalRequest
from ferrule._policy.authority import Authority
from ferrule._policy.gate import Gate
from ferrule._session.context import Context
from ferrule._session.entry import Entry
from ferrule._session.states import State
from ferrule._support import background
from ferrule._support.audit import Reporter
from ferrule._trust import store as trust_store
from ferrule._trust.store import Record, TrustStore
from ferrule.errors import DeniedError, FerruleError, UsageError

_EXAMPLES = """\b
Examples:
  ferrule trust my-agent
  ferrule trust my-agent docs --yes
  ferrule trust --list
  ferrule trust --revoke my-agent docs
"""


@click.command("trust", epilog=_EXAMPLES)
@click.argument("source", type=click.Path(), required=False)
@click.argument("servers", nargs=-1, metavar="[SERVER]...")
@click.option("--list", "listing", is_flag=True, help="List what is trusted: everything, or only in SOURCE.")
@click.option("--revoke", is_flag=True, help="Forget the approvals and the pinned tools.")
@click.option("--json", "as_json", is_flag=True, help="With --list, print JSON.")
@host_flags
def command(
    source: str | None, servers: tuple[str, ...], listing: bool, revoke: bool, as_json: bool, **flags: Any
) -> None:
    """Let the servers of SOURCE start without asking, exactly as they are declared now.

    Each is started once, to pin its tools. If its declaration, its grants or its code changes, ferrule asks again;
    if a tool changes, that tool is withheld.
    """
    options = load_options(**host_options(flags))
    if (listing and revoke) or (as_json and not listing):
        raise UsageError("--list goes alone, or with --json")
    if listing:
        _list([record for _, record in _records(source, servers, options, flags["live"])], as_json)
    elif source is None:
        raise UsageError("name a SOURCE, or use --list")
    elif revoke:
        _revoke(source, servers, options, flags["live"])
    else:
        files = source_of(chosen_source(source, flags), options)
        entries: list[Entry] = []
        try:
            sys.exit(asyncio.run(background.run(_trust(files, servers, options, entries, yes=flags["yes"]))))
        finally:
            # An interruption cancels the work, and does not wait for it to close its server.
            for entry in entries[-1:]:
                background.wait(entry.close())


async def _trust(
    source: Source, names: tuple[str, ...], options: HostOptions, entries: list[Entry], *, yes: bool
) -> int:
    """Returns the exit code. Only the servers that are named start, one at a time, each added to `entries`."""
    declarations = source.load()

    async def confirm(question: str) -> bool:
        if not yes and not prompts.at_terminal():
            say("there is no terminal to ask at; pass --yes to confirm")
            return False
        return yes or await background.in_thread(lambda: click.confirm(question, err=True))

    async def approve(request: ApprovalRequest) -> bool:
        say(prompts.describe(request))
        return await confirm("Start it, and trust it from now on?")

    gate = Gate(approve, Reporter(options.home, source.path, None))
    gate.authority = Authority.of(declarations, options)
    # Some servers list more tools to a host that can answer their questions, and those need pins too.
    context = Context(options, gate, Client(prompts.elicit), prompts.read_input if prompts.at_terminal() else None)
    store, code = TrustStore(options.home, declarations.root), 0
    for spec in _chosen(declarations, names):
        entry = Entry(spec, gate.authority.terms(spec, consented=False), context, lambda: None)
        entries.append(entry)
        try:
            if await entry.admit(declarations, store):
                await entry.connect()
            if entry.state is not State.READY:
                raise entry.diagnostics[0].error
            # What is pinned is what was shown, whatever the server lists while the question is open.
            tools, withheld = entry.selected(), dict(entry.withheld)
            for name, difference in withheld.items():
                say(f"{name}: {difference}")
            if withheld and not await confirm("Trust these tools?"):
                raise DeniedError("its changed tools stay withheld", server=spec.id)
            entry.remember(tools)
            show(f"trusted {spec.id}; pinned tools: {', '.join(tools) or 'none'}")
        except FerruleError as error:
            say(f"not trusted: {error}")
            code = code or exit_code(error)
        finally:
            await entry.close()
    for folder in () if names else declarations.subagents:
        say(f"note: a subagent is trusted by its own folder, such as subagents/{folder.name}")
    return code


def _chosen(declarations: Declarations, names: tuple[str, ...]) -> list[ServerSpec]:
    enabled = {spec.id: spec for spec in declarations.servers if spec.enabled}
    if unknown := [name for name in names if name not in enabled]:
        raise UsageError(f"no enabled server is named {unknown[0]!r}; there are: {', '.join(enabled) or 'none'}")
    if not enabled:
        raise UsageError(f"{declarations.root} declares no enabled server")
    return [enabled[name] for name in dict.fromkeys(names or enabled)]


def _records(source: str | None, names: tuple[str, ...], options: HostOptions, live: bool) -> list[tuple[Path, Record]]:
    """They outlive their declarations, and a damaged one can only be found through its declaration."""
    stored = [(path, record) for path, record in trust_store.stored(options.home) if record.live or not live]
    if source is None:
        return stored
    declarations = Source(source, workspace=options.workspace).survey()[0]
    store = TrustStore(options.home, declarations.root)
    declared = {store.path_of(spec): spec.id for spec in declarations.servers}
    place = os.path.realpath(os.path.expanduser(source))
    children = () if names else os.path.join(place, "subagents", "")
    return [
        (path, record)
        for path, record in stored
        if (str(path) in declared or place in (record.root, record.file) or record.root.startswith(children))
        and (not names or declared.get(str(path), record.server) in names)
    ]


def _list(records: list[Record], as_json: bool) -> None:
    records.sort(key=lambda record: (record.root, record.server, record.live))
    rows: list[dict[str, Any]] = [
        {
            "server": record.server,
            "source": record.file or record.root,
            "live": record.live,
            "since": record.time,
            "runs": next((record.declared[name].shown for name in ("runs", "url") if name in record.declared), ""),
            "tools": list(record.tools),
        }
        for record in records
        if not record.damaged
    ]
    if as_json:
        show_json(rows)
    for row in () if as_json else rows:
        where = row["source"] + " --live" * row["live"]
        show(f"{row['server']} in {where}\n  {row['runs']}\n  since {row['since']}; pinned tools: {len(row['tools'])}")
    if len(rows) < len(records):
        say(f"damaged records, which trust nothing: {len(records) - len(rows)}")
    elif not rows:
        say("nothing is trusted")


def _revoke(source: str, names: tuple[str, ...], options: HostOptions, live: bool) -> None:
    records = _records(source, names, options, live)
    for path, record in records:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise UsageError(f"cannot remove {path}: {error.strerror}") from None
        Reporter(options.home, Path(source).absolute(), None).report("revoked", record.server or None)
        show(f"revoked {record.server or 'a damaged record'}" + " --live" * record.live)
    found = {record.server for _, record in records}
    if not records or ("" not in found and not found.issuperset(names)):
        missing = ", ".join(name for name in names if name not in found)
        raise UsageError(f"{source} has no trust to revoke" + (f" for {missing}" if missing else ""))
