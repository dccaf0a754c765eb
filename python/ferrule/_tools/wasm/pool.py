"""A session's worker processes. They start when needed, and one that overruns a deadline is killed."""

from __future__ import annotations

import asyncio
import os
import signal
import sys
from collections.abc import AsyncIterator
from concurrent.futures import Future, InvalidStateError
from contextlib import asynccontextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ferrule._config.environment import inherited
from ferrule._config.launch import Launch
from ferrule._config.options import HostOptions
from ferrule._core import Connection, Failure, Reply, Template, TimedOut
from ferrule._mcp.failures import FORKED, translate
from ferrule._servers.stdio import spawn
from ferrule._support import background
from ferrule._support.extras import require
from ferrule.errors import CallTimeoutError, DeclarationError, Problem, UsageError

_WORKERS = min(max(os.cpu_count() or 1, 4), 16)
_COMPILE_SECONDS = 300
_LOAD = Template("load", {}, {}, timeout=_COMPILE_SECONDS)
_CALL = Template("call", {}, {})
_START = "import sys; sys.path += sys.argv[1:]; from ferrule._tools.wasm.worker import main; main()"


class _Slot:
    def __init__(self) -> None:
        self.connection: Connection | None = None
        #: The digests of the components that this process has ready.
        self.loaded: set[str] = set()

    def kill(self) -> None:
        connection, self.connection, self.loaded = self.connection, None, set()
        if connection and connection.ending is None and connection.pid:
            with suppress(OSError):
                os.kill(connection.pid, getattr(signal, "SIGKILL", signal.SIGTERM))


class WorkerPool:
    """Usable from any thread or loop."""

    def __init__(self, options: HostOptions) -> None:
        require("wasmtime", "wasm")
        self.options = options
        self._slots = [_Slot() for _ in range(_WORKERS)]
        #: The last one used is taken first, so that processes start only when calls overlap.
        self._idle = self._slots.copy()
        self._line = background.AnyLoopLock()
        self._freed: Future[None] = Future()
        self._closed = False
        self._pid = os.getpid()

    async def describe(self, path: Path) -> tuple[str, dict[str, Any], list[str]]:
        """A component's digest, each function's schema, and the functions that have none. Raises DeclarationError."""
        async with self._idle_slot() as slot:
            loaded = await self._load(slot, path, None)
        return loaded["digest"], loaded["schemas"], loaded["left_out"]

    async def call(self, path: Path, request: dict[str, Any], seconds: float) -> Reply:
        """The deadline starts when a worker is ready."""
        async with self._idle_slot() as slot:
            if slot.connection and slot.connection.ending:
                slot.kill()
            if request["digest"] not in slot.loaded:
                await self._load(slot, path, request["digest"])
            return await self._ask(slot, _CALL, request, request["function"], seconds)

    def close(self) -> None:
        self._closed = True
        for slot in self._slots:
            slot.kill()

    @asynccontextmanager
    async def _idle_slot(self) -> AsyncIterator[_Slot]:
        """One line for all workers, so that no call waits behind a slow guest while another worker is free."""
        if self._pid != os.getpid():
            raise UsageError(FORKED)
        async with self._line:
            while not self._idle:
                self._freed = Future()
                if not self._idle:  # another thread may just have freed one
                    await asyncio.wrap_future(self._freed)
            slot = self._idle.pop()
        try:
            yield slot
        finally:
            self._idle.append(slot)
            with suppress(InvalidStateError):  # nobody is waiting
                self._freed.set_result(None)

    async def _load(self, slot: _Slot, path: Path, digest: str | None) -> dict[str, Any]:
        request = {"path": str(path), "digest": digest, "cache": str(self.options.home / "cache" / "wasm")}
        loaded = (await self._ask(slot, _LOAD, request, f"compiling {path.name}", _COMPILE_SECONDS)).value()
        if "problem" in loaded:
            raise DeclarationError([Problem(loaded["problem"], path)])
        slot.loaded.add(loaded["digest"])
        return loaded

    async def _ask(self, slot: _Slot, method: Template, request: dict[str, Any], action: str, seconds: float) -> Reply:
        if not self._closed and (slot.connection is None or slot.connection.ending):
            slot.connection, slot.loaded = await self._spawn(), set()
        if self._closed or slot.connection is None:
            slot.kill()
            raise UsageError("this session is closed")
        try:
            pending = slot.connection.request(method, request, seconds)
        except (TypeError, ValueError) as error:
            raise UsageError(f"cannot send the call to {action}: {error}") from None
        try:
            return await pending
        except BaseException as error:
            # Timed out or cancelled, the guest is still running.
            slot.kill()
            if not isinstance(error, Failure):
                raise
            if isinstance(error, TimedOut):
                raise CallTimeoutError(f"{action} did not finish within {seconds:g} s, and was stopped") from None
            raise translate(error, "wasm", action) from None

    async def _spawn(self) -> Connection:
        # Isolated, so that nothing in the workspace can pass for a module; it is told only where these two are.
        origins = (spec.origin for name in ("ferrule", "wasmtime") if (spec := find_spec(name)))
        folders = [str(Path(origin).parents[1]) for origin in origins if origin]
        args, cwd = ("-I", "-c", _START, *folders), str(self.options.workspace)
        launch = Launch(command=sys.executable, args=args, env=inherited(()), cwd=cwd, summary="a WASM worker")
        return await spawn("wasm", launch, self.options)
