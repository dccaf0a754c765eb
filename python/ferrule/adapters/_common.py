"""What every adapter does alike: describe a tool to a model, and answer a model's call."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ferrule._calls.tool import Tool
from ferrule._core import scrub
from ferrule._session.session import Session
from ferrule._session.sync import SyncSession
from ferrule.agent._messages import Message, ToolCall, has_mark
from ferrule.agent._provider import Completion
from ferrule.agent._results import MODEL_MISTAKES, hides_secret, holds_mark, refusal, result_message, text_message
from ferrule.agent._schemas import adapt
from ferrule.agent._toolset import definition
from ferrule.errors import DeniedError, FerruleError, ProtocolError, UsageError

AnySession = Session | SyncSession

_log = logging.getLogger("ferrule")


def unwrap(session: AnySession) -> Session:
    return session.session if isinstance(session, SyncSession) else session


def described(tool: Tool, schema_key: str) -> dict[str, Any]:
    """Its `name`, `description` and schema, as model APIs take them and without known secrets."""
    return definition(tool, adapt(tool.input_schema), schema_key)


async def answer(session: Session, call: ToolCall) -> Message:
    """What the model is to be told, scrubbed and cut to size, however the call ends."""
    registry, limit = session.registry, session.options.limits.max_result_chars

    def was_shown_mark() -> bool:
        # The conversation is the framework's, and may have begun in another session or process.
        return registry.marks_shown != {"verbatim"} or has_mark(
            [described(tool, "schema") for tool in registry.offered]
        )

    if refused := refusal(call, registry, was_shown_mark, limit):
        return refused
    message = await _called(session, call, limit)
    if holds_mark(message):
        registry.marks_shown.add("secret" if hides_secret(message) else "verbatim")
    return message


async def _called(session: Session, call: ToolCall, limit: int) -> Message:
    arguments = call["arguments"]
    assert isinstance(arguments, dict)
    try:
        result = await session.registry.call(call["name"], arguments)
        return await result_message(call, result, limit, is_servers=session.registry.is_servers(call["name"]))
    except MODEL_MISTAKES as error:
        reason = error.message
    except FerruleError as error:
        # Only the operator can put this right, and no framework would tell them.
        _log.warning("the call to %r failed: %r", call["name"], str(error))
        cause = "The host did not allow this call" if isinstance(error, DeniedError) else "The tool is unavailable"
        reason = f"{cause}; this is no fault of the arguments: {error.message}"
    return text_message(call, scrub(reason), limit, is_error=True)


async def answer_all(session: AnySession, calls: Iterable[ToolCall]) -> list[Message]:
    return await asyncio.gather(*(answer(unwrap(session), call) for call in calls))


def calls_in(reply: Any, parse: Callable[[dict[str, Any]], Completion], request: str) -> Sequence[ToolCall]:
    try:
        return parse(plain(reply)).message.get("tool_calls", ())
    except ProtocolError:
        raise UsageError(f"this adapter takes all that {request} returned, not this {type(reply).__name__}") from None


def plain(reply: Any) -> dict[str, Any]:
    """An SDK's reply object, or the same as a dict."""
    return dict(reply) if isinstance(reply, Mapping) else dict(reply.model_dump(warnings=False))
