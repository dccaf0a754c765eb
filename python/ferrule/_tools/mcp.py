"""A tool of an MCP server. This is the fast path: one call into the core, unless something comes up."""

from __future__ import annotations

from time import monotonic
from typing import Any

from ferrule._calls.tool import Arguments, ProgressSink, Tool
from ferrule._core import Failure, Reply, Template
from ferrule._mcp.link import Link
from ferrule._mcp.param_headers import unannotated
from ferrule._mcp.results import ToolResult
from ferrule._policy.authority import Rule
from ferrule._servers.exchange import Exchange
from ferrule._servers.supervisor import Server
from ferrule._support import background
from ferrule._support.definitions import expanded
from ferrule._support.lenient import as_dict
from ferrule.errors import UnknownToolError, UsageError


class McpTool(Tool):
    __slots__ = ("_listed", "_prepared", "host", "name", "rule")

    kind = "mcp"

    def __init__(self, name: str, definition: dict[str, Any], host: Server, rule: Rule) -> None:
        self.name = name
        self._listed = definition
        self.host = host
        self.rule = rule
        self._prepared: tuple[Link, Template] | None = None

    @property
    def definition(self) -> dict[str, Any]:
        """As the server listed it, under its own name."""
        return expanded(self._listed)

    @property
    def server(self) -> str:
        return self.host.spec.id

    @property
    def aliases(self) -> tuple[str, ...]:
        own = self._listed["name"]
        return own, f"{self.server}__{own}"

    @property
    def not_for_models(self) -> str | None:
        if "_meta" not in self._listed and "execution" not in self._listed:
            return None
        if as_dict(self.definition.get("execution")).get("taskSupport") == "required":
            return "task-only"
        visibility = as_dict(as_dict(self.definition.get("_meta")).get("ui")).get("visibility")
        return "app-only" if isinstance(visibility, list) and "model" not in visibility else None

    @property
    def origin(self) -> str:
        return str(self.host.spec.path or f"the server {self.server}")

    def on(self, twin: Server) -> McpTool:
        """The same tool on a twin of its server."""
        return McpTool(self.name, self._listed, twin, self.rule)

    def template(self, link: Link) -> Template:
        spec, params = self.host.spec, {"name": self._listed["name"]}
        return link.template("tools/call", params, timeout=spec.timeout_seconds, in_turn=not spec.parallel)

    async def _invoke(self, arguments: Arguments, timeout: float | None, progress: ProgressSink | None) -> ToolResult:
        start = 0 if timeout is None else monotonic()
        prepared = self._prepared or self._prepare()
        first: tuple[Link, Reply | Failure] | None = None
        if prepared:
            try:
                reply = await prepared[0].connection.request(prepared[1], arguments, timeout, progress)
                if reply.complete:
                    return ToolResult(reply, self._listed)
                first = prepared[0], reply
            except Failure as failure:
                first = prepared[0], failure.with_traceback(None)
            except (TypeError, ValueError) as error:
                raise self._unsendable(error) from None
        return await self._see_through(arguments, timeout, progress, first, start)

    def _invoke_blocking(self, arguments: Arguments, timeout: float | None) -> ToolResult:
        start = 0 if timeout is None else monotonic()
        prepared = self._prepared or self._prepare()
        first: tuple[Link, Reply | Failure] | None = None
        if prepared:
            try:
                reply = prepared[0].connection.request_blocking(prepared[1], arguments, timeout)
                if reply.complete:
                    return ToolResult(reply, self._listed)
                first = prepared[0], reply
            except Failure as failure:
                first = prepared[0], failure.with_traceback(None)
            except (TypeError, ValueError) as error:
                raise self._unsendable(error) from None
        return background.wait(self._see_through(arguments, timeout, None, first, start))

    def _prepare(self) -> tuple[Link, Template] | None:
        if (link := self.host.link) is not None:
            self._check_unchanged()
            self._prepared = link, self.template(link)
        return self._prepared

    async def _see_through(
        self,
        arguments: Arguments,
        timeout: float | None,
        progress: ProgressSink | None,
        first: tuple[Link, Reply | Failure] | None,
        start: float,
    ) -> ToolResult:
        params = {"name": self._listed["name"]}
        exchange = Exchange(self.host, "tools/call", params, arguments, timeout, progress, self._check_unchanged)
        try:
            return ToolResult(await exchange.run(first, monotonic() - start), self.definition)
        except (TypeError, ValueError) as error:
            raise self._unsendable(error) from None
        finally:
            # The link may have been replaced.
            self._prepared = None

    def _check_unchanged(self) -> None:
        """A restarted server may offer something else under this name, which the gate has not seen."""
        offered = self.host.tools.definitions.get(self._listed["name"])
        if offered is not self._listed and unannotated(expanded(offered or {})) != unannotated(self.definition):
            raise UnknownToolError(
                f"the server has changed or dropped {self.name}; it was not sent", server=self.server
            )

    def _unsendable(self, error: Exception) -> UsageError:
        return UsageError(f"cannot send the call to {self.name}: {error}", server=self.server)
