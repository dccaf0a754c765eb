"""One declaration in one session: its way through the gate, its server, and the tools that it offers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ferrule import background
from ferrule.catalog.context import Context
from ferrule.catalog.diagnostics import Diagnostic
from ferrule.catalog.states import State
from ferrule.declarations import Declarations, ServerSpec
from ferrule.declarations.names import exposed_names
from ferrule.errors import DeniedError, EgressError, FerruleError, ProtocolError
from ferrule.policy import launch as launches
from ferrule.policy.approval import ApprovalRequest, Decision
from ferrule.policy.authority import Terms
from ferrule.policy.egress import check_url
from ferrule.policy.events import EventKind, Reporter
from ferrule.policy.launch import Launch
from ferrule.policy.trust import Trust
from ferrule.protocol.server import Server
from ferrule.protocol.transport import for_launch
from ferrule.tools.mcp import McpTool


class Entry:
    def __init__(self, spec: ServerSpec, terms: Terms, context: Context, on_change: Callable[[], None]) -> None:
        self.spec = spec
        self.terms = terms
        self.state = State.NEW
        self.tried_at = 0.0
        self.server: Server | None = None
        self.tools: dict[str, McpTool] = {}
        self.diagnostics: list[Diagnostic] = []
        self._context = context
        self._on_change = on_change
        #: What the approver has allowed for the whole session.
        self._approved: set[tuple[str, str]] = set()
        self._trust: Trust | None = None
        self._remember = False

    async def admit(self, declarations: Declarations) -> bool:
        """Pass the gate, in its order. Until the approval no variable is read; until the end nothing starts."""
        await self.close()
        try:
            launch = await self._admit(declarations)
            self.server = Server(
                for_launch(self.spec, launch, self._context.options), self._context.client, self._reporter
            )
        except FerruleError as error:
            self._fail(error)
            return False
        return True

    async def connect(self) -> None:
        assert self.server is not None
        try:
            await self.server.live_link()
            if self._trust is not None and self._remember:
                self._trust.remember(self.server.transport.launch, self._selected())
        except FerruleError as error:
            self._fail(error)
            # Not awaited: a server that will not even exit must not hold up its peers.
            background.start(self.server.close())
            return
        self.state = State.READY
        self.server.on_tools, self.server.before_restart = self._tools_changed, self._check_files
        self._offer_tools()

    async def close(self) -> None:
        self.tools = {}
        if self.server is not None:
            await self.server.close()

    @property
    def _reporter(self) -> Reporter:
        return self._context.gate.reporter

    async def _admit(self, declarations: Declarations) -> Launch:
        spec, rule, options = self.spec, self.terms.connect, self._context.options
        asks = self._context.gate.needs_approval(rule.capability, rule, spec.id)
        preview = launches.preview(spec, declarations.root, options, confine_cwd=rule.needs_grant)
        if preview.url is not None and not preview.deferred:
            check_url(preview.url, options, spec.id)
        self._trust = Trust(options, declarations.root, spec, self.terms, preview) if asks else None
        self._remember = False
        await self._approve(preview.summary, None)

        inputs = await self._read_inputs(declarations)
        launch = launches.resolve(spec, declarations.root, options, confine_cwd=rule.needs_grant, inputs=inputs)
        if launch.url is not None:
            check_url(launch.url, options, spec.id)
        if preview.deferred:
            await self._approve(launch.summary, launch)
        return launch

    async def _approve(self, summary: str, launch: Launch | None) -> None:
        if (trust := self._trust) is None:
            return
        subject = summary, trust.files_digest
        if trust.covers(launch):
            self._reporter.report("approved", self.spec.id, by="trust", summary=summary)
        elif subject not in self._approved:
            changes = trust.changes(launch)
            request = ApprovalRequest(
                kind="connect", server=self.spec.id, risk=self.spec.risk, summary=summary, changes=changes
            )
            decision = await self._context.gate.permit_connect(request)
            self._remember = decision is Decision.ALWAYS
            if decision is not Decision.ONCE:
                self._approved.add(subject)

    async def _read_inputs(self, declarations: Declarations) -> dict[str, str]:
        if (read := self._context.read_input) is None:
            return {}
        questions = {name: declarations.inputs.get(name, name) for name in launches.input_ids(self.spec)}
        return {name: await background.call_back(read, name, question) for name, question in questions.items()}

    def _check_files(self) -> None:
        """A restart runs whatever is on disk now, which has to be what was approved."""
        if self._trust is not None and (edited := self._trust.edited_files()):
            message = f"{', '.join(edited)} changed since it was approved; the next refresh asks again"
            error = DeniedError(message, server=self.spec.id)
            self._fail(error)
            self._on_change()
            raise error

    def _fail(self, error: FerruleError) -> None:
        denied = isinstance(error, DeniedError)
        self.state = State.DENIED if denied else State.FAILED
        self.tried_at = self._context.clock()
        self.tools, self.diagnostics = {}, [Diagnostic(self.spec.id, error.with_traceback(None))]
        kind: EventKind = "url_refused" if isinstance(error, EgressError) else "denied" if denied else "failed"
        self._reporter.report(kind, self.spec.id, reason=error.message)

    def _selected(self) -> dict[str, dict[str, Any]]:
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
        server, definitions, rule = self.server, self._selected(), self.terms.call
        self.diagnostics = [
            Diagnostic(self.spec.id, ProtocolError(f"the tool {name} is skipped: {why}", server=self.spec.id), name)
            for name, why in server.tools.rejected.items()
        ]
        for name, difference in (self._trust.unpinned(definitions) if self._trust else {}).items():
            del definitions[name]
            message = f"{name} is withheld until you run `ferrule trust` again: {difference}"
            self.diagnostics.append(Diagnostic(self.spec.id, DeniedError(message, server=self.spec.id), name))
            self._reporter.report("withheld", self.spec.id, name)
        # A tool that is unchanged stays the same object, and so keeps its approval.
        kept = {name: tool for name, tool in self.tools.items() if definitions.get(name) == tool.definition}
        self.tools = {name: kept.get(name) or McpTool(name, each, server, rule) for name, each in definitions.items()}
