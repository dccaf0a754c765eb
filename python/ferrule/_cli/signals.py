"""SIGTERM and SIGHUP stop a command as Ctrl-C does: servers are closed, and what was done is reported."""

from __future__ import annotations

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

INTERRUPTED = 130


@contextmanager
def graceful_shutdown() -> Iterator[None]:
    """A command that then exits as interrupted exits with 128 plus the signal's number."""
    received: list[int] = []

    def interrupt() -> None:
        raise KeyboardInterrupt

    def stop(number: int, frame: object) -> None:
        if received:
            return  # A supervisor may signal the process and then its group.
        received.append(number)
        # Raise from a callback of the event loop, so that no task is interrupted in the middle of a step.
        if (asyncio := sys.modules.get("asyncio")) and (loop := asyncio._get_running_loop()):
            loop.call_soon_threadsafe(interrupt)
        else:
            interrupt()

    for name in ("SIGTERM", "SIGHUP"):
        # Under nohup, one is ignored on purpose.
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) is signal.SIG_DFL:
            signal.signal(getattr(signal, name), stop)
    try:
        yield
    except SystemExit as stopped:
        if received and stopped.code == INTERRUPTED:
            sys.exit(128 + received[0])
        raise
