"""Another agent as a tool: it gets a prompt, works under its own authority, and gives its answer."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ferrule._calls.tool import Arguments, ProgressSink, Tool
from ferrule._mcp.results import ToolResult
from ferrule._policy.authority import Rule
from ferrule._tools.deadline import within
from ferrule.errors import DeniedError, FerruleError

#: Opens the agent in a folder, gives it a prompt, closes it, and returns its answer.
RunChild = Callable[[Path, str], Awaitable[str]]

_SCHEMA = {
    "type": "object",
    "properties": {"prompt": {"type": "string", "description": "The whole task: it sees nothing else."}},
    "required": ["prompt"],
    "additionalProperties": False,
}


class SubagentFailure(ToolResult):
    """A failed result that keeps its cause, so that the parent's run can tell a fault from a poor answer."""

    __slots__ = ("error",)

    def __init__(self, name: str, error: FerruleError) -> None:
        super().__init__(ToolResult.of(f"the subagent {name} failed: {error}", is_error=True).raw)
        self.error = error


@dataclass(repr=False, unsafe_hash=True)
class SubagentTool(Tool):
    kind = "subagent"

    name: str
    rule: Rule
    _folder: Path
    _summary: str
    #: None at the depth limit.
    _run_child: RunChild | None
    _seconds: float

    @cached_property
    def definition(self) -> dict[str, Any]:
        description = self._summary or f"Give a task to the {self.name} agent, and get its answer."
        return {"name": self.name, "description": description, "inputSchema": _SCHEMA}

    @property
    def aliases(self) -> tuple[str, ...]:
        return (self._folder.name,)

    @property
    def origin(self) -> str:
        return str(self._folder)

    def run_by(self, run_child: RunChild) -> SubagentTool:
        return replace(self, _run_child=run_child)

    async def _invoke(self, arguments: Arguments, timeout: float | None, progress: ProgressSink | None) -> ToolResult:
        if self._run_child is None:
            raise DeniedError(f"{self.name} is nested too deeply to be run (limits.max_subagent_depth)")
        prompt = arguments.get("prompt")
        if len(arguments) != 1 or not isinstance(prompt, str) or not prompt.strip():
            return ToolResult.of("invalid arguments: give `prompt`, as text, and nothing else", is_error=True)
        deadline = self._seconds, "subagent_timeout_seconds"
        return await within(timeout, deadline, self.name, partial(self._answer, self._run_child), prompt)

    async def _answer(self, run_child: RunChild, prompt: str) -> ToolResult:
        try:
            return ToolResult.of(await run_child(self._folder, prompt))
        except FerruleError as error:
            return SubagentFailure(self.name, error)


def reply(output: str, finish: str, missing: Iterable[object]) -> str:
    """A subagent's answer, with what its parent must know to weigh it. `missing` are its diagnostics."""
    ending = "was cut short at the model's token limit" if finish == "length" else f"ended with: {finish}"
    cut_short = [] if finish == "stop" else [f"[the answer {ending}]"]
    return "\n".join([output, *cut_short, *(f"[the subagent ran without {each}]" for each in missing)])
