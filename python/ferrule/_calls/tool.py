"""The seam that every kind of tool fits. Its members with an underscore are for the pipeline and the catalog."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Literal

from ferrule._calls.call import Call, Handler
from ferrule._config.names import safe_name
from ferrule._mcp.results import ToolResult
from ferrule._policy.authority import Rule
from ferrule._servers.supervisor import Server


class Tool(ABC):
    """A tool that a session offers. Call it with `session.call(tool.name, ...)`, which passes the gate."""

    kind: ClassVar[Literal["mcp", "python", "wasm", "subagent"]]
    name: str
    #: An approver has allowed it for the session. A tool that changes is a new object, and so is asked about again.
    _is_approved: bool = False

    @property
    @abstractmethod
    def definition(self) -> dict[str, Any]:
        """In MCP's shape: `description`, `inputSchema` and, if it has them, `outputSchema` and `annotations`."""

    @property
    def server(self) -> str | None:
        """The id of the MCP server that it comes from, if it does."""
        return None

    @property
    def description(self) -> str:
        return str(self.definition.get("description") or self.definition.get("title") or "")

    @property
    def input_schema(self) -> dict[str, Any]:
        return self.definition.get("inputSchema") or {"type": "object", "properties": {}}

    @property
    @abstractmethod
    def _rule(self) -> Rule:
        """What a call needs."""

    @property
    def _aliases(self) -> tuple[str, ...]:
        """Its other names, by which an approval block may know it."""
        return ()

    @property
    def _not_for_models(self) -> str | None:
        """Why its server says that no model is to be offered it."""
        return None

    @property
    def _origin(self) -> str:
        """Where it is declared, for messages."""
        return f"the server {self.server}"

    @property
    def _sleeping_server(self) -> Server | None:
        """Its server, if that has to start before anyone can know that the tool is still as described."""
        return None

    @abstractmethod
    def _compile(self) -> Handler:
        """The end of its pipeline. The tool's own failure is a result; anything else is a FerruleError."""

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"


class LocalTool(Tool):
    """One that needs no server."""

    def __init__(
        self, rule: Rule, given_name: str, origin: str, description: str, schema: dict[str, Any], version: object = None
    ) -> None:
        """`version` is whatever else must be equal for it to be the same tool after a refresh."""
        self.name = safe_name(given_name)
        definition = {"name": self.name, "description": description, "inputSchema": schema}
        self._facts = rule, given_name, origin, definition, version

    @property
    def _rule(self) -> Rule:
        return self._facts[0]

    @property
    def _aliases(self) -> tuple[str, ...]:
        return (self._facts[1],)

    @property
    def _origin(self) -> str:
        return self._facts[2]

    @property
    def definition(self) -> dict[str, Any]:
        return self._facts[3]

    def _compile(self) -> Handler:
        return lambda call: call.wait(self._run(call))

    @abstractmethod
    async def _run(self, call: Call) -> ToolResult: ...
