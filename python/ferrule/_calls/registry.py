"""One flat set of tools, and the one way to call them: through the gate."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Literal

from ferrule._calls.progress import Progress, ProgressRelay
from ferrule._calls.tool import Arguments, Tool
from ferrule._mcp.results import ToolResult
from ferrule._policy.gate import Gate
from ferrule._support import background
from ferrule.errors import FerruleError, UnknownToolError, UsageError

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
    #: The tools that a model is offered, and why each of the others is not. Worked out on first use.
    offer: tuple[tuple[Tool, ...], dict[str, str]] | None = None


class Registry:
    def __init__(self, gate: Gate, explain_missing: Callable[[str], FerruleError | None] = lambda name: None) -> None:
        self.gate = gate
        self._explain_missing = explain_missing
        self._contents = _Contents()
        #: The marks that adapters have shown their models: in place of a secret, or as a text's own.
        self.marks_shown: set[Literal["secret", "verbatim"]] = set()

    @property
    def tools(self) -> tuple[Tool, ...]:
        """The same tuple until the set changes."""
        return self._contents.tools

    @property
    def offered(self) -> tuple[Tool, ...]:
        """Those that a model is told of: the same tuple until the set changes."""
        return (self._contents.offer or self._offer())[0]

    @property
    def hidden(self) -> Mapping[str, str]:
        """Each of the others, by name: `denied`, `app-only` or `task-only`."""
        return (self._contents.offer or self._offer())[1]

    def _offer(self) -> tuple[tuple[Tool, ...], dict[str, str]]:
        contents, hidden = self._contents, {}
        for tool in contents.tools:
            if reason := "denied" if self.gate.denies(tool.name, tool.rule, tool.aliases) else tool.not_for_models:
                hidden[tool.name] = reason
        contents.offer = tuple(tool for tool in contents.tools if tool.name not in hidden), hidden
        return contents.offer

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

    def is_servers(self, name: str) -> bool:
        """Whether the tool is there, and is an MCP server's."""
        tool = self._contents.by_name.get(name)
        return tool is not None and tool.server is not None

    async def permit(self, name: str, arguments: Arguments = _NO_ARGUMENTS, *, purpose: str = "") -> Tool:
        """Pass the gate for one call, asking if need be. `purpose` tells the approver if the answer covers more."""
        while True:
            contents, tool = self._contents, self.find(name)
            rule = replace(tool.rule, note=f"{purpose} {tool.rule.note}".strip()) if purpose else tool.rule
            lasting = await self.gate.permit_call(name, tool.server, rule, arguments, contents.approved, tool.aliases)
            # If the tools changed while the approver was thinking, the answer may be about something else.
            if self._contents is not contents:
                if self._contents.by_name.get(name) is not tool:
                    continue
                self.gate.needs_approval(name, tool.rule, tool.server, name, tool.aliases)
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
        if on_progress is None:
            invocation = tool._invoke(arguments, timeout, None)
        else:
            invocation = _with_progress(tool, arguments, timeout, ProgressRelay(on_progress))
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


async def _with_progress(tool: Tool, arguments: Arguments, timeout: float | None, relay: ProgressRelay) -> ToolResult:
    with closing(relay):
        try:
            result = await tool._invoke(arguments, timeout, relay)
        except FerruleError:
            await relay.finish()
            raise
        await relay.finish()
        return result
