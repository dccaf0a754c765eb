"""A tool of an MCP server. This is the fast path: one call into the core, unless something comes up."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from time import monotonic
from typing import Any

from ferrule._calls.call import Call, Handler
from ferrule._calls.tool import Tool
from ferrule._core import Failure, Load, Reply, Template, loads
from ferrule._mcp.link import Link
from ferrule._mcp.param_headers import unannotated
from ferrule._mcp.results import ToolResult
from ferrule._policy.authority import Rule
from ferrule._servers.exchange import Exchange
from ferrule._servers.pool import Pool
from ferrule._servers.supervisor import Server
from ferrule._support.lenient import as_dict
from ferrule.errors import UnknownToolError, UsageError


@dataclass(frozen=True, slots=True)
class Provenance:
    """What all the tools of one server share."""

    pool: Pool
    rule: Rule


class McpTool(Tool):
    kind = "mcp"

    def __init__(self, name: str, json: bytes, provenance: Provenance) -> None:
        self.name = name
        self._json = json
        self._from = provenance

    @cached_property
    def definition(self) -> dict[str, Any]:
        """As the server listed it, under its own name."""
        return dict(loads(self._json))

    @property
    def server(self) -> str:
        return self._from.pool.first.spec.id

    @property
    def _rule(self) -> Rule:
        return self._from.rule

    @property
    def _aliases(self) -> tuple[str, ...]:
        own = self.definition["name"]
        return own, f"{self.server}__{own}"

    @property
    def _not_for_models(self) -> str | None:
        if as_dict(self.definition.get("execution")).get("taskSupport") == "required":
            return "task-only"
        visibility = as_dict(as_dict(self.definition.get("_meta")).get("ui")).get("visibility")
        return "app-only" if isinstance(visibility, list) and "model" not in visibility else None

    @property
    def _origin(self) -> str:
        return str(self._from.pool.first.spec.path or super()._origin)

    @property
    def _sleeping_server(self) -> Server | None:
        pool = self._from.pool
        return pool.first if pool.first.link is None and not pool.lends else None

    def _compile(self) -> Handler:
        # A private copy, since the caller may do as it likes with `definition`.
        pool, listed = self._from.pool, loads(self._json)
        shared = _Sender(self, listed, pool.first)

        async def send_to_copy(call: Call) -> ToolResult:
            assert call.lease is not None, "only a batch divides a pool, and its calls all have leases"
            loan = await call.wait(call.lease.borrow(pool))
            result = await _Sender(self, listed, loan.server).send(call)
            loan.check_answered()
            return result

        return send_to_copy if pool.lends else shared.send


class _Sender:
    """Sends one tool's calls to one server."""

    __slots__ = ("_listed", "_prepared", "_schema", "_server", "_tool")

    def __init__(self, tool: McpTool, listed: dict[str, Any], server: Server) -> None:
        self._tool, self._listed, self._server, self._schema = tool, listed, server, listed.get("outputSchema")
        self._prepared: tuple[Link, Template] | None = None

    async def send(self, call: Call) -> ToolResult:
        first: tuple[Link, Reply | Failure] | None = None
        timeout = call.timeout
        start = 0 if timeout is None else monotonic()
        try:
            if (prepared := self._prepared or self.prepare()) and not (call.meta or call.waited):
                link, template = prepared
                try:
                    if call.blocking:
                        reply = link.connection.request_blocking(template, call.arguments, timeout)
                    else:
                        reply = await link.connection.request(template, call.arguments, timeout, call.progress)
                    if reply.complete:
                        return ToolResult(reply, self._schema)
                    first = link, reply
                except Failure as failure:
                    first = link, failure.with_traceback(None)
                # The link may be replaced.
                self._prepared = None
            params = {"name": self._listed["name"]}
            exchange = Exchange(
                self._server, "tools/call", params, timeout, call.meta, call.arguments, call.progress, self._check
            )
            return ToolResult(await call.wait(exchange.run(first, monotonic() - start + call.waited)), self._schema)
        except (TypeError, ValueError) as error:
            raise UsageError(f"cannot send the call to {self._tool.name}: {error}", server=self._tool.server) from None

    def prepare(self) -> tuple[Link, Template] | None:
        if (link := self._server.link) is not None:
            self._check()
            self._prepared = link, link.call_template("tools/call", {"name": self._listed["name"]})
        return self._prepared

    def _check(self) -> None:
        """A restarted server may offer something else under this name, which the gate has not seen."""
        offered = self._server.tools.listing.items.get(self._listed["name"], b"{}")
        if offered != self._tool._json and unannotated(loads(offered)) != unannotated(self._listed):
            message = f"the server has changed or dropped {self._tool.name}; it was not sent"
            raise UnknownToolError(message, server=self._tool.server)


def attach(load: Load, place: int, server: Server, tools: Sequence[McpTool]) -> None:
    """Have the core's load generator call tools, which the gate has passed, on one copy of their server.

    Raises UnknownToolError if that copy does not list them as they were approved.
    """
    prepared = [each for tool in tools if (each := _Sender(tool, loads(tool._json), server).prepare())]
    if prepared:
        load.attach(place, prepared[0][0].connection, [template for _, template in prepared])


def is_same(tool: McpTool, json: bytes) -> bool:
    """A server may write the same definition in another order."""
    return json == tool._json or bool(loads(json) == loads(tool._json))
