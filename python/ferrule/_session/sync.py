"""The blocking face of a session. It adds no logic: it waits for the same code."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from ferrule._calls.progress import Progress
from ferrule._calls.tool import Tool
from ferrule._mcp.results import ToolResult
from ferrule._session.diagnostics import Diagnostic
from ferrule._session.host import SourceLike, connect
from ferrule._session.session import Session
from ferrule._support import background

if TYPE_CHECKING:
    from ferrule.agent import Answer


class _Raised(BaseException):
    """Carries a callback's exception out of the wait, which cancels the call as Ctrl-C does."""


class SyncSession:
    """Connected from the start, safe to share between threads, and usable where an event loop is already running."""

    def __init__(self, session: Session) -> None:
        #: The same session, for async code.
        self.session = session
        background.loop()
        try:
            background.wait(session.__aenter__())
        except BaseException:
            self.close()
            raise

    @property
    def tools(self) -> Sequence[Tool]:
        return self.session.tools

    @property
    def model_tools(self) -> Sequence[Tool]:
        return self.session.model_tools

    @property
    def diagnostics(self) -> Sequence[Diagnostic]:
        return self.session.diagnostics

    def call(
        self,
        name: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
        on_progress: Callable[[Progress], object] | None = None,
    ) -> ToolResult:
        if on_progress is None:
            return self.session.registry.call_blocking(name, arguments, timeout)

        def report(progress: Progress) -> object:
            try:
                return on_progress(progress)
            except Exception as error:
                raise _Raised(error) from None

        try:
            return background.wait(self.session.call(name, arguments, timeout=timeout, on_progress=report))
        except _Raised as raised:
            raise raised.args[0] from None

    def list_resources(self, server: str, *, timeout: float | None = None) -> list[dict[str, Any]]:
        return background.wait(self.session.list_resources(server, timeout=timeout))

    def list_resource_templates(self, server: str, *, timeout: float | None = None) -> list[dict[str, Any]]:
        return background.wait(self.session.list_resource_templates(server, timeout=timeout))

    def read_resource(self, server: str, uri: str, *, timeout: float | None = None) -> list[dict[str, Any]]:
        return background.wait(self.session.read_resource(server, uri, timeout=timeout))

    def list_prompts(self, server: str, *, timeout: float | None = None) -> list[dict[str, Any]]:
        return background.wait(self.session.list_prompts(server, timeout=timeout))

    def get_prompt(
        self, server: str, name: str, arguments: Mapping[str, str] | None = None, *, timeout: float | None = None
    ) -> dict[str, Any]:
        return background.wait(self.session.get_prompt(server, name, arguments, timeout=timeout))

    def run(self, prompt: str, **options: Any) -> Answer:
        return background.wait(self.session.run(prompt, **options))

    def refresh(self) -> None:
        background.wait(self.session.refresh())

    def close(self) -> None:
        background.wait(self.session.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def connect_sync(source: SourceLike, **options: Any) -> SyncSession:
    """As `connect`, blocking. For a shared host, use `SyncSession(host.session(source))`."""
    return SyncSession(connect(source, **options))
