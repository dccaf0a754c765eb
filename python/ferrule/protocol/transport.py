"""What differs between transports. Everything else in this package is written once."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ferrule._core import Connection, Failure
from ferrule.declarations import ServerSpec
from ferrule.errors import ConnectError
from ferrule.policy.launch import Launch
from ferrule.policy.options import HostOptions
from ferrule.protocol.listing import ToolList

if TYPE_CHECKING:
    from ferrule.protocol.oauth import Authoriser

Headers = list[tuple[str, str]]


class Transport(ABC):
    #: Whether the server could be a modern one.
    probes = True
    #: How long `server/discover` may go unanswered before `initialize` is tried. None waits for the answer.
    probe_patience: float | None = None
    #: Set where OAuth could apply.
    auth: Authoriser | None = None

    def __init__(self, spec: ServerSpec, launch: Launch, options: HostOptions) -> None:
        self.spec = spec
        self.launch = launch
        self.options = options

    @abstractmethod
    async def open(self) -> Connection:
        """A new connection, on which nothing has been said."""

    def listed(self, tools: ToolList, modern: bool) -> None:  # noqa: B027
        """Called with each listing, from which it drops the tools that this transport cannot call."""

    def headers(self, method: str, params: Mapping[str, Any], modern_version: str | None) -> Headers | None:
        """What to send beside a request."""
        return None

    async def recover(self, connection: Connection, failure: Failure, attempt: int) -> bool:
        """Mend what made a request fail before the server acted on it. True means: send it again."""
        return False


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


def for_launch(spec: ServerSpec, launch: Launch, options: HostOptions) -> Transport:
    if launch.url is None:
        return StdioTransport(spec, launch, options)
    from ferrule.protocol import remote

    return remote.HttpTransport(spec, launch, options)
