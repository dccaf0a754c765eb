"""Why a server, or one of its tools, is not on offer."""

from __future__ import annotations

from dataclasses import dataclass

from ferrule.errors import FerruleError


@dataclass(frozen=True, slots=True)
class Diagnostic:
    server: str
    #: What a call would raise. Its message says why, and what to do.
    error: FerruleError
    #: Set when only this tool is missing, and the server is connected.
    tool: str | None = None

    @property
    def message(self) -> str:
        return self.error.message

    def __str__(self) -> str:
        return str(self.error)
