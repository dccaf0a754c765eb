"""One declaration in one session: its way through the gate, its servers, and the tools that it offers."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from enum import Enum, auto
from functools import cached_property

from ferrule._config import Declarations, ServerSpec
from ferrule._config.launch import Resolver
from ferrule._config.names import exposed_names, unmatched_filters
from ferrule._mcp.link import Link
from ferrule._mcp.transport import Transport
from ferrule._policy.authority import Terms
from ferrule._policy.ineffective import SERVER_METHODS
from ferrule._servers.pool import Pool
from ferrule._servers.reply_cache import ReplyCache
from ferrule._servers.stdio import StdioTransport
from ferrule._servers.stored_listing import StoredListing
from ferrule._servers.supervisor import Server
from ferrule._session.admission import REVOKED, Admission
from ferrule._session.context import Context
from ferrule._session.diagnostics import Diagnostic
from ferrule._support import background
from ferrule._tools.mcp import McpTool, is_same
from ferrule._tools.resources import ServerMethod
from ferrule._trust.pins import INSTRUCTIONS
from ferrule._trust.store import TrustStore
from ferrule.errors import ConnectError, DeclarationError, DeniedError, FerruleError, ProtocolError

#: Seconds for which a failure stands before the server is tried again.
_FAILURE_STANDS = 30.0


class Status(Enum):
    NEW = auto()
    #: Its tools are on offer, whether or not its server is running.
    READY = auto()
    FAILED = auto()
    DENIED = auto()


class Entry:
    #: These are set once it has been admitted.
    server: Server
    pool: Pool | None = None

    def __init__(self, spec: ServerSpec, terms: Terms, context: Context, on_change: Callable[[], None]) -> None:
        self.spec = spec
        self.terms = terms
        self.status = Status.NEW
        self.tools: dict[str, McpTool] = {}
        self.diagnostics: list[Diagnostic] = []
        #: How each tool that is not offered differs from its pin.
        self.withheld: dict[str, str] = {}
        #: What a model may be told of the server. Empty while they are withheld.
        self.instructions = ""
        #: How its instructions differ from their pin, if they do.
        self.withheld_instructions: str | None = None
        self.admission = Admission(spec, terms, context)
        self._context = context
        self._reporter = context.gate.reporter
        self._on_change = on_change
        self._failed_at = 0.0

    @cached_property
    def methods(self) -> dict[str, ServerMethod]:
        """For its resources and prompts."""
        cache = ReplyCache()
        return {method: ServerMethod(self.server, method, self.terms.call, cache) for method in SERVER_METHODS}

    @property
    def has_new_trust(self) -> bool:
        """Whether its trust record was replaced or revoked since it was read."""
        return (trust := self.admission.trust) is not None and trust.is_outdated

    @property
    def is_due(self) -> bool:
        """Whether a refresh is to put it through the gate and connect it. An approval for the session still counts."""
        if self.status is Status.FAILED:
            return self.has_new_trust or self._context.clock() - self._failed_at >= _FAILURE_STANDS
        return self.status is not Status.READY

    async def admit(self, declarations: Declarations, store: TrustStore, resolver: Resolver) -> bool:
        """Pass the gate. Nothing starts until `connect`."""
        self.status = Status.NEW
        await self.close()
        try:
            launch = await self.admission.launch(declarations, store, resolver)
            transport = _transport_class(self.spec)(self.spec, launch, self._context.options)
        except Exception as error:
            # Whatever is wrong with one declaration, it must not take its peers with it.
            self._fail(error if isinstance(error, FerruleError) else ConnectError(repr(error), server=self.spec.id))
            return False
        self.server = Server(transport, self._context.client, self._reporter)
        self.pool = Pool(self.server)
        self._stored = StoredListing(transport, elicits=bool(self._context.client.capabilities))
        vars(self).pop("methods", None)
        # It may have to wait its turn, or for its first call, and what starts then has to be what was approved.
        if self.admission.binds_files:
            self.server.before_start = self._check_approval
        return True

    def offer_unstarted(self) -> bool:
        """Offer the tools that this very declaration last listed, if those are known. New pins need a live listing."""
        if self.admission.should_store or (listing := self._stored.read()) is None:
            return False
        self.server.tools.listing = listing
        self._become_ready()
        return True

    async def connect(self, start: asyncio.Task[Link] | None = None) -> None:
        """`start` is one that has already begun."""
        try:
            await self.server.outcome_of(start)
            if self.admission.should_store:
                self.remember(self.selected(), self.server.tools.listing.instructions)
        except FerruleError as error:
            if self.status in (Status.NEW, Status.READY):
                # The supervisor reports a start that fails.
                self._fail(error, report=not self.server.is_asleep)
            # Not awaited: a server that will not even exit must not hold up its peers.
            background.start(self.server.close())
        else:
            self._become_ready()
            self._stored.write(self.server.tools.listing)

    def remember(self, definitions: dict[str, bytes], instructions: str) -> None:
        """Store the approval, and pin these tools and instructions."""
        assert self.admission.trust is not None
        self.admission.trust.remember(definitions, instructions)
        self.admission.rests_on_trust = True
        self._reporter.report("trusted", self.spec.id)

    def recheck(self) -> None:
        """Its record was replaced or revoked. If that takes away its approval, it is back where it began."""
        if self.admission.still_holds():
            self._offer_tools()
        else:
            self.status, self.tools = Status.NEW, {}

    async def close(self) -> None:
        self.tools = {}
        if self.pool is not None:
            await self.pool.close()

    def enforce_revocation(self) -> None:
        if self.status is Status.READY and self.pool is not None and self.admission.is_revoked():
            self._fail(error := self._refusal(REVOKED))
            background.start(self.pool.close(error))
            self._on_change()

    def selected(self) -> dict[str, bytes]:
        """The definitions that the filter keeps, by exposed name."""
        listed = self.server.tools.listing.items
        names = exposed_names(self.spec, list(listed))
        return dict(zip(names.values(), map(listed.__getitem__, names), strict=True))

    async def _check_approval(self) -> None:
        if reason := await self.admission.why_outdated():
            self._fail(error := self._refusal(reason), report=False)
            self._on_change()
            raise error

    def _refusal(self, reason: str) -> DeniedError:
        return DeniedError(f"{reason}; the next refresh asks again", server=self.spec.id)

    def _fail(self, error: FerruleError, *, report: bool = True) -> None:
        self.status = Status.DENIED if isinstance(error, DeniedError) else Status.FAILED
        self._failed_at = self._context.clock()
        self.tools, self.withheld, self.withheld_instructions = {}, {}, None
        self.diagnostics = [Diagnostic(self.spec.id, error.with_traceback(None))]
        if report:
            self._reporter.failure(self.spec.id, error)

    def _become_ready(self) -> None:
        self.status, self.server.tools.on_change = Status.READY, self._tools_changed
        self._offer_tools()

    def _tools_changed(self) -> None:
        if self.status is Status.READY:
            self._offer_tools()
            self._on_change()
            self._stored.write(self.server.tools.listing)

    def _offer_tools(self) -> None:
        assert self.pool is not None
        server, definitions, trust = self.spec.id, self.selected(), self.admission.trust
        listing = self.server.tools.listing
        self.diagnostics = [
            Diagnostic(server, ProtocolError(f"the tool {name} is skipped: {why}", server=server), name)
            for name, why in listing.rejected.items()
        ]
        for entry in unmatched_filters(self.spec, [*listing.items, *listing.rejected]):
            unused = DeclarationError(f"the filter entry {entry!r} matches no tool", server=server)
            self.diagnostics.append(Diagnostic(server, unused, entry, is_missing=False))
        if problem := self.server.tools.problem:
            stale = ProtocolError(f"its tools may have changed, and listing them fails: {problem}", server=server)
            self.diagnostics.append(Diagnostic(server, stale, "", is_missing=False))
        reported, self.withheld = self.withheld, trust.unpinned(definitions) if trust else {}
        for name, difference in self.withheld.items():
            del definitions[name]
            error = self._withholding(f"{name} is", difference)
            self.diagnostics.append(Diagnostic(server, error, name))
            if reported.get(name) != difference:
                self._reporter.report("withheld", server, name)
        tools = {name: McpTool(name, json, self.pool, self.terms.call) for name, json in definitions.items()}
        # A tool that is unchanged stays the same object, and so keeps its approval.
        tools |= {name: old for name, old in self.tools.items() if name in tools and is_same(old, definitions[name])}
        self.tools = tools
        self._offer_instructions()

    def _offer_instructions(self) -> None:
        instructions, trust = self.server.tools.listing.instructions, self.admission.trust
        difference = trust.unpinned_instructions(instructions) if trust else None
        reported, self.withheld_instructions = self.withheld_instructions, difference
        self.instructions = "" if difference else instructions
        if difference:
            # They can run to pages, and every command prints this. `ferrule trust` shows the whole diff.
            error = self._withholding("its instructions for the model are", difference.partition("\n")[0])
            self.diagnostics.append(Diagnostic(self.spec.id, error, INSTRUCTIONS, is_missing=False))
            if reported != difference:
                self._reporter.report("withheld", self.spec.id)

    def _withholding(self, subject: str, difference: str) -> DeniedError:
        server, trust = self.spec.id, self.admission.trust
        assert trust is not None
        # A dict cannot be named on a command line, but the folder that it was opened in can.
        fix = f"{trust.command}` again" if self.spec.path else f"ferrule trust --revoke . {server}`"
        return DeniedError(f"{subject} withheld until you run `{fix}: {difference}", server=server)


def _transport_class(spec: ServerSpec) -> type[Transport]:
    if spec.url is None:
        return StdioTransport
    from ferrule._mcp.http_transport import HttpTransport

    return HttpTransport
