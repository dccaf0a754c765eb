"""Calls as they go back to an API, which checks an earlier reply's as strictly as anything else."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ferrule._core import dumps
from ferrule.agent._messages import Message, ToolCall


def arguments_text(call: ToolCall) -> str:
    """Servers parse these to fill a chat template, so malformed ones would fail every later request."""
    return "{}" if isinstance(call["arguments"], str) else dumps(call["arguments"]).decode()


def unfinished(call: ToolCall) -> ToolCall:
    """For the last call of a reply that was cut off, whose arguments a server may have closed, or left empty.

    Half of a call must not run, and the loop refuses one whose arguments are open text.
    """
    return call if isinstance(call["arguments"], str) else call | {"arguments": arguments_text(call)[:-1]}


def with_valid_ids(messages: Sequence[Message], valid: re.Pattern[str]) -> Sequence[Message]:
    """A conversation may have begun with another provider, whose ids are freer and can repeat from step to step."""
    ids = [call["id"] for message in messages if "tool_calls" in message for call in message["tool_calls"]]
    if len(taken := set(ids)) == len(ids) and all(map(valid.fullmatch, ids)):
        return messages
    # Nine letters and digits are what the strictest takes.
    unused = (name for number in range(2 * len(ids)) if (name := f"call{number:05}") not in taken)
    latest: dict[str, str] = {}
    renamed = []
    for message in messages:
        if "tool_calls" in message:
            for call in message["tool_calls"]:
                is_usable = call["id"] not in latest and valid.fullmatch(call["id"])
                latest[call["id"]] = call["id"] if is_usable else next(unused)
            message = message | {"tool_calls": [call | {"id": latest[call["id"]]} for call in message["tool_calls"]]}
        elif message["role"] == "tool":
            message = message | {"tool_call_id": latest.get(message["tool_call_id"], message["tool_call_id"])}
        renamed.append(message)
    return renamed
