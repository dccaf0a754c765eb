"""Runs rows. This is the same code on one machine and on every Ray worker."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Collection
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import perf_counter

from ferrule._calls.registry import Registry
from ferrule._calls.tool import Tool
from ferrule._core import scrub
from ferrule._mcp.results import ToolResult
from ferrule._servers.supervisor import Server
from ferrule._session.session import Session
from ferrule._tools.mcp import McpTool
from ferrule._tools.subagent import SubagentFailure, SubagentTool, reply
from ferrule.agent import Agent, Answer, ToolCall
from ferrule.agent._messages import scrubbed
from ferrule.agent._results import result_message
from ferrule.batch._approvals import Approvals
from ferrule.batch._copies import Copy, Isolated, Pool, PooledTool, Replicas, taken
from ferrule.batch._pacing import PacedProvider, Pacer
from ferrule.batch._records import Fault, Record, fault_of, make_record
from ferrule.batch._rows import Row
from ferrule.batch._scope import Scope, current
from ferrule.batch._settings import Settings
from ferrule.errors import ConnectError, DeniedError, UsageError

#: Servers starting at once. Many more, and slow starters would time each other out.
_STARTS_PER_CORE = 4


@dataclass(frozen=True, slots=True)
class Needs:
    """What the input asks of the agent. A model may call any tool."""

    model: bool
    tools: Collection[str] = ()

    def covers(self, tool: Tool) -> bool:
        return self.model or tool.name in self.tools


class Runner:
    _agent: Agent
    _registry: Registry

    def __init__(self, settings: Settings, approvals: Approvals, notify: Callable[[str], object]) -> None:
        #: For each tool, subagents' too: whether rows may call it.
        self.offer: dict[str, bool] = {}
        self._settings, self._approvals, self._notify = settings, approvals, notify
        self._pacer = Pacer(settings)
        self._declared: set[str] = set()
        self._stack = AsyncExitStack()

    async def open(self, session: Session, needs: Needs) -> None:
        """Connect, and ask every question that a row could raise. It has to be closed even if this fails."""
        self._starts = asyncio.Semaphore(max(session.options.max_discovery, _STARTS_PER_CORE * (os.cpu_count() or 1)))
        self._agent, self._registry = await self._prepare(session, needs, "")
        self._approvals.seal()
        if not isinstance(self._settings.share, bool) and (unknown := set(self._settings.share) - self._declared):
            known = ", ".join(sorted(self._declared)) or "none"
            raise UsageError(f"--share names {min(unknown)!r}, which is no server's id; the agent has {known}")

    async def close(self) -> None:
        await self._stack.aclose()

    async def run(self, job: str, row: Row, deliver: Callable[[Record], object]) -> None:
        """Delivers the row's record, whatever went wrong. Returns once the row's own servers are gone."""
        scope, start, result = Scope(), perf_counter(), None
        copies: dict[Pool, Copy] = {}
        current.set(scope)
        taken.set(copies)
        fault: Fault | None
        if row.problem:
            fault = {"kind": "input", "type": "BadRow", "message": scrub(f"line {row.line}: {row.problem}")}
        elif self._settings.row_timeout is None:
            fault, result = await self._attempt(row, scope.answer)
        else:
            fault, result = await self._attempt_in_time(row, scope)
        scope.timings.total = perf_counter() - start
        record = make_record(job, row, scope.answer, scope.timings, fault)
        if result is not None and result.structured is not None:
            record["structured"] = scrubbed(result.structured)
        if result is not None and any(block.get("text") is None for block in result.content):
            record["content"] = scrubbed(result.content)
        deliver(record)
        for pool, copy in copies.items():
            await pool.give_back(copy)

    async def _attempt_in_time(self, row: Row, scope: Scope) -> tuple[Fault | None, ToolResult | None]:
        try:
            async with asyncio.timeout(self._settings.row_timeout) as scope.deadline:
                return await self._attempt(row, scope.answer)
        except TimeoutError:
            message = f"the row did not finish in {self._settings.row_timeout:g} s (--row-timeout)"
            return {"kind": "infrastructure", "type": "RowTimeout", "message": message}, None
        finally:
            scope.deadline = None

    async def _attempt(self, row: Row, answer: Answer) -> tuple[Fault | None, ToolResult | None]:
        try:
            if row.tool:
                return await self._call({"id": "call_0", "name": row.tool, "arguments": row.arguments}, answer)
            await self._agent.run(self._registry, row.prompt or "", raise_faults=True, into=answer)
        except (Exception, asyncio.CancelledError) as error:
            # A cancellation that nobody asked for is a tool's or a provider's bug, and must not lose the row.
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError from None
            fault = fault_of(error)
            if fault["kind"] == "input":
                fault["message"] = f"line {row.line}: {fault['message']}"
            return fault, None
        return None, None

    async def _call(self, call: ToolCall, answer: Answer) -> tuple[Fault | None, ToolResult | None]:
        assert isinstance(call["arguments"], dict)
        answer.messages.append({"role": "assistant", "content": "", "tool_calls": [scrubbed(call)]})
        start = perf_counter()
        try:
            result = await self._registry.call(call["name"], call["arguments"])
        finally:
            answer.tool_seconds = perf_counter() - start
        answer.messages.append(await result_message(call, result, self._agent.options.limits.max_result_chars))
        answer.output = scrub(result.full_text)
        if result.is_error:
            if isinstance(result, SubagentFailure):
                raise result.error
            return {"kind": "tool", "type": "ToolError", "message": answer.output}, result
        return None, result

    async def _prepare(self, session: Session, needs: Needs, path: str) -> tuple[Agent, Registry]:
        """`path` names a subagent by the way to it."""
        await self._stack.enter_async_context(session)
        self._declared.update(spec.id for spec in session.declarations.servers)
        self._check_skipped(session, needs)
        agent = session.agent
        if needs.model:
            agent = Agent(session.declarations, agent.options, provider=PacedProvider(agent.provider, self._pacer))
        pools = {name: self._pool(server) for name, server in session.servers.items()}
        tools: list[Tool] = []
        for tool in session.tools:
            allowed = self.offer[path + tool.name] = needs.covers(tool) and await self._settle(session, tool)
            if isinstance(tool, McpTool) and (pool := pools[tool.server]):
                tool = PooledTool(tool, pool)
            elif (
                isinstance(tool, SubagentTool)
                and allowed
                and path.count("/") < session.options.limits.max_subagent_depth
            ):
                folder = Path(tool.origin)
                child = session.child(folder)
                prepared = await self._prepare(child, Needs(model=True), f"{path}{tool.name}/")
                delegate = partial(_delegate, *prepared, [each for each in child.diagnostics if each.is_missing])
                tool = tool.run_by(delegate)
            tools.append(tool)
        return agent, session.registry.with_tools(tools)

    def _check_skipped(self, session: Session, needs: Needs) -> None:
        for diagnostic in session.diagnostics:
            self._notify(diagnostic.notice)
        self._approvals.check()
        skipped = [each for each in session.diagnostics if each.tool is None]
        failed = [each.server for each in skipped if not isinstance(each.error, DeniedError)]
        if skipped and not session.servers:
            raise (ConnectError if failed else DeniedError)("no server connected")
        if failed and needs.model:
            advice = "fix it, or disable it to run without"
            raise ConnectError(f"every answer would be given without the tools of {', '.join(failed)}; {advice}")

    async def _settle(self, session: Session, tool: Tool) -> bool:
        try:
            await session.registry.permit(tool.name)
        except DeniedError:
            self._approvals.check()
            return False
        return True

    def _pool(self, server: Server) -> Pool | None:
        settings = self._settings
        pool: Pool
        if not settings.shares(server.spec.id):
            pool = Isolated(server, self._starts, min(settings.spares, settings.concurrency))
        elif settings.replicas > 1:
            pool = Replicas(server, self._starts, settings.replicas)
        else:
            return None
        self._stack.push_async_callback(pool.close)
        return pool


async def _delegate(agent: Agent, registry: Registry, missing: Collection[object], folder: Path, prompt: str) -> str:
    """One turn of a subagent, which has servers of its own for that long. Its tokens count as the row's."""
    scope, answer = current.get(), Answer()
    copies: dict[Pool, Copy] = {}
    token = taken.set(copies)
    try:
        await agent.run(registry, prompt, raise_faults=True, into=answer)
        return reply(answer.output, answer.finish, missing)
    finally:
        taken.reset(token)
        scope.answer.usage.input_tokens += answer.usage.input_tokens
        scope.answer.usage.output_tokens += answer.usage.output_tokens
        for pool, copy in copies.items():
            await pool.give_back(copy)
