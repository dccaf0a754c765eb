"""A server that is a child process."""

from __future__ import annotations

import asyncio
from contextlib import suppress

from ferrule._core import Connection
from ferrule._mcp.transport import Transport
from ferrule.errors import ConnectError


class StdioTransport(Transport):
    probe_patience = 1.0

    async def open(self) -> Connection:
        launch, limits = self.launch, self.options.limits
        assert launch.command is not None and launch.cwd is not None
        spawning = Connection.spawn(
            self.spec.id,
            (launch.command, launch.args),
            launch.env,
            launch.cwd,
            f"{self.options.home}/logs/mcp-stderr.log",
            (limits.max_message_bytes, limits.max_json_depth),
        )
        try:
            return await spawning
        except OSError as error:
            raise ConnectError(f"cannot start {launch.command}: {error}", server=self.spec.id) from None
        except asyncio.CancelledError:
            # A launch cannot be called off, and whoever cancels counts on no process being left.
            with suppress(OSError, asyncio.InvalidStateError):
                await (await spawning).close()
            raise
