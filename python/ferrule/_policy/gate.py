"""The gate that every connect and every call passes: first the grant, then the policy, then the approver."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn

from ferrule._policy.approval import ApprovalRequest, Approver, Decision, approve_all
from ferrule._policy.authority import Authority, Requirement
from ferrule._support import background
from ferrule._support.audit import Reporter
from ferrule.errors import DeniedError, UsageError

_LOOSENED = "its grant or policy changed after the session opened"
#: The open questions that the running code is answering.
_questions: ContextVar[tuple[object, ...]] = ContextVar("questions", default=())


class Gate:
    def __init__(self, approver: Approver | None, reporter: Reporter) -> None:
        if approver is not None and not callable(approver):
            raise UsageError(f"approve must be a function, such as ferrule.approve_all, not {type(approver).__name__}")
        self.authority = Authority()
        #: What it was when the session, or the parent's, opened.
        self.opening: Authority | None = None
        self.reporter = reporter
        #: Nobody looks at the requests, so there is no need to work out what they would show.
        self.approves_all = approver is approve_all
        #: A question may stay open for a long time.
        self.may_wait = approver is not None and not self.approves_all
        self._approver = approver
        self._prompting = background.AnyLoopLock()
        self._question: object = None

    @property
    def is_answering(self) -> bool:
        """Whether the running code is the approver's own, in the middle of one of this gate's questions."""
        return self._question is not None and self._question in _questions.get()

    def denies(self, name: str, requirement: Requirement, aliases: Sequence[str] = ()) -> bool:
        return not self.authority.allows(requirement) or self.authority.policy(name, requirement, aliases) == "deny"

    def needs_approval(
        self,
        name: str,
        requirement: Requirement,
        server: str | None,
        tool: str | None = None,
        aliases: Sequence[str] = (),
    ) -> bool:
        """Raises DeniedError for a missing grant or a `deny`, which no approver can override."""
        if not self.authority.allows(requirement):
            fix = "add it under capabilities.defaults in agent.yaml"
            self._deny(f"the capability {requirement.capability} is not granted; {fix}", server, tool)
        if requirement.policy == "deny":
            self._deny(f"{name} is set to deny, by its approval_policy", server, tool)
        policy = self.authority.policy(name, requirement, aliases)
        if policy == "deny":
            cause = f"{name} is set to deny, by an approval block in agent.yaml or the host options"
            self._deny(f"{cause}; to allow it, put `{name}: auto` under that block's tools", server, tool)
        return policy == "prompt" or (server is None and self._was_loosened(name, requirement, aliases))

    async def ask_to_call(
        self,
        name: str,
        server: str | None,
        requirement: Requirement,
        arguments: Mapping[str, Any],
        aliases: Sequence[str],
    ) -> Decision:
        """The caller holds the `turn`."""
        loosened = server is None and self._was_loosened(name, requirement, aliases)
        note = "; ".join(filter(None, (requirement.note, _LOOSENED if loosened else "")))
        summary = f"call {name}" + (f" on {server}" if server else "") + (f" ({note})" if note else "")
        request = ApprovalRequest(
            kind="call", server=server, tool=name, arguments=arguments, risk=requirement.risk, summary=summary
        )
        return await self._ask(request, f": {_LOOSENED}" if loosened else ", or set its policy to auto")

    async def permit_connect(self, request: ApprovalRequest, trust_command: str) -> Decision:
        async with self.turn(request.server, None):
            return await self._ask(request, f", or run `{trust_command}` once")

    def turn(self, server: str | None, tool: str | None) -> background.AnyLoopLock:
        if self.is_answering:
            self._deny("the approver needs this, and cannot be asked about it before it has answered", server, tool)
        return self._prompting

    def _was_loosened(self, name: str, requirement: Requirement, aliases: Sequence[str]) -> bool:
        """A server is asked about again when its authority changes. A tool without one has only its calls to ask at."""
        if (opening := self.opening) is None or opening == self.authority:
            return False
        then, now = (authority.policy(name, requirement, aliases) for authority in (opening, self.authority))
        return not opening.allows(requirement) or then not in ("auto", now)

    async def _put(self, approver: Approver, request: ApprovalRequest) -> object:
        self._question = object()
        token = _questions.set((*_questions.get(), self._question))
        try:
            return await background.call_back(approver, request)
        finally:
            self._question = None
            _questions.reset(token)

    async def _ask(self, request: ApprovalRequest, hint: str) -> Decision:
        action = "to connect" if request.kind == "connect" else f"to call {request.tool}"
        about = request.server, request.tool
        if self._approver is None:
            changes = "".join(f"\n  changed since it was trusted: {change}" for change in request.changes)
            self._deny(f"approval is needed {action}; pass --yes (in Python, approve=){hint}{changes}", *about)
        try:
            # The trip to the caller's thread would only fetch the same answer.
            answer = approve_all(request) if self.approves_all else await self._put(self._approver, request)
        except Exception as error:
            self._deny(f"the approver raised {error!r} when asked {action}", *about)
        decision = Decision.ONCE if answer is True else answer
        if decision is False or decision is Decision.DENY:
            self._deny(f"approval {action} was refused", *about)
        if not isinstance(decision, Decision):
            why = f"the approver returned {type(answer).__name__}, not a Decision or a bool"
            self._deny(f"approval {action} was refused: {why}", *about)
        self.reporter.report("approved", request.server, request.tool, by=decision.value, summary=request.summary)
        return decision

    def _deny(self, reason: str, server: str | None, tool: str | None) -> NoReturn:
        # A server's entry reports a refused connect, along with those that are not the gate's.
        if tool is not None:
            self.reporter.report("denied", server, tool, reason=reason)
        raise DeniedError(reason, server=server)
