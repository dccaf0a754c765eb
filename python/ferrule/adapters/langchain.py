"""LangChain and LangGraph: `create_agent(model, tools(session))`, or `ToolNode(tools(session))`."""

# No postponed annotations here: LangChain would evaluate those of `_arun` on every call.
from typing import Any

from ferrule import background
from ferrule.adapters.common import AnySession, answer, described, unwrap
from ferrule.extras import require
from ferrule.session import Session

require("langchain_core", "langchain")

from langchain_core.callbacks import AsyncCallbackManager  # noqa: E402
from langchain_core.messages import ToolMessage  # noqa: E402
from langchain_core.messages.content import create_image_block  # noqa: E402
from langchain_core.tools import BaseTool, ToolException  # noqa: E402
from pydantic import Field  # noqa: E402


def tools(session: AnySession) -> list[BaseTool]:
    """The tools as they are now. Call it again after `session.refresh()`."""
    return [_SessionTool(**described(tool, "args_schema"), session=unwrap(session)) for tool in session.tools]


class _SessionTool(BaseTool):
    """Not a StructuredTool, which would take an argument named `config` or `run_manager` for its own."""

    session: Session = Field(exclude=True, repr=False)
    handle_tool_error: Any = True

    async def arun(self, tool_input: Any, *rest: Any, **options: Any) -> Any:
        """LangChain's path for callbacks and tracing costs more than the call, so it is skipped if none listens."""
        call_id, verbose = options.get("tool_call_id"), bool(self.verbose or options.get("verbose"))
        usual = call_id and not rest and type(tool_input) is dict and self.handle_tool_error is True
        if not usual or AsyncCallbackManager.configure(options.get("callbacks"), self.callbacks, verbose).handlers:
            return await super().arun(tool_input, *rest, **options)
        try:
            return ToolMessage(await self._arun(**tool_input), tool_call_id=call_id, name=self.name)
        except ToolException as error:
            return ToolMessage(str(error), tool_call_id=call_id, name=self.name, status="error")

    def _run(self, /, **arguments: Any) -> Any:
        return background.wait(self._arun(**arguments))

    async def _arun(self, /, **arguments: Any) -> Any:
        message = await answer(self.session, {"id": "", "name": self.name, "arguments": arguments})
        if message.get("is_error"):
            raise ToolException(message["content"])
        if "images" not in message:
            return message["content"]
        images = (create_image_block(base64=each["data"], mime_type=each["media_type"]) for each in message["images"])
        return [{"type": "text", "text": message["content"]}, *images]
