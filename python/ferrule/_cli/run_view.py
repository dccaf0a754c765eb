"""A run at the terminal, as it happens: the model's text on stdout, its calls and their results on stderr."""

from __future__ import annotations

import json
import shutil
from typing import Any

import click

from ferrule._cli.call_progress import ProgressView
from ferrule._cli.output import inert, status_line
from ferrule._mcp.results import ToolResult
from ferrule._session.session import Session
from ferrule.agent import Answer, Message, RunEvent

_ENDINGS = {
    "length": "the answer was cut short at the model's token limit",
    "refusal": "the model declined to answer",
    "empty": "the model said nothing",
}


class RunView:
    """A watcher for a run."""

    def __init__(self, *, calls: bool = True) -> None:
        """Without `calls`, only those that fail are shown."""
        self._calls = calls
        self._line_is_open = False
        self._progress = ProgressView()

    async def call(self, session: Session, name: str, arguments: dict[str, Any]) -> ToolResult:
        """Make a call, and show its progress."""
        if not self._calls:
            return await session.call(name, arguments)
        with self._progress.following(name) as on_progress:
            return await session.call(name, arguments, on_progress=on_progress)

    def __call__(self, event: RunEvent) -> None:
        if event.kind == "text":
            self._write(event.text)
        elif event.message:
            self.show(event.message, text=False)
        else:
            self.note(event.text, fg="yellow")

    def show(self, message: Message, *, text: bool) -> None:
        """With `text`, also what the model said, which would otherwise have been streamed."""
        if text and message["role"] == "assistant":
            self._write(message["content"])
        self.end_line()
        for call in message.get("tool_calls", ()) if self._calls else ():
            self.note(one_line(f"→ {call['name']} {json.dumps(call['arguments'], ensure_ascii=False)}"), fg="cyan")
        for change in message.get("mended", ()) if self._calls else ():
            self.note(one_line(f"  {message['name']}: {change}"), fg="yellow")
        if message.get("is_error"):
            self.note(one_line(f"✗ {message['name']}: {message['content']}", lines=6), fg="red")
        elif message["role"] == "tool" and self._calls:
            self.note(one_line(f"← {message['name']}: {message['content']}"))

    def finish(self, answer: Answer) -> None:
        if answer.finish != "stop":
            self.note(_ENDINGS.get(answer.finish, f"the model stopped with: {answer.finish}"), fg="yellow")

    def note(self, text: str, fg: str | None = None) -> None:
        self.end_line()
        status_line.erase()
        click.secho(inert(text), err=True, fg=fg, dim=fg is None)

    def end_line(self) -> None:
        if self._line_is_open:
            self._write("\n")

    def _write(self, text: str) -> None:
        if text:
            status_line.erase()
            # A CR LF can be split between two pieces.
            click.echo(inert(text.replace("\r", "")).encode(), nl=False)
            self._line_is_open = not text.endswith("\n")


def one_line(text: str, *, label: str = "", lines: int = 1) -> str:
    """`label`, then `text` without its line breaks, cut to fill at most so many lines of the terminal."""
    width = max(shutil.get_terminal_size().columns * lines - len(label) - 1, 20)
    flat = " ".join(text[: width * 8].split())
    return label + (flat if len(flat) <= width and len(text) <= width * 8 else f"{flat[: width - 1]}…")
