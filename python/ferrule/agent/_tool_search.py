"""The pair of tools that stands for all the others. It never changes, so the model's prompt cache holds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from ferrule._calls.tool import Tool
from ferrule._core import dumps
from ferrule._search import MAX_QUERY
from ferrule._support.lenient import as_dict
from ferrule.agent._errors import InputError
from ferrule.agent._messages import ToolCall, tool_call
from ferrule.agent._schemas import adapt
from ferrule.agent._toolset import Definitions, definition

#: Gives the best of these tools for a query, up to a limit.
Search = Callable[[Sequence[Tool], str, int], Awaitable[list[Tool]]]

SEARCH, CALL = "search_tools", "call_tool"

_FOUND, _MOST_FOUND = 5, 20
_CALL_SHAPE = f'{CALL} takes {{"name": "a tool that {SEARCH} found", "arguments": {{...}}}}, and nothing else.'


class _Fixed(NamedTuple):
    name: str
    description: str
    input_schema: dict[str, Any]


PAIR = Definitions(
    (
        _Fixed(
            SEARCH,
            "Find tools for a task. You have many more tools than are listed here, so search before you say that you "
            f"cannot do something. Gives the name, description and arguments of the best matches, for {CALL}.",
            {
                "type": "object",
                "properties": {
                    "query": {"type": "string", "description": "What the tool should do, in a few words, or its name."},
                    "limit": {"type": "integer", "description": f"How many. Default {_FOUND}, at most {_MOST_FOUND}."},
                },
                "required": ["query"],
            },
        ),
        _Fixed(
            CALL,
            f"Call a tool that {SEARCH} found.",
            {
                "type": "object",
                "properties": {
                    "name": {"type": "string", "description": "The tool's exact name."},
                    "arguments": {
                        "type": "object",
                        "description": "As its input_schema describes them.",
                        "additionalProperties": True,
                    },
                },
                "required": ["name", "arguments"],
            },
        ),
    )
)


def unwrapped(call: ToolCall) -> ToolCall:
    """The call that it stands for. A stray member may be an argument in the wrong place, so that makes no call."""
    given = call["arguments"]
    if call["name"] != CALL or isinstance(given, str) or not given.keys() <= {"name", "arguments"}:
        return call
    if not isinstance(name := given.get("name"), str):
        return call
    return tool_call(call["id"], name, given.get("arguments")) | {"via": CALL}


def wrapped(call: ToolCall) -> ToolCall:
    """As the model made it."""
    if "via" not in call:
        return call
    return {"id": call["id"], "name": CALL, "arguments": {"name": call["name"], "arguments": call["arguments"]}}


def is_for_pair(call: ToolCall) -> bool:
    """A real tool with one of the pair's names is reached through the pair."""
    return call["name"] in (SEARCH, CALL) and "via" not in call


async def find(call: ToolCall, tools: Sequence[Tool], search: Search) -> list[Tool]:
    """For a call that `is_for_pair`. Raises InputError, with what to tell the model."""
    if call["name"] == CALL:
        raise InputError(f"No tool was called: {_CALL_SHAPE}")
    given = as_dict(call["arguments"])
    if not isinstance(query := given.get("query"), str) or not query.strip():
        raise InputError(f'{SEARCH} takes {{"query": "what the tool should do"}}.')
    limit = str(given.get("limit"))
    most = min(int(limit[:9]) or _FOUND, _MOST_FOUND) if limit.isdecimal() else _FOUND
    return await search(tools, query.strip()[:MAX_QUERY], most)


def listing(found: Sequence[Tool], tools: Sequence[Tool], max_chars: int) -> str:
    """Whole definitions, one a line: as many as fit, and always the best."""
    if not found:
        sources = Counter(tool.server or tool.kind for tool in tools).most_common(50)
        return f"No tool matches; try other words. There are tools from: {', '.join(name for name, _ in sources)}."
    lines: list[str] = []
    for tool in found:
        line = dumps(definition(tool, adapt(tool.input_schema))).decode()
        fits = not lines or sum(map(len, lines)) + len(line) < max_chars
        lines.append(line if fits else f"{tool.name} (too long to show here; search for this name)")
    return "\n".join(lines)
