"""What the host offers a server: the capabilities that it declares, and its answers to the server's requests."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ferrule import background
from ferrule.errors import RpcError
from ferrule.protocol.lenient import as_dict

METHOD_NOT_FOUND = -32601


@dataclass(frozen=True, slots=True, kw_only=True)
class Elicitation:
    """A server's question for the user: a form to fill in, or a URL to visit."""

    server: str
    message: str
    mode: Literal["form", "url"]
    #: The form's fields, as a flat JSON Schema.
    schema: dict[str, Any]
    url: str | None


#: Returns the form's values, or True, to accept; False to decline; None to cancel.
Elicitor = Callable[[Elicitation], Mapping[str, Any] | bool | Awaitable[Mapping[str, Any] | bool | None] | None]


class Client:
    def __init__(self, elicit: Elicitor | None = None) -> None:
        self.capabilities: dict[str, Any] = {"elicitation": {"form": {}, "url": {}}} if elicit else {}
        self._elicit = elicit
        #: The loop that the user's callback expects to run on.
        self.home: asyncio.AbstractEventLoop | None = None

    async def answer(self, server: str, method: Any, params: Any) -> dict[str, Any]:
        """Raises RpcError for what the host does not offer."""
        if method != "elicitation/create" or self._elicit is None:
            fix = "; pass elicit= to answer it" if method == "elicitation/create" else ""
            raise RpcError(f"the host does not offer {method}{fix}", server=server, code=METHOD_NOT_FOUND)
        params = as_dict(params)
        question = Elicitation(
            server=server,
            message=str(params.get("message") or ""),
            mode="url" if params.get("mode") == "url" else "form",
            schema=as_dict(params.get("requestedSchema")),
            url=str(params["url"]) if params.get("url") else None,
        )
        answer = await background.call_back(self._elicit, question, home=self.home)
        if answer is None or answer is False:
            return {"action": "cancel" if answer is None else "decline"}
        if question.mode == "url":
            return {"action": "accept"}
        fields = as_dict(question.schema.get("properties"))
        defaults = {name: field["default"] for name, field in fields.items() if "default" in as_dict(field)}
        return {"action": "accept", "content": defaults | ({} if answer is True else dict(answer))}
