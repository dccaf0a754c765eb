"""The tools as a model is told of them, worked out once for each set."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ferrule._calls.tool import Tool
from ferrule._core import dumps
from ferrule.agent._messages import scrubbed

#: Gives a tool in one API's shape, and adds to the list whatever of its schema had to be left out.
Define = Callable[[Tool, list[str]], dict[str, Any]]


class Toolset:
    """Iterating gives each tool's `name`, `description` and `input_schema`, without known secrets."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self.tools = tools
        #: What adapting the schemas has lost, until someone has been told.
        self.losses: list[str] = []
        self._signature = _signature(tools)
        self._encoded: dict[Define, bytes] = {}

    def __len__(self) -> int:
        return len(self.tools)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (definition(tool, tool.input_schema) for tool in self.tools)

    def describes(self, tools: Sequence[Tool]) -> bool:
        """True also after the same tools have been published again."""
        return tools is self.tools or _signature(tools) == self._signature

    def encoded(self, define: Define) -> bytes:
        """The JSON array of all definitions in one API's shape."""
        if (encoded := self._encoded.get(define)) is None:
            encoded = self._encoded[define] = dumps([self._define(define, tool) for tool in self.tools])
        return encoded

    def _define(self, define: Define, tool: Tool) -> dict[str, Any]:
        losses: list[str] = []
        defined = define(tool, losses)
        if losses:
            self.losses.append(f"{tool.name}: the model is not shown {', '.join(dict.fromkeys(losses))}")
        return defined


def definition(tool: Tool, schema: dict[str, Any], schema_key: str = "input_schema") -> dict[str, Any]:
    return {"name": tool.name, **scrubbed({"description": tool.description, schema_key: schema})}


def _signature(tools: Sequence[Tool]) -> tuple[list[str], list[dict[str, Any]]]:
    # Lists compare by identity first, so shared definitions are never walked.
    return [tool.name for tool in tools], [tool.definition for tool in tools]
