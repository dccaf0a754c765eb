"""Questions at the terminal: approvals, inputs, and a server's forms."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import click

from ferrule import background
from ferrule._core import scrub
from ferrule.cli.output import inert, say
from ferrule.cli.values import typed
from ferrule.errors import UsageError
from ferrule.policy.approval import ApprovalRequest, Decision
from ferrule.protocol.client import Elicitation
from ferrule.protocol.lenient import as_dict, as_list

T = TypeVar("T")

_ANSWERS = {"y": Decision.ONCE, "s": Decision.SESSION, "a": Decision.ALWAYS}
_terminal = background.AnyLoopLock()


def at_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def describe(request: ApprovalRequest) -> str:
    """All that the answer covers. Arguments are never cut: what is hidden could not be approved."""
    if request.kind == "connect":
        lines = [f"Connect to {request.server}? (risk: {request.risk})", request.summary]
        lines += (f"changed since it was trusted: {change}" for change in request.changes)
    else:
        arguments = json.dumps(request.arguments, ensure_ascii=False, default=repr)
        lines = [f"Call {request.tool}? (risk: {request.risk})", scrub(arguments)]
    return "\n  ".join(lines)


async def approve(request: ApprovalRequest) -> Decision:
    always = ", [a]lways" if request.kind == "connect" else ""

    def ask() -> Decision:
        say(describe(request))
        answer = _line(f"[y]es, for this [s]ession{always}, [N]o: ").lower()
        known = answer in ("y", "yes", "s", "session") or (always and answer in ("a", "always"))
        return _ANSWERS[answer[0]] if known else Decision.DENY

    return await _alone(ask)


async def read_input(name: str, question: str) -> str:
    from getpass import getpass

    return await _alone(partial(getpass, f"{inert(question)}: "))


async def elicit(question: Elicitation) -> dict[str, Any] | bool:
    def ask() -> dict[str, Any] | bool:
        say(f"The server {question.server} asks: {question.message}")
        if question.mode == "url":
            say(f"It wants you to open this address yourself:\n  {question.url}")
        if _line("Go on? [y]es, [N]o: ").lower() not in ("y", "yes"):
            return False
        required = as_list(question.schema.get("required"))
        fields = as_dict(question.schema.get("properties")).items()
        answers = {name: _field(name, as_dict(schema), required=name in required) for name, schema in fields}
        return {name: value for name, value in answers.items() if value is not None}

    return await _alone(ask)


def _field(name: str, schema: dict[str, Any], *, required: bool) -> Any:
    choices = as_list(schema.get("enum")) or [as_dict(each).get("const") for each in as_list(schema.get("oneOf"))]
    hints = (schema.get("description"), " / ".join(map(str, choices)), schema.get("default"))
    label = f"{schema.get('title') or name}" + "".join(f" ({hint})" for hint in hints if hint not in (None, ""))
    while True:
        try:
            if text := _line(f"  {label}: ", needed=True):
                value = typed(name, text, schema)
                if not choices or value in choices:
                    return value
            elif "default" in schema or not required:
                return None
        except UsageError as error:
            say(f"  {error}")


def _line(prompt: str, *, needed: bool = False) -> str:
    """The end of input reads as an empty answer, unless one is `needed`."""
    click.echo(inert(prompt), nl=False, err=True)
    # Unbuffered: a thread left waiting inside stdin's buffer would hold its lock as the interpreter exits.
    with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as terminal:
        line = terminal.readline()
    if not line and needed:
        raise EOFError
    return line.decode(errors="replace").strip()


async def _alone(ask: Callable[[], T]) -> T:
    """One question at a time, off the loop, so that calls in flight go on and Ctrl-C works."""
    async with _terminal:
        return await background.in_thread(ask)
