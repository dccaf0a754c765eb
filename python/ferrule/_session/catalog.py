"""Keeps a session's servers and tools in step with its files. All but `is_current` runs on the background loop."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import replace
from functools import cache

from ferrule._calls.registry import Registry, unknown_tool
from ferrule._calls.tool import Tool
from ferrule._config import ApprovalBlock, Declarations, Manifest, Source
from ferrule._config.names import server_prefix
from ferrule._policy.authority import Authority
from ferrule._session.consent import Consent
from ferrule._session.context import Context
from ferrule._session.diagnostics import Diagnostic
from ferrule._session.entry import Entry
from ferrule._session.local import LocalTools
from ferrule._session.remarks import approval_remarks
from ferrule._session.states import Action, Finding, State, action
from ferrule._support import audit as events
from ferrule._support import background
from ferrule._support.secrets import Secret
from ferrule._trust.facts import register_literals
from ferrule._trust.store import TrustStore, stamp
from ferrule.errors import DeclarationError, FerruleError, Problem, UnknownToolError, UsageError

NOT_OPEN = "this session is not open; enter it with `async with`, or await it"
CLOSED = "this session is closed"
#: Seconds between looks at the trust records of running servers.
_TRUST_WATCH = 0.5


class Catalog:
    declarations: Declarations

    def __init__(self, source: Source, context: Context, local: LocalTools, parent: Catalog | None = None) -> None:
        self.registry = Registry(context.gate, self._explain_missing)
        self.entries: dict[str, Entry] = {}
        self.closed = False
        self._source = source
        self._context = context
        self._local = local
        self._consent: Consent | None = parent._consent if parent else None
        self._governed: bool = parent is not None and parent._governed
        self._loaded = False
        self._problems: Sequence[Problem] = ()
        self._clashes: list[Problem] = []
        self._refreshing = asyncio.Lock()
        self._closing: set[asyncio.Task[None]] = set()
        self._watching: asyncio.TimerHandle | None = None
        #: No server's list goes out of date before this.
        self._lists_expire = math.inf
        self._diagnostics: Callable[[], tuple[Diagnostic, ...]] = tuple
        self._idle_secrets: list[list[Secret]] = []

    @property
    def diagnostics(self) -> tuple[Diagnostic, ...]:
        return self._diagnostics()

    @property
    def was_opened(self) -> bool:
        return hasattr(self, "declarations")

    def is_current(self) -> bool:
        """Whether a refresh would do nothing. Safe on any thread."""
        if self.closed or self._refreshing.locked() or not self._loaded or self._problems or self._clashes:
            return False
        idle = all(action(entry.state, entry.finding()) is Action.KEEP for entry in tuple(self.entries.values()))
        return idle and time.monotonic() < self._lists_expire and not self._was_edited()

    def renew_lists_soon(self) -> None:
        """Have the lists whose time is up read again, without waiting. Safe on any thread."""
        if time.monotonic() >= self._lists_expire:
            self._lists_expire = math.inf
            background.loop().call_soon_threadsafe(lambda: background.start(self._renew_lists()))

    async def open(self) -> None:
        """As `refresh`, but a server that the agent requires must connect."""
        await self.refresh()
        for entry in self.entries.values():
            if entry.spec.required and entry.state is not State.READY:
                raise entry.diagnostics[0].error

    async def refresh(self) -> None:
        async with self._turn():
            if self.closed:
                raise UsageError(CLOSED)
            try:
                settled = False
                while not settled and not self.closed:
                    if not self._loaded or self._was_edited():
                        await self._reload()
                    settled = await self._attend()
                await self._renew_lists()
            finally:
                self._hide_idle_secrets()
                self._publish()
                self._watch_trust()
                events.flush()
            if problems := self._problems or self._clashes:
                raise DeclarationError(problems)

    async def settled(self) -> None:
        """Wait for an opening or a refresh that someone else began."""
        async with self._turn():
            if self.closed:
                raise UsageError(CLOSED)

    async def close(self) -> None:
        self.closed = True
        self._retire(list(self.entries))
        self._local.close()
        self._publish()
        self._watch_trust()
        if self._closing:
            await asyncio.wait(self._closing)
        events.flush()

    def _hide_idle_secrets(self) -> None:
        """A model may read the declaration of a server that is disabled or has failed. A launch hides its own."""
        ready = {name for name, entry in self.entries.items() if entry.state is State.READY}
        servers = self.declarations.servers if self.was_opened else ()
        self._idle_secrets = [register_literals(spec) for spec in servers if spec.id not in ready]

    def _turn(self) -> asyncio.Lock:
        if self._refreshing.locked() and self._context.gate.is_answering:
            raise UsageError("an approver cannot wait for a refresh that may be waiting for its answer")
        return self._refreshing

    async def _renew_lists(self) -> None:
        servers = [entry.server for entry in self.entries.values() if entry.server and entry.state is State.READY]
        now = time.monotonic()
        await asyncio.gather(*(server.catch_up() for server in servers if server.tools_expire <= now))
        self._lists_expire = min((server.tools_expire for server in servers), default=math.inf)

    def _watch_trust(self) -> None:
        """A revocation stops a running server. A timer looks for one, so that no call has to."""
        if self._watching is not None:
            self._watching.cancel()
        trusted = [entry for entry in self.entries.values() if entry.admission.rests_on_trust]
        self._watching = background.loop().call_later(_TRUST_WATCH, self._watch_trust) if trusted else None
        for entry in trusted:
            entry.enforce_revocation()

    def _was_edited(self) -> bool:
        return not (self._consent and self._consent.is_live) and self._source.changed()

    async def _reload(self) -> None:
        # Until this has run to its end, the next refresh must start over.
        self._loaded = False
        promoted = self._consent.promoted.get(self._source.path) if self._consent else None
        declarations, self._problems = promoted or self._source.survey()
        if self._problems:
            declarations = self._salvage(declarations)
        self.declarations, options = declarations, self._context.options
        consent = self._consent = self._consent or Consent(declarations, options)
        self._governed |= declarations.manifest.governed or consent.was_governed(declarations.root)
        authority = Authority.of(declarations, options, governed=self._governed)

        specs = {spec.id: spec for spec in declarations.servers if spec.enabled}
        terms = {name: consent.terms(spec, authority) for name, spec in specs.items()}

        def finding(name: str, entry: Entry) -> Finding:
            if name not in specs:
                return Finding.REMOVED
            return Finding.SAME if (entry.spec, entry.terms) == (specs[name], terms[name]) else Finding.CHANGED

        actions = {name: action(entry.state, finding(name, entry)) for name, entry in self.entries.items()}
        self._retire(name for name, due in actions.items() if due in (Action.REPLACE, Action.CLOSE))
        self.entries = {
            name: self.entries.get(name) or Entry(spec, terms[name], self._context, self._publish)
            for name, spec in specs.items()
        }
        # Calls on other threads must never meet an old tool under the new authority, nor stay cleared by the old.
        self._publish()
        self._context.gate.opening = consent.authorities.get(declarations.root)
        self._context.gate.authority = authority
        self._publish()
        try:
            await self._local.update(declarations, authority, consent)
        except DeclarationError as error:
            self._problems = [*self._problems, *error.problems]
        # The old process may hold a port or a lock that its replacement needs.
        if self._closing:
            await asyncio.wait(self._closing)
        self._loaded = True

    def _salvage(self, declarations: Declarations) -> Declarations:
        """What may keep running after a broken edit: servers in sound files, under a sound manifest."""
        broken = {problem.path for problem in self._problems}
        if any(path is None or path.name.lower() in ("agent.yaml", "agent.yml") for path in broken):
            # Its approval block cannot be read, and may be all that holds back one of the operator's own tools.
            manifest = Manifest(approval=ApprovalBlock(default="deny"))
            return replace(declarations, manifest=manifest, servers=(), wasm=(), subagents=())
        return replace(declarations, servers=tuple(spec for spec in declarations.servers if spec.path not in broken))

    async def _attend(self) -> bool:
        """Do what the table asks for each server whose files are as they were. False if they must be read again."""
        for entry in self.entries.values():
            if action(entry.state, entry.finding()) is Action.RECHECK:
                entry.recheck()
        due = [entry for entry in self.entries.values() if action(entry.state, entry.finding()) is Action.CONNECT]
        if self._problems:
            await asyncio.gather(*(entry.close() for entry in due))
        elif due:
            self._publish()
            return await self._connect(due)
        return True

    async def _connect(self, entries: list[Entry]) -> bool:
        """Questions are asked one after another, while the servers already admitted connect."""
        store = TrustStore(self._context.options.home, self.declarations.root)
        manifest = self.declarations.manifest.path
        watched = {manifest, *(entry.spec.path for entry in entries)} if self._context.gate.may_wait else ()
        stamps = {path: stamp(str(path)) for path in watched if path}
        async with asyncio.TaskGroup() as connecting:
            for entry in entries:
                admitted = await entry.admit(self.declarations, store)
                if self.closed:
                    break
                if not admitted:
                    continue
                # An answer does not outlast an edit that was made while a question was open.
                if stamps and any(path and stamp(str(path)) != stamps[path] for path in (manifest, entry.spec.path)):
                    return False
                connecting.create_task(entry.connect())
        return True

    def _retire(self, names: Iterable[str]) -> None:
        for name in list(names):
            closing = background.start(self.entries.pop(name).close())
            self._closing.add(closing)
            closing.add_done_callback(self._closing.discard)

    def _publish(self) -> None:
        offered: list[Tool] = [tool for entry in self.entries.values() for tool in entry.tools.values()]
        offered += () if self.closed else self._local.tools
        by_name: dict[str, Tool] = {tool.name: tool for tool in offered}
        self._clashes = []
        if len(by_name) < len(offered):
            self._clashes = _drop_clashes(offered, by_name)
        self.registry.replace(by_name)
        known = (*(each for entry in self.entries.values() for each in entry.diagnostics), *self._local.diagnostics)
        authority = self._context.gate.authority
        if authority.blocks and self._loaded and not (self.closed or self._problems):
            # Remarks take a pass over every tool, so they are worked out from a snapshot when first read.
            now = self.declarations, authority, list(map(copy, self.entries.values())), tuple(self._local.tools)
            self._diagnostics = cache(lambda: (*known, *approval_remarks(*now)))
        else:
            self._diagnostics = lambda: known

    def _explain_missing(self, name: str) -> FerruleError | None:
        if self.closed:
            return UsageError(CLOSED)
        if not self.was_opened:
            return UsageError(NOT_OPEN)
        self.renew_lists_soon()
        for spec in self.declarations.servers:
            if not spec.enabled and spec.prefixed and str(name).startswith(server_prefix(spec)):
                return UnknownToolError(f"{name} is not offered: its server is disabled", server=spec.id)
        unnamed = [f"\nit may be missing because of this: {problem}" for problem in (*self._problems, *self._clashes)]
        for entry in tuple(self.entries.values()):
            if entry.state is State.NEW and not entry.diagnostics:
                unnamed.append(f"\nit may belong to {entry.spec.id}, which is not connected yet")
            prefix = server_prefix(entry.spec) if entry.spec.prefixed else None
            for diagnostic in (each for each in entry.diagnostics if each.is_missing):
                if diagnostic.tool == name or (not diagnostic.tool and prefix and str(name).startswith(prefix)):
                    return diagnostic.error.with_traceback(None)
                if not diagnostic.tool and not prefix:
                    unnamed.append(f"\nit may belong to a server that was skipped: {diagnostic}")
            listed = entry.server.tools.definitions if entry.server and name not in entry.tools else ()
            if any(name == (prefix or "") + own for own in listed):
                reason = (
                    f"no tool is named {name!r}: the server has it, but a tool filter or a client's rule leaves it out"
                )
                return UnknownToolError(reason, server=entry.spec.id)
        known = {tool.name: tool for tool in self.registry.tools}
        return UnknownToolError(unknown_tool(name, known) + "".join(unnamed)) if unnamed else None


def _drop_clashes(offered: list[Tool], by_name: dict[str, Tool]) -> list[Problem]:
    """Neither of two tools with one name is offered: the caller could not know which it gets."""
    clashes = [(tool, by_name[tool.name]) for tool in offered if by_name[tool.name] is not tool]
    for tool, _ in clashes:
        by_name.pop(tool.name, None)
    fix = "filter one of them out, or rename it"
    return [Problem(f"{one.origin} and {other.origin} both offer the tool {one.name}; {fix}") for one, other in clashes]
