"""One declaration in one session: its state, its server, and the tools that it offers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ferrule._config import Declarations, ServerSpec
from ferrule._config.names import exposed_names, unmatched_filters
from ferrule._policy.authority import Terms
from ferrule._servers.supervisor import Server, for_launch
from ferrule._session.admission import REVOKED, Admission
from ferrule._session.context import Context
from ferrule._session.diagnostics import Diagnostic
from ferrule._session.states import FAILURE_CACHED, Finding, State
from ferrule._support import background
from ferrule._support.audit import EventKind
from ferrule._support.definitions import expanded
from ferrule._tools.mcp import McpTool
from ferrule._trust.store import TrustStore
from ferrule.errors import ConnectError, DeclarationError, DeniedError, EgressError, FerruleError, ProtocolError


class Entry:
    def __init__(self, spec: ServerSpec, terms: Terms, context: Context, on_change: Callable[[], None]) -> None:
        self.spec = spec
        self.terms = terms
        self.state = State.NEW
        self.server: Server | None = None
        self.tools: dict[str, McpTool] = {}
        self.diagnostics: list[Diagnostic] = []
        #: How each tool that is not offered differs from its pin.
        self.withheld: dict[str, str] = {}
        self.admission = Admission(spec, terms, context)
        self._context = context
        self._reporter = context.gate.reporter
        self._on_change = on_change
        self._failed_at = 0.0

    def finding(self) -> Finding:
        """What has happened to it while its files stayed the same. Safe on any thread."""
        if (trust := self.admission.trust) is not None and trust.is_outdated:
            return Finding.RETRUSTED
        expired = self.state is State.FAILED and self._context.clock() - self._failed_at >= FAILURE_CACHED
        return Finding.EXPIRED if expired else Finding.SAME

    async def admit(self, declarations: Declarations, store: TrustStore) -> bool:
        """Pass the gate. Nothing starts until `connect`."""
        self.state = State.NEW
        await self.close()
        try:
            transport = for_launch(self.spec, await self.admission.launch(declarations, store), self._context.options)
        except Exception as error:
            # Whatever is wrong with one declaration, it must not take its peers with it.
            self._fail(error if isinstance(error, FerruleError) else ConnectError(repr(error), server=self.spec.id))
            return False
        self.server = Server(transport, self._context.client, self._reporter)
        return True

    async def connect(self) -> None:
        assert self.server is not None
        # It may have to wait its turn, and what starts then has to be what was approved.
        if self.admission.binds_files:
            self.server.before_restart = self._check_approval
        try:
            await self.server.live_link()
            if self.admission.remember:
                self.remember(self.selected())
        except FerruleError as error:
            if self.state is State.NEW:
                self._fail(error)
            # Not awaited: a server that will not even exit must not hold up its peers.
            background.start(self.server.close())
            return
        self.state = State.READY
        self.server.on_tools = self._tools_changed
        self._offer_tools()

    def remember(self, definitions: dict[str, dict[str, Any]]) -> None:
        """Store the approval, and pin these tools."""
        assert self.admission.trust is not None
        self.admission.trust.remember(definitions)
        self.admission.rests_on_trust = True
        self._reporter.report("trusted", self.spec.id)

    def recheck(self) -> None:
        """Its record was replaced or revoked. If that takes away its approval, it is back where it began."""
        trust = self.admission.trust
        assert trust is not None
        try:
            trust.reload()
        except FerruleError:
            self.state, self.tools = State.NEW, {}
            return
        if self.admission.rests_on_trust and not trust.covers(resolved=True):
            self.state, self.tools = State.NEW, {}
        else:
            self._offer_tools()

    async def close(self) -> None:
        self.tools = {}
        if self.server is not None:
            await self.server.close()

    def enforce_revocation(self) -> None:
        if self.state is State.READY and self.server is not None and self.admission.is_revoked():
            self.server.withdraw(self._refuse(REVOKED))

    async def _check_approval(self) -> None:
        if reason := await self.admission.lapse():
            raise self._refuse(reason)

    def _refuse(self, reason: str) -> DeniedError:
        error = DeniedError(f"{reason}; the next refresh asks again", server=self.spec.id)
        self._fail(error)
        self._on_change()
        return error

    def _fail(self, error: FerruleError) -> None:
        denied = isinstance(error, DeniedError)
        self.state = State.DENIED if denied else State.FAILED
        self._failed_at = self._context.clock()
        self.tools, self.withheld = {}, {}
        self.diagnostics = [Diagnostic(self.spec.id, error.with_traceback(None))]
        kind: EventKind = "url_refused" if isinstance(error, EgressError) else "denied" if denied else "failed"
        self._reporter.report(kind, self.spec.id, reason=error.message)

    def selected(self) -> dict[str, dict[str, Any]]:
        """The definitions that the filter keeps, by exposed name."""
        assert self.server is not None
        definitions = self.server.tools.definitions
        return {name: definitions[own] for own, name in exposed_names(self.spec, list(definitions)).items()}

    def _tools_changed(self) -> None:
        if self.state is State.READY:
            self._offer_tools()
            self._on_change()

    def _offer_tools(self) -> None:
        assert self.server is not None
        server, definitions, rule, trust = self.server, self.selected(), self.terms.call, self.admission.trust
        self.diagnostics = [
            Diagnostic(self.spec.id, ProtocolError(f"the tool {name} is skipped: {why}", server=self.spec.id), name)
            for name, why in server.tools.rejected.items()
        ]
        for entry in unmatched_filters(self.spec, [*server.tools.definitions, *server.tools.rejected]):
            idle = DeclarationError(f"the filter entry {entry!r} matches no tool", server=self.spec.id)
            self.diagnostics.append(Diagnostic(self.spec.id, idle, entry, is_missing=False))
        if server.list_problem:
            stale = ProtocolError(
                f"its tools may have changed, and listing them fails: {server.list_problem}", server=self.spec.id
            )
            self.diagnostics.append(Diagnostic(self.spec.id, stale, "", is_missing=False))
        reported, self.withheld = self.withheld, trust.unpinned(definitions) if trust else {}
        for name, difference in self.withheld.items():
            del definitions[name]
            assert trust is not None
            # A dict cannot be named on a command line, but the folder that it was opened in can.
            fix = f"{trust.command}` again" if self.spec.path else f"ferrule trust --revoke . {self.spec.id}`"
            error = DeniedError(f"{name} is withheld until you run `{fix}: {difference}", server=self.spec.id)
            self.diagnostics.append(Diagnostic(self.spec.id, error, name))
            if reported.get(name) != difference:
                self._reporter.report("withheld", self.spec.id, name)
        # A tool that is unchanged stays the same object, and so keeps its approval.
        kept = {
            name: tool for name, tool in self.tools.items() if expanded(definitions.get(name, {})) == tool.definition
        }
        self.tools = {name: kept.get(name) or McpTool(name, each, server, rule) for name, each in definitions.items()}
