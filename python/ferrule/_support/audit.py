"""What a host reports as it works: to the audit log, and to the operator's hook."""

from __future__ import annotations

import atexit
import inspect
import os
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ferrule._core import append_audit, flush_logs, scrub
from ferrule._support import background
from ferrule.errors import DeniedError, EgressError, FerruleError, UsageError

_AUDIT_BYTES = 16 << 20
#: Seconds. A log that is slower is written behind, and not waited for again until it has caught up.
_PATIENCE = 0.25

EventKind = Literal[
    "connected",
    "failed",
    "approved",
    "denied",
    "url_refused",
    "withheld",
    "exited",
    "call",
    "trusted",
    "revoked",
    "promoted",
]


@dataclass(frozen=True, slots=True)
class Event:
    """One thing that happened. It holds no arguments, results, header or env values."""

    kind: EventKind
    #: Seconds since the epoch.
    time: float
    #: The source that the session was opened on. For a promoted revision, its place in the working tree.
    agent: str | None
    server: str | None
    tool: str | None
    details: Mapping[str, Any]


class Identity(NamedTuple):
    """Whose events they are."""

    agent: str | None
    #: Set where the agent runs from a snapshot.
    version: str | None = None


class Reporter:
    """One session's events. All but calls go to the audit log."""

    def __init__(self, home: Path, identity: Identity, hook: Callable[[Event], object] | None) -> None:
        if hook is not None and (not callable(hook) or inspect.iscoroutinefunction(hook)):
            raise UsageError("on_event must be a plain function that takes the event; it is never awaited")
        self.hook = hook
        self._log = os.path.join(home, "logs", "audit.jsonl")
        self._agent, self._about = identity.agent, {"tree": identity.version} if identity.version else {}

    def failure(self, server: str, error: FerruleError) -> None:
        """A server was not let through, or did not start."""
        refused: EventKind = "url_refused" if isinstance(error, EgressError) else "denied"
        self.report(refused if isinstance(error, DeniedError) else "failed", server, reason=error.message)

    def report(self, kind: EventKind, server: str | None, tool: str | None = None, **details: Any) -> None:
        if kind != "call":
            facts = {"event": kind, "agent": self._agent, "server": server, "tool": tool, **self._about, **details}
            append_audit(self._log, facts, _AUDIT_BYTES)
            # What happens to servers is flushed by the opening, the refresh or the closing that it is part of.
            if tool is not None or not background.is_current():
                flush(only=self._log)
        if self.hook is not None:
            details = {name: scrub(value) if isinstance(value, str) else value for name, value in details.items()}
            try:
                self.hook(Event(kind, time.time(), self._agent, server, tool, details))
            except Exception as error:
                warnings.warn(f"the on_event hook raised {error!r}", RuntimeWarning, stacklevel=1)


def flush(patience: float = _PATIENCE, *, only: str | None = None) -> None:
    """Wait for the logs' queued lines."""
    for path, reason in flush_logs(patience, only).items():
        kind = "audit log" if path.name == "audit.jsonl" else "log"
        warnings.warn(f"cannot write the {kind} {path}: {reason}", RuntimeWarning, stacklevel=1)


atexit.register(flush, 2)
