"""A session: one source's tools, connected and governed."""

from __future__ import annotations

import asyncio
import atexit
import os
from collections.abc import Callable, Generator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from ferrule._calls.tool import Tool
from ferrule._config import Declarations, Source
from ferrule._config.options import HostOptions
from ferrule._mcp.failures import FORKED
from ferrule._servers.supervisor import Server
from ferrule._session.catalog import NOT_OPEN, Catalog
from ferrule._session.context import Context
from ferrule._session.diagnostics import Diagnostic
from ferrule._session.library import Library
from ferrule._session.local import LocalTools
from ferrule._session.states import State
from ferrule._support import background
from ferrule._tools import subagent
from ferrule.errors import UsageError

if TYPE_CHECKING:
    from ferrule.agent import Agent, Answer

_open: set[Session] = set()


class Session:
    """Use it with `async with`, or await it and later `close()` it. Any thread or event loop may call it."""

    def __init__(
        self,
        source: Source,
        context_for: Callable[[Source], Context],
        functions: Sequence[Callable[..., Any]] = (),
        parent: Session | None = None,
    ) -> None:
        self._context_for = context_for
        self._context = context_for(source)
        self.options: HostOptions = self._context.options
        self._depth: int = parent._depth + 1 if parent else 0
        run_child = self._run_child if self._depth < self.options.limits.max_subagent_depth else None
        local = LocalTools(functions, self.options, run_child)
        self._catalog: Catalog = Catalog(source, self._context, local, parent._catalog if parent else None)
        #: The tools behind their gate, for code that builds on a session.
        self.registry = self._catalog.registry
        #: `await call(name, arguments, timeout=None, on_progress=None)`. A method here would only add a hop.
        self.call = self.registry.call
        self._parent = parent
        self._agent: tuple[Declarations, Agent] | None = None
        self._library = Library(self._catalog)
        self._children: set[Session] = set()
        self._pid = os.getpid()

    @property
    def tools(self) -> Sequence[Tool]:
        if not self._catalog.was_opened:
            raise UsageError(NOT_OPEN)
        self._catalog.renew_lists_soon()
        return self.registry.tools

    @property
    def model_tools(self) -> Sequence[Tool]:
        """Those that a model is offered: all but the denied ones, and those that are only for apps or tasks."""
        return self.tools and self.registry.offered

    @property
    def diagnostics(self) -> Sequence[Diagnostic]:
        """Each server or tool that is skipped: which, why, and what to do."""
        return self._catalog.diagnostics

    @property
    def declarations(self) -> Declarations:
        return self._catalog.declarations

    @property
    def servers(self) -> Mapping[str, Server]:
        """The connected servers, by id."""
        entries = tuple(self._catalog.entries.items())
        return {name: entry.server for name, entry in entries if entry.server and entry.state is State.READY}

    @property
    def agent(self) -> Agent:
        """The model loop, as the declarations now describe it."""
        from ferrule.agent import Agent

        if self._agent is None or self._agent[0] is not self.declarations:
            parent = self._parent.agent if self._parent else None
            agent = Agent(self.declarations, self.options, provider=self._context.provider, parent=parent)
            self._agent = self.declarations, agent
        return self._agent[1]

    async def list_resources(self, server: str, *, timeout: float | None = None) -> list[dict[str, Any]]:
        """A server's resources, each with a `uri` and a `name`."""
        return await background.run(self._library.list_all(server, "resources/list", timeout))

    async def list_resource_templates(self, server: str, *, timeout: float | None = None) -> list[dict[str, Any]]:
        """Patterns of further resources, each with a `uriTemplate`."""
        return await background.run(self._library.list_all(server, "resources/templates/list", timeout))

    async def read_resource(self, server: str, uri: str, *, timeout: float | None = None) -> list[dict[str, Any]]:
        """A resource's parts, each with a `uri` and either `text` or a Base64 `blob`."""
        return await background.run(self._library.read_resource(server, uri, timeout))

    async def list_prompts(self, server: str, *, timeout: float | None = None) -> list[dict[str, Any]]:
        """A server's prompts, each with a `name` and perhaps `arguments`."""
        return await background.run(self._library.list_all(server, "prompts/list", timeout))

    async def get_prompt(
        self, server: str, name: str, arguments: Mapping[str, str] | None = None, *, timeout: float | None = None
    ) -> dict[str, Any]:
        """A prompt, filled in: its `description` and `messages`."""
        return await background.run(self._library.get_prompt(server, name, arguments, timeout))

    async def run(self, prompt: str, **options: Any) -> Answer:
        """One turn: refresh, then let the model use the tools until it answers. `options` are `Agent.run`'s."""
        await self.refresh()
        return await self.agent.run(self.registry, prompt, **options)

    def child(self, folder: Path) -> Session:
        """A subagent's session, not yet opened. It has its own authority and connections."""
        source = Source(folder, max_bytes=self.options.limits.max_declaration_bytes)
        return Session(source, self._context_for, parent=self)

    async def refresh(self) -> None:
        """Bring servers and tools in step with the files, and retry those that are due."""
        self._check_process()
        if not self._catalog.is_current():
            await background.run(self._catalog.refresh())

    async def close(self) -> None:
        """Stop the servers. It can be called from anywhere, and again."""
        if self._pid == os.getpid():
            await background.run(self._close())

    async def __aenter__(self) -> Self:
        self._check_process()
        if self not in _open:
            background.loop()
            _open.add(self)
            self._context.client.home = background.callers_loop()
            try:
                await background.run(self._catalog.open())
            except BaseException:
                await self.close()
                raise
        else:
            await background.run(self._catalog.settled())
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def _close(self) -> None:
        # A task of its own, so that cancelling the caller cannot leave the work half done.
        closing = [
            background.start(each) for each in (self._catalog.close(), *map(Session._close, tuple(self._children)))
        ]
        await asyncio.wait(closing)
        _open.discard(self)

    async def _run_child(self, folder: Path, prompt: str) -> str:
        child = self.child(folder)
        self._children.add(child)
        try:
            async with child:
                answer = await child.run(prompt)
                return subagent.reply(
                    answer.output, answer.finish, (each for each in child.diagnostics if each.is_missing)
                )
        finally:
            self._children.discard(child)

    def _check_process(self) -> None:
        if self._pid != os.getpid():
            raise UsageError(FORKED)


@atexit.register
def _close_at_exit() -> None:
    """Gives servers their orderly end. Should this never run, the guardian ends them."""

    async def close_all() -> None:
        await asyncio.gather(*(session.close() for session in tuple(_open)))

    if any(session._pid == os.getpid() for session in tuple(_open)):
        background.wait(close_all())
