"""What every adapter does alike: describe a tool to a model, and answer a model's call."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal
from weakref import WeakKeyDictionary

from ferrule._calls.tool import Tool
from ferrule._session.session import Session, backend_of
from ferrule._session.sync import SyncSession, as_async
from ferrule.agent._messages import Message, ToolCall, has_redaction
from ferrule.agent._provider import Completion
from ferrule.agent._results import hides_secret, make_call, refusal, shows_redaction
from ferrule.agent._schemas import adapt
from ferrule.agent._toolset import definition
from ferrule.errors import DeniedError, ProtocolError, UsageError

AnySession = Session | SyncSession

_log = logging.getLogger("ferrule")
#: The kinds of `[redacted]` that each session's models have seen: in place of a secret, or as ordinary text.
_redactions_seen: WeakKeyDictionary[Session, set[Literal["secret", "verbatim"]]] = WeakKeyDictionary()


def described(tool: Tool, schema_key: str) -> dict[str, Any]:
    """Its `name`, `description` and schema, as model APIs take them and without known secrets."""
    return definition(tool, adapt(tool.input_schema), schema_key)


async def answer(session: Session, call: ToolCall) -> Message:
    """What the model is to be told, scrubbed and cut to size, however the call ends."""
    backend = backend_of(session)
    registry, limit, shown = backend.registry, backend.options.limits.max_result_chars, _redactions_seen.get(session)

    def saw_redaction() -> bool:
        # The conversation is the framework's, and may have begun in another session or process.
        told = (described(tool, "schema") for tool in session.model_tools)
        return shown != {"verbatim"} or has_redaction([*told, *session.instructions.values()])

    if refused := refusal(call, registry, saw_redaction, limit):
        return refused
    outcome = await make_call(session.call, registry, call, limit)
    message = outcome.message
    if fault := outcome.fault:
        # Only the operator can put this right, and no framework would tell them.
        _log.warning("the call to %r failed: %r", call["name"], str(fault))
        cause = "The host did not allow this call" if isinstance(fault, DeniedError) else "The tool is unavailable"
        message["content"] = f"{cause}; this is no fault of the arguments: {message['content']}"
    if shows_redaction(message):
        _redactions_seen.setdefault(session, set()).add("secret" if hides_secret(message) else "verbatim")
    return message


async def answer_all(session: AnySession, calls: Iterable[ToolCall]) -> list[Message]:
    return await asyncio.gather(*(answer(as_async(session), call) for call in calls))


def calls_in(reply: Any, parse: Callable[[dict[str, Any]], Completion], request: str) -> Sequence[ToolCall]:
    try:
        return parse(plain(reply)).message.get("tool_calls", ())
    except ProtocolError:
        raise UsageError(f"this adapter takes all that {request} returned, not this {type(reply).__name__}") from None


def plain(reply: Any) -> dict[str, Any]:
    """An SDK's reply object, or the same as a dict."""
    return dict(reply) if isinstance(reply, Mapping) else dict(reply.model_dump(warnings=False))
