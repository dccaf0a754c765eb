"""The OpenAI Agents SDK: `Agent(name=..., tools=tools(session))`."""

from __future__ import annotations

from ferrule._calls.tool import Tool
from ferrule._session.session import Session
from ferrule._session.sync import as_async
from ferrule._support.extras import require
from ferrule.adapters._common import AnySession, answer, described
from ferrule.agent._messages import flagged_text, image_url, tool_call

require("agents", "openai-agents")

import agents  # noqa: E402


def tools(session: AnySession) -> list[agents.Tool]:
    """The tools as they are now. Call it again after `session.refresh()`."""
    return [_function_tool(as_async(session), tool) for tool in session.model_tools]


def _function_tool(session: Session, tool: Tool) -> agents.FunctionTool:
    async def invoke(context: object, arguments: str) -> str | list[agents.ToolOutputText | agents.ToolOutputImage]:
        message = await answer(session, tool_call("", tool.name, arguments))
        if "images" not in message:
            return flagged_text(message)
        images = (agents.ToolOutputImage(image_url=image_url(image)) for image in message["images"])
        return [agents.ToolOutputText(text=flagged_text(message)), *images]

    # Strict mode would make every optional argument required.
    return agents.FunctionTool(**described(tool, "params_json_schema"), on_invoke_tool=invoke, strict_json_schema=False)
