"""LangChain and LangGraph: `create_agent(model, tools(session))`, or `ToolNode(tools(session))`."""

from __future__ import annotations

from typing import Any

from ferrule import background
from ferrule.adapters.common import AnySession, answer, described, unwrap
from ferrule.extras import require
from ferrule.session import Session

require("langchain_core", "langchain")

from langchain_core.messages.content import create_image_block  # noqa: E402
from langchain_core.tools import BaseTool, ToolException  # noqa: E402


def tools(session: AnySession) -> list[BaseTool]:
    """The tools as they are now. Call it again after `session.refresh()`."""
    made = [_SessionTool(**described(tool, "args_schema"), handle_tool_error=True) for tool in session.tools]
    for tool in made:
        tool._session = unwrap(session)
    return [*made]


class _SessionTool(BaseTool):
    """Not a StructuredTool, which would take an argument named `config` or `run_manager` for its own."""

    _session: Session

    def _run(self, /, **arguments: Any) -> Any:
        return background.wait(self._arun(**arguments))

    async def _arun(self, /, **arguments: Any) -> Any:
        message = await answer(self._session, {"id": "", "name": self.name, "arguments": arguments})
        if message.get("is_error"):
            raise ToolException(message["content"])
        if "images" not in message:
            return message["content"]
        images = (create_image_block(base64=each["data"], mime_type=each["media_type"]) for each in message["images"])
        return [{"type": "text", "text": message["content"]}, *images]
