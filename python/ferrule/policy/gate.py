"""The gate that every connect and every call passes: first the grant, then the policy, then the approver."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

from ferrule import background
from ferrule.errors import DeniedError
from ferrule.policy.approval import ApprovalRequest, Approver, Decision, approve_all
from ferrule.policy.authority import Authority, Rule
from ferrule.policy.events import Reporter


class Gate:
    def __init__(self, approver: Approver | None, reporter: Reporter) -> None:
        self.authority = Authority()
        self.reporter = reporter
        #: Nobody looks at the requests, so there is no need to work out what they would show.
        self.approves_all = approver is approve_all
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
        return policy == "prompt"

    async def permit_call(
        self, name: str, server: str | None, rule: Rule, arguments: Mapping[str, Any], approved: set[str]
    ) -> bool:
        """Returns whether the answer holds for later calls too. `approved` is where such answers are kept."""
        if not self.needs_approval(name, rule, server, name) or name in approved:
            return True
        # One question at a time, so that calls made together are all served by one SESSION answer.
        async with self._prompting:
            if name not in approved:
                summary = (
                    f"call {name}" + (f" on {server}" if server else "") + (f" ({rule.note})" if rule.note else "")
                )
                request = ApprovalRequest(
                    kind="call", server=server, tool=name, arguments=arguments, risk=rule.risk, summary=summary
                )
                if await self._ask(request) is Decision.ONCE:
                    return False
                approved.add(name)
        return True

    async def permit_connect(self, request: ApprovalRequest) -> Decision:
        async with self._prompting:
            return await self._ask(request)

    async def _ask(self, request: ApprovalRequest) -> Decision:
        action = "to connect" if request.kind == "connect" else f"to call {request.tool}"
        about = request.server, request.tool
        if self._approver is None:
            trust = ", or run `ferrule trust` once" if request.kind == "connect" else ", or set its policy to auto"
            changes = "".join(f"\n  changed since it was trusted: {change}" for change in request.changes)
            self._deny(f"approval is needed {action}; pass --yes (in Python, approve=){trust}{changes}", *about)
        try:
            # The trip to the caller's thread would only fetch the same answer.
            answer = approve_all(request) if self.approves_all else await background.call_back(self._approver, request)
        except Exception as error:
            self._deny(f"the approver raised {error!r} when asked {action}", *about)
        decision = Decision.ONCE if answer is True else answer
        if not isinstance(decision, Decision) or decision is Decision.DENY:
            self._deny(f"approval {action} was refused", *about)
        self.reporter.report("approved", request.server, request.tool, by=decision.value, summary=request.summary)
        return decision

    def _deny(self, reason: str, server: str | None, tool: str | None) -> NoReturn:
        # The catalog reports a connect's refusal, along with those that are not the gate's.
        if tool is not None:
            self.reporter.report("denied", server, tool, reason=reason)
        raise DeniedError(reason, server=server)
