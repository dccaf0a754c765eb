"""For a loop of your own on the `openai` SDK, with the Responses API. It does not import the SDK."""

from __future__ import annotations

from typing import Any

from ferrule._support import background
from ferrule.adapters._common import AnySession, answer_all, described, plain
from ferrule.agent._messages import Message, ToolCall, data_url, flagged_text, tool_call


def tools(session: AnySession) -> list[Any]:
    """For `tools=`. Strict mode, the default here, would make every optional argument required."""
    return [{"type": "function", **described(tool, "parameters"), "strict": False} for tool in session.model_tools]


async def results(session: AnySession, response: Any) -> list[Any]:
    """Make a response's calls, and give the input items that answer them: none, if it made no call."""
    calls = (_call(item) for item in plain(response)["output"] if item["type"] == "function_call")
    return [
        {"type": "function_call_output", "call_id": message["tool_call_id"], "output": _output(message)}
        for message in await answer_all(session, calls)
    ]


def results_sync(session: AnySession, response: Any) -> list[Any]:
    return background.wait(results(session, response))


def _call(item: dict[str, Any]) -> ToolCall:
    # A call that was cut off before its arguments must not run as one that has none.
    cut = item.get("status") == "incomplete"
    return tool_call(item["call_id"], item["name"], item["arguments"] or ("{" if cut else None))


def _output(message: Message) -> Any:
    images = [{"type": "input_image", "image_url": data_url(image)} for image in message.get("images", ())]
    return [{"type": "input_text", "text": flagged_text(message)}, *images] if images else flagged_text(message)
