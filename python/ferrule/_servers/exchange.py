"""Sees one request through whatever comes up: a dead server, a challenge, or a server that needs input first."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from ferrule._core import Failure, Reply, finite
from ferrule._mcp.failures import quoted, translate, urls_to_visit
from ferrule._mcp.link import Link
from ferrule._servers.supervisor import Server
from ferrule._support.lenient import as_dict
from ferrule.errors import CallTimeoutError, ProtocolError

T = TypeVar("T")

_MOST_ROUNDS = 10
_ROUND_PAUSE = 0.05
_HEADER_MISMATCH = -32020


@dataclass(slots=True)
class Exchange:
    server: Server
    method: str
    params: dict[str, Any]
    #: Given for a tool call.
    arguments: Mapping[str, Any] | None = None
    #: The caller's own limit on the whole exchange. Without one, each request has the declared timeout.
    timeout: float | None = None
    progress: Callable[[dict[str, Any], int], object] | None = None
    #: Called before each sending, which it may refuse by raising.
    check: Callable[[], None] = lambda: None

    async def run(self, first: tuple[Link, Reply | Failure] | None = None, elapsed: float = 0) -> Reply:
        """`first` is the outcome of an attempt that the caller has already made, in `elapsed` seconds."""
        due = None if self.timeout is None else asyncio.get_running_loop().time() + self.timeout - elapsed
        link, outcome = first or await self._send(self.params, due)
        params, rounds, attempt = self.params, 0, 0
        resent = relisted = visited = False
        while True:
            if isinstance(outcome, Reply):
                if outcome.complete:
                    return outcome
                rounds += 1
                params = self.params | await self._within(due, self._inputs(outcome.value(), rounds))
            elif outcome.args[0] == "lost" and not outcome.args[1]["sent"] and not resent:
                # The only replay: the request provably never left.
                resent = True
            elif as_dict(outcome.args[1].get("error")).get("code") == _HEADER_MISMATCH and link.modern and not relisted:
                # Turned away unrun: the tool's `x-mcp-header` annotations have changed since we listed it.
                relisted = True
                await self._within(due, self.server.relist())
            elif not visited and await self._within(due, self._visit(outcome)):
                visited = True
            elif await self._within(due, self._recover(link, outcome, attempt)):
                attempt += 1
            else:
                raise translate(outcome, self.server.spec.id, self._action, self._limit)
            link, outcome = await self._send(params, due)

    async def _send(self, params: dict[str, Any], due: float | None) -> tuple[Link, Reply | Failure]:
        link, spec = await self._within(due, self.server.live_link()), self.server.spec
        self.check()
        in_turn = self.arguments is not None and not spec.parallel
        template = link.template(self.method, params, timeout=spec.timeout_seconds, in_turn=in_turn)
        left = None if due is None else max(due - asyncio.get_running_loop().time(), 1e-6)
        try:
            return link, await link.connection.request(template, self.arguments, left, self.progress)
        except Failure as failure:
            return link, failure.with_traceback(None)

    async def _recover(self, link: Link, failure: Failure, attempt: int) -> bool:
        mend = partial(link.transport.recover, link.connection, failure, attempt)
        return await self.server.client.signed_in(link.transport, mend)

    async def _visit(self, failure: Failure) -> bool:
        """Whether the server put the request off until the user has been to some pages, and the user agreed to go."""
        client, wanted = self.server.client, urls_to_visit(failure.args[1].get("error"))
        if not wanted or not client.capabilities:
            return False
        for params in wanted:
            if (await client.answer(self.server.spec.id, "elicitation/create", params))["action"] != "accept":
                return False
        return True

    async def _inputs(self, result: dict[str, Any], rounds: int) -> dict[str, Any]:
        """What to add to the request for its next round."""
        server = self.server
        if result["resultType"] != "input_required":
            raise ProtocolError(f"unknown resultType {quoted(result['resultType'])}", server=server.spec.id)
        if rounds > _MOST_ROUNDS:
            raise ProtocolError(f"{self._action} still wanted input after {_MOST_ROUNDS} rounds", server=server.spec.id)
        responses = {}
        for key, request in as_dict(result.get("inputRequests")).items():
            method, params = as_dict(request).get("method"), as_dict(request).get("params")
            responses[key] = await server.client.answer(server.spec.id, method, params)
        if not responses:
            await asyncio.sleep(_ROUND_PAUSE * rounds)
        more = {"inputResponses": responses or None, "requestState": finite(result.get("requestState"))}
        return {key: value for key, value in more.items() if value is not None}

    async def _within(self, due: float | None, step: Awaitable[T]) -> T:
        try:
            async with asyncio.timeout_at(due) as limit:
                return await step
        except TimeoutError:
            if not limit.expired():
                raise
            message = f"{self._action} ran out of {self._limit} while waiting for a restart, a login or an answer"
            raise CallTimeoutError(message, server=self.server.spec.id) from None

    @property
    def _action(self) -> str:
        return self.method if self.arguments is None else quoted(self.params["name"])

    @property
    def _limit(self) -> str:
        if self.timeout is not None:
            return f"{self.timeout:g} s (this call's timeout)"
        return f"{self.server.spec.timeout_seconds:g} s (timeout_seconds; a call may pass its own timeout)"
