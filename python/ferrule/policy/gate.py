"""The gate that every connect and every call passes: first the grant, then the policy, then the approver."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

from ferrule import background
from ferrule.errors import DeniedError, UsageError
from ferrule.policy.approval import ApprovalRequest, Approver, Decision, approve_all
from ferrule.policy.authority import Authority, Rule
from ferrule.policy.events import Reporter

_LOOSENED = "its grant or policy changed after the session opened"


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

    def needs_approval(self, name: str, rule: Rule, server: str | None, tool: str | None = None) -> bool:
        """Raises DeniedError for a missing grant or a `deny`, which no approver can override."""
        if not self.authority.allows(rule):
            fix = "add it under capabilities.defaults in agent.yaml"
            self._deny(f"the capability {rule.capability} is not granted; {fix}", server, tool)
        policy = self.authority.policy(name, rule)
        if policy == "deny":
            self._deny(f"{name} is set to deny, by its approval_policy or an approval block", server, tool)
        return policy == "prompt" or (server is None and self._was_loosened(name, rule))

    async def permit_call(
        self, name: str, server: str | None, rule: Rule, arguments: Mapping[str, Any], approved: set[str]
    ) -> bool:
        """Returns whether the answer holds for later calls too. `approved` is where such answers are kept."""
        if not self.needs_approval(name, rule, server, name) or name in approved:
            return True
        # One question at a time, so that calls made together are all served by one SESSION answer.
        async with self._prompting:
            if name not in approved:
                loosened = server is None and self._was_loosened(name, rule)
                note = "; ".join(filter(None, (rule.note, _LOOSENED if loosened else "")))
                summary = f"call {name}" + (f" on {server}" if server else "") + (f" ({note})" if note else "")
                request = ApprovalRequest(
                    kind="call", server=server, tool=name, arguments=arguments, risk=rule.risk, summary=summary
                )
                hint = f": {_LOOSENED}" if loosened else ", or set its policy to auto"
                if await self._ask(request, hint) is Decision.ONCE:
                    return False
                approved.add(name)
        return True

    async def permit_connect(self, request: ApprovalRequest, trust_command: str) -> Decision:
        async with self._prompting:
            return await self._ask(request, f", or run `{trust_command}` once")

    def _was_loosened(self, name: str, rule: Rule) -> bool:
        """A server is asked about again when its authority changes. A tool without one has only its calls to ask at."""
        if (opening := self.opening) is None or opening == self.authority:
            return False
        return not opening.allows(rule) or opening.policy(name, rule) not in ("auto", self.authority.policy(name, rule))

    async def _ask(self, request: ApprovalRequest, hint: str) -> Decision:
        action = "to connect" if request.kind == "connect" else f"to call {request.tool}"
        about = request.server, request.tool
        if self._approver is None:
            changes = "".join(f"\n  changed since it was trusted: {change}" for change in request.changes)
            self._deny(f"approval is needed {action}; pass --yes (in Python, approve=){hint}{changes}", *about)
        try:
            # The trip to the caller's thread would only fetch the same answer.
            answer = approve_all(request) if self.approves_all else await background.call_back(self._approver, request)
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
        # The catalog reports a connect's refusal, along with those that are not the gate's.
        if tool is not None:
            self.reporter.report("denied", server, tool, reason=reason)
        raise DeniedError(reason, server=server)
