"""`ferrule call`"""

from __future__ import annotations

import asyncio
import sys
from typing import Any

import click

from ferrule.cli.common import host_flags, model_flags, opened, source_argument
from ferrule.cli.output import say, show, show_json
from ferrule.cli.values import json_object, typed
from ferrule.errors import UsageError
from ferrule.protocol.lenient import as_dict
from ferrule.protocol.results import ToolResult

_FIELDS = ("text", "content", "structured", "is_error", "schema_error")
_EXAMPLES = """\b
Examples:
  ferrule call examples/calc multiply a=6 b=7
  ferrule call mcp.json docs__search --args '{"q": "retries"}' --json
"""


@click.command("call", epilog=_EXAMPLES)
@source_argument
@click.argument("tool")
@click.argument("pairs", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--args", "as_object", default="{}", metavar="JSON", help="Arguments as a JSON object; - reads stdin.")
@click.option("--timeout", type=click.FloatRange(0, min_open=True), metavar="SECONDS", help="Replace the declared one.")
@click.option("--json", "as_json", is_flag=True, help="Print the whole result as JSON.")
@model_flags
@host_flags
def command(
    source: str, tool: str, pairs: tuple[str, ...], as_object: str, timeout: float | None, as_json: bool, **flags: Any
) -> None:
    """Call TOOL and print its result. Values are typed by the tool's schema."""
    arguments = json_object(sys.stdin.buffer.read() if as_object == "-" else as_object, "--args")
    if odd := [pair for pair in pairs if "=" not in pair[1:]]:
        raise UsageError(f"arguments are written KEY=VALUE, or as JSON after --args, not {odd[0]!r}")
    keys = [pair.partition("=")[0] for pair in pairs]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise UsageError(f"""{repeated[0]} is given twice; write a list as JSON, such as {repeated[0]}='["a", "b"]'""")

    async def call() -> ToolResult:
        async with opened(source, flags) as session:
            schema = session.registry.find(tool).input_schema
            for key, _, text in (pair.partition("=") for pair in pairs):
                arguments[key] = typed(key, text, as_dict(as_dict(schema.get("properties")).get(key)), schema)
            result = await session.call(tool, arguments, timeout=timeout)
            # Before the servers close, which can take a moment.
            if as_json:
                show_json({field: getattr(result, field) for field in _FIELDS})
            else:
                show(result.text)
            if result.schema_error:
                say(f"warning: {result.schema_error}")
            return result

    sys.exit(1 if asyncio.run(call()).is_error else 0)
