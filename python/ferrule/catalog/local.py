"""The tools that need no server: Python functions, WASM components and subagents."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

from ferrule.catalog.consent import Consent
from ferrule.declarations import Declarations
from ferrule.policy.authority import Authority
from ferrule.policy.options import HostOptions
from ferrule.tools.base import Tool

#: Opens the agent in a folder, gives it a prompt, closes it, and returns its answer.
RunChild = Callable[[Path, str], Awaitable[str]]


class LocalTools:
    def __init__(
        self, functions: Sequence[Callable[..., Any]], options: HostOptions, run_child: RunChild | None
    ) -> None:
        """`run_child` is None at the depth limit."""
        self.tools: list[Tool] = []

    async def update(self, declarations: Declarations, authority: Authority, consent: Consent) -> None:
        """Runs on the background loop after each load. Raises DeclarationError."""

    def close(self) -> None:
        self.tools = []
