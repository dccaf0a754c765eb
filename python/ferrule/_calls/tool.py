"""The seam that every kind of tool fits."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal

from ferrule._mcp.results import ToolResult
from ferrule._policy.authority import Rule
from ferrule._support import background

Arguments = Mapping[str, Any]
#: Gets the params of each MCP progress notification, and how many were skipped before it, on the caller's loop.
ProgressSink = Callable[[dict[str, Any], int], object]


class Tool(ABC):
    """A tool that a session offers. Call it with `session.call(tool.name, ...)`, which passes the gate."""

    __slots__ = ()

    kind: ClassVar[Literal["mcp", "python", "wasm", "subagent"]]
    name: str
    rule: Rule

    @property
    @abstractmethod
    def definition(self) -> dict[str, Any]:
        """In MCP's shape: `description`, `inputSchema` and, if it has them, `outputSchema` and `annotations`."""

    @property
    def server(self) -> str | None:
        """The id of the MCP server that it comes from, if it does."""
        return None

    @property
    def aliases(self) -> tuple[str, ...]:
        """Its other names, by which an approval block may know it."""
        return ()

    @property
    def not_for_models(self) -> str | None:
        """Why its server says that no model is to be offered it."""
        return None

    @property
    def description(self) -> str:
        return str(self.definition.get("description") or self.definition.get("title") or "")

    @property
    def input_schema(self) -> dict[str, Any]:
        return self.definition.get("inputSchema") or {"type": "object", "properties": {}}

    @property
    @abstractmethod
    def origin(self) -> str:
        """Where it is declared, for messages."""

    @abstractmethod
    async def _invoke(self, arguments: Arguments, timeout: float | None, progress: ProgressSink | None) -> ToolResult:
        """Only the registry calls this. The tool's own failure is a result; anything else is a FerruleError."""

    def _invoke_blocking(self, arguments: Arguments, timeout: float | None) -> ToolResult:
        return background.wait(self._invoke(arguments, timeout, None))

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"
