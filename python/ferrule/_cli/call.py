"""`ferrule call`"""

from __future__ import annotations

import asyncio
import sys
from pathlib import Path
from typing import Any

import click

from ferrule._cli.common import host_flags, model_flags, opened, source_argument
from ferrule._cli.output import say, show, show_json
from ferrule._cli.parts import binary_parts, save
from ferrule._cli.values import json_arguments, typed
from ferrule._mcp.results import ToolResult, repeats
from ferrule._session.session import backend_of
from ferrule._support.lenient import as_dict
from ferrule.errors import UsageError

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
@click.option(
    "--save",
    "folder",
    type=click.Path(file_okay=False, path_type=Path),
    help="Write images and other binary parts here.",
)
@model_flags
@host_flags
def command(
    source: str,
    tool: str,
    pairs: tuple[str, ...],
    as_object: str,
    timeout: float | None,
    as_json: bool,
    folder: Path | None,
    **flags: Any,
) -> None:
    """Call TOOL and print its result. Values are typed by the tool's schema."""
    arguments = json_arguments(as_object)
    if malformed := [pair for pair in pairs if "=" not in pair[1:]]:
        raise UsageError(f"arguments are written KEY=VALUE, or as JSON after --args, not {malformed[0]!r}")
    keys = [pair.partition("=")[0] for pair in pairs]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise UsageError(f"""{repeated[0]} is given twice; write a list as JSON, such as {repeated[0]}='["a", "b"]'""")

    if folder:
        folder.mkdir(parents=True, exist_ok=True)

    async def call() -> ToolResult:
        async with opened(source, flags, for_tool=tool) as session:
            schema = backend_of(session).registry.find(tool).input_schema
            for key, _, text in (pair.partition("=") for pair in pairs):
                arguments[key] = typed(key, text, as_dict(as_dict(schema.get("properties")).get(key)), schema)
            result = await session.call(tool, arguments, timeout=timeout)
            # Before the servers close, which can take a moment.
            if as_json:
                show_json({field: getattr(result, field) for field in _FIELDS})
            else:
                show(result.full_text)
            if parts := binary_parts(result):
                for path in save(parts, folder) if folder else ():
                    say(f"Wrote {path}")
                if not (folder or as_json):
                    say("note: --save DIR writes the binary parts")
            texts = [block["text"] for block in result.content if isinstance(block.get("text"), str)]
            if not as_json and any(texts) and result.structured is not None and not repeats(result.structured, texts):
                say("note: the result also has structured content, which --json prints")
            if result.schema_error:
                say(f"warning: {result.schema_error}")
            return result

    sys.exit(1 if asyncio.run(call()).is_error else 0)
