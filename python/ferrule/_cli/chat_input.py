"""Where chat's lines come from: an editor at a terminal, else stdin as it is."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping

import click

from ferrule._cli.questions import at_terminal, read_stdin_line
from ferrule._support import background

#: Gives the next line, or None at the end of input.
LineReader = Callable[[], Awaitable[str | None]]


def line_reader(history: Iterable[str], commands: Mapping[str, str]) -> LineReader:
    """`commands` are offered as completions, each with its description."""
    return _editor(history, commands) if at_terminal() else _piped_line


async def _piped_line() -> str | None:
    line = await background.in_thread(read_stdin_line)
    return line.decode("utf-8-sig", "replace") if line else None


def _editor(history: Iterable[str], commands: Mapping[str, str]) -> LineReader:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.completion import WordCompleter
    from prompt_toolkit.history import InMemoryHistory
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    editor: PromptSession[str] = PromptSession(
        [("bold", "> ")],
        history=InMemoryHistory(list(history)),
        completer=WordCompleter(list(commands), meta_dict=dict(commands), sentence=True),
        complete_while_typing=False,
        reserve_space_for_menu=0,
        prompt_continuation="  ",
        key_bindings=keys,
        output=create_output(always_prefer_tty=True),
    )

    async def next_line() -> str | None:
        while True:
            try:
                return await editor.prompt_async(handle_sigint=False, set_exception_handler=False)
            except EOFError:
                return None
            except KeyboardInterrupt:
                # Ctrl-C clears the line, and on an empty one leaves.
                if not editor.default_buffer.text:
                    raise click.Abort from None

    return next_line
