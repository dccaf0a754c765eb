"""One flat set of tools, and the one way to call them: through the gate."""

from __future__ import annotations

import time
from collections.abc import Callable, Coroutine, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ferrule import background
from ferrule.errors import FerruleError, UnknownToolError, UsageError
from ferrule.policy.gate import Gate
from ferrule.protocol.exchange import Progress
from ferrule.protocol.results import ToolResult
from ferrule.tools.base import Arguments, ProgressSink, Tool

_NO_ARGUMENTS: Arguments = {}


@dataclass(slots=True)
class _Contents:
    """Swapped whole, so that a call on another thread never sees half of a change."""

    by_name: dict[str, Tool] = field(default_factory=dict)
    tools: tuple[Tool, ...] = ()
    #: Tools that the gate lets through without another look.
    cleared: dict[str, Tool] = field(default_factory=dict)
    #: Names that an approver has allowed for the session.
    approved: set[str] = field(default_factory=set)


class Registry:
    def __init__(self, gate: Gate, explain_missing: Callable[[str], FerruleError | None] = lambda name: None) -> None:
        self.gate = gate
        self._explain_missing = explain_missing
        self._contents = _Contents()

    @property
    def tools(self) -> tuple[Tool, ...]:
        """The same tuple until the set changes."""
        return self._contents.tools

    def replace(self, by_name: dict[str, Tool]) -> None:
        """Each tool meets the gate afresh. An approval lasts only while its name means the same tool."""
        old = self._contents
        approved = {name for name in tuple(old.approved) if by_name.get(name) is old.by_name[name]}
        self._contents = _Contents(by_name, tuple(by_name.values()), {}, approved)

    def with_tools(self, tools: Iterable[Tool]) -> Registry:
        """A registry of stand-ins for these tools, under the same gate and the approvals given so far."""
        registry = Registry(self.gate, self._explain_missing)
        by_name = {tool.name: tool for tool in tools}
        registry._contents = _Contents(by_name, tuple(by_name.values()), {}, self._contents.approved & by_name.keys())
        return registry

    def find(self, name: str) -> Tool:
        """Raises why the tool is missing: its server's failure, or else UnknownToolError."""
        by_name = self._contents.by_name
        if tool := by_name.get(name):
            return tool
        raise self._explain_missing(name) or UnknownToolError(unknown_tool(name, by_name))

    async def permit(self, name: str, arguments: Arguments = _NO_ARGUMENTS, *, purpose: str = "") -> Tool:
        """Pass the gate for one call, asking if need be. `purpose` tells the approver if the answer covers more."""
        while True:
            contents, tool = self._contents, self.find(name)
            rule = replace(tool.rule, note=f"{purpose} {tool.rule.note}".strip()) if purpose else tool.rule
            lasting = await self.gate.permit_call(name, tool.server, rule, arguments, contents.approved)
            # If the tools changed while the approver was thinking, the answer may be about something else.
            if self._contents is not contents:
                if self._contents.by_name.get(name) is not tool:
                    continue
                self.gate.needs_approval(name, tool.rule, tool.server, name)
                if name in contents.approved:
                    self._contents.approved.add(name)
            elif lasting:
                contents.cleared[name] = tool
            return tool

    async def call(
        self,
        name: str,
        arguments: Arguments | None = None,
        *,
        timeout: float | None = None,
        on_progress: Callable[[Progress], object] | None = None,
    ) -> ToolResult:
        if type(arguments) is not dict:
            arguments = _as_arguments(arguments)
        tool = self._contents.cleared.get(name) or await self.permit(name, arguments)
        invocation = tool._invoke(arguments, timeout, None if on_progress is None else _sink(on_progress))
        if self.gate.reporter.hook is None:
            return await invocation
        with _Observation(self.gate, tool) as observation:
            return observation.of(await invocation)

    def call_blocking(self, name: str, arguments: Arguments | None, timeout: float | None) -> ToolResult:
        if type(arguments) is not dict:
            arguments = _as_arguments(arguments)
        tool = self._contents.cleared.get(name) or background.wait(self.permit(name, arguments))
        if self.gate.reporter.hook is None:
            return tool._invoke_blocking(arguments, timeout)
        with _Observation(self.gate, tool) as observation:
            return observation.of(tool._invoke_blocking(arguments, timeout))


class _Observation:
    """Reports one call to the event hook."""

    def __init__(self, gate: Gate, tool: Tool) -> None:
        self._gate, self._tool = gate, tool
        self._outcome = "ok"

    def __enter__(self) -> _Observation:
        self._start = time.perf_counter()
        return self

    def of(self, result: ToolResult) -> ToolResult:
        self._outcome = "is_error" if result.is_error else "ok"
        return result

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        outcome, seconds = kind.__name__ if kind else self._outcome, time.perf_counter() - self._start
        self._gate.reporter.report("call", self._tool.server, self._tool.name, outcome=outcome, seconds=seconds)


def unknown_tool(name: object, known: Mapping[str, Tool]) -> str:
    from difflib import get_close_matches

    text = str(name)[:200]
    guesses = [other for other in known if other.endswith(f"__{text}")] or get_close_matches(text, known, n=3)
    return f"no tool is named {text!r}" + (f"; did you mean {' or '.join(guesses[:3])}?" if guesses else "")


def _as_arguments(arguments: object) -> Arguments:
    if arguments is None:
        return {}
    if not isinstance(arguments, Mapping):
        raise UsageError(f"a tool's arguments must be a mapping, not {type(arguments).__name__}")
    return arguments


def _sink(on_progress: Callable[[Progress], object]) -> ProgressSink:
    def deliver(params: dict[str, Any]) -> None:
        outcome = on_progress(Progress(params.get("progress") or 0, params.get("total"), params.get("message")))
        if isinstance(outcome, Coroutine):
            background.start(outcome)

    return deliver
