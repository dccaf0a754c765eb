"""`ferrule run`"""

from __future__ import annotations

import asyncio
import sys
from dataclasses import asdict
from typing import Any

import click

from ferrule._cli.common import host_flags, model_flags, opened, source_argument
from ferrule._cli.output import show, show_json
from ferrule._cli.progress import RunView
from ferrule._session.session import backend_of
from ferrule.agent import Answer
from ferrule.errors import FerruleError

_EXAMPLES = """\b
Examples:
  ferrule run examples/calc "what is 6 * 7?" --provider fake
  ferrule run my-agent "what changed today?" --provider anthropic --model NAME
  git diff | ferrule run my-agent - --base-url http://localhost:11434/v1 --model NAME --yes
"""


@click.command("run", epilog=_EXAMPLES)
@source_argument
@click.argument("prompt")
@click.option("--json", "as_json", is_flag=True, help="Print the answer, its usage and the whole transcript as JSON.")
@click.option("--quiet", "-q", is_flag=True, help="Show only the tool calls that fail.")
@model_flags
@host_flags
def command(source: str, prompt: str, as_json: bool, quiet: bool, **flags: Any) -> None:
    """Give the model PROMPT and the tools, and print its answer. A PROMPT of - is read from stdin."""
    if prompt == "-":
        prompt = sys.stdin.buffer.read().decode("utf-8-sig", "replace")
    stream = sys.stdout.isatty() and not as_json
    view = RunView(calls=not quiet)

    async def run() -> None:
        async with opened(source, flags) as session:
            answer = Answer()
            try:
                await backend_of(session).agent.run(session.call, prompt, watch=view, stream=stream, into=answer)
            except (FerruleError, asyncio.CancelledError) as error:
                # Calls may have been made, and only the transcript says which.
                if as_json and answer.messages:
                    show_json(_record(answer) | {"output": None, "finish": None, "error": _described(error)})
                raise
            finally:
                view.end_line()
            if as_json:
                show_json(_record(answer))
            elif not stream:
                show(answer.output)
            view.finish(answer)

    asyncio.run(run())


def _record(answer: Answer) -> dict[str, Any]:
    return {
        "output": answer.output,
        "finish": answer.finish,
        "steps": answer.steps,
        "usage": asdict(answer.usage),
        "faults": list(map(_described, answer.faults)),
        "messages": answer.messages,
    }


def _described(error: BaseException) -> dict[str, str]:
    return {"type": type(error).__name__, "message": str(error) or "interrupted"}
