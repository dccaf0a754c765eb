"""The one way from any caller to a tool, a resource or a prompt: the gate, the server's start, observers, the tool."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from ferrule._calls.call import Arguments, Call, Handler
from ferrule._calls.tool import Tool
from ferrule._mcp.results import ToolResult
from ferrule._policy.approval import Decision
from ferrule._policy.gate import Gate
from ferrule._servers.exchange import within

#: Gives the tool that a name stands for now, or raises why there is none.
Find = Callable[[], Tool]


class Pipeline:
    def __init__(self, gate: Gate) -> None:
        self._gate = gate

    def is_clear(self, tool: Tool) -> bool:
        """Whether what `compile` gives is all that a call needs, until the tools are next published."""
        return not self._must_ask(tool) and tool._sleeping_server is None

    def compile(self, tool: Tool) -> Handler:
        """What follows the gate. A stage that is not in use is left out, and so costs nothing."""
        handler = tool._compile()
        return handler if self._gate.reporter.hook is None else self._observed(tool, handler)

    async def run(self, find: Find, call: Call) -> ToolResult:
        """The whole way. Tools may change during any wait, and a call goes only to one that the gate has seen."""
        while True:
            tool = await call.wait(self.permit(find, call.arguments))
            if (server := tool._sleeping_server) is not None:
                start = time.perf_counter()
                try:
                    await start_for(call, server.start(), tool.server)
                except BaseException as error:
                    self._report(tool, type(error).__name__, start)
                    raise
                if not self._is_unchanged(tool, find):
                    continue
            return await self.compile(tool)(call)

    async def permit(self, find: Find, arguments: Arguments, purpose: str = "") -> Tool:
        """Pass the gate for one call, asking if need be. `purpose` tells the approver if the answer covers more."""
        while self._must_ask(tool := find()):
            # One question at a time, so that calls made together are all served by one SESSION answer.
            async with self._gate.turn(tool.server, tool.name):
                if not tool._is_approved:
                    requirement = replace(tool._requirement, note=f"{purpose} {tool._requirement.note}".strip())
                    decision = await self._gate.ask_to_call(
                        tool.name, tool.server, requirement, arguments, tool._aliases
                    )
                    tool._is_approved = decision is not Decision.ONCE
            if self._is_unchanged(tool, find):
                break
        return tool

    def _must_ask(self, tool: Tool) -> bool:
        """Raises DeniedError where there is nothing to ask."""
        asks = self._gate.needs_approval(tool.name, tool._requirement, tool.server, tool.name, tool._aliases)
        return asks and not tool._is_approved

    def _is_unchanged(self, tool: Tool, find: Find) -> bool:
        if is_same := find() is tool:
            # The policy may have tightened to a denial.
            self._must_ask(tool)
        return is_same

    def _observed(self, tool: Tool, handler: Handler) -> Handler:
        async def observe(call: Call) -> ToolResult:
            start = time.perf_counter()
            try:
                result = await handler(call)
            except BaseException as error:
                self._report(tool, type(error).__name__, start)
                raise
            self._report(tool, "is_error" if result.is_error else "ok", start)
            return result

        return observe

    def _report(self, tool: Tool, outcome: str, start: float) -> None:
        self._gate.reporter.report("call", tool.server, tool.name, outcome=outcome, seconds=time.perf_counter() - start)


async def start_for(call: Call, starting: Awaitable[object], server: str | None = None) -> None:
    """The wait counts towards the call's timeout."""
    start = time.monotonic()
    due = None if call.timeout is None else start + call.timeout - call.waited
    await call.wait(within(due, starting, f"{call.name} ran out of {call.timeout or 0:g} s", server))
    call.waited += time.monotonic() - start
