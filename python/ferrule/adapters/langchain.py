"""LangChain and LangGraph: `create_agent(model, tools(session))`, or `ToolNode(tools(session))`."""

# No postponed annotations here: LangChain would evaluate those of `_arun` on every call.
from typing import Any

from ferrule._session.session import Session
from ferrule._session.sync import as_async
from ferrule._support import background
from ferrule._support.extras import require
from ferrule.adapters._common import AnySession, answer, described

require("langchain_core", "langchain")

from langchain_core.callbacks import AsyncCallbackManager  # noqa: E402
from langchain_core.messages import ToolMessage  # noqa: E402
from langchain_core.messages.content import create_image_block  # noqa: E402
from langchain_core.tools import BaseTool, ToolException  # noqa: E402
from pydantic import Field  # noqa: E402

_USUAL_OPTIONS = {"callbacks", "tags", "metadata", "run_name", "run_id", "config", "tool_call_id", "verbose"}


def tools(session: AnySession) -> list[BaseTool]:
    """The tools as they are now. Call it again after `session.refresh()`."""
    return [
        _SessionTool(**described(tool, "args_schema"), session=as_async(session), runs_python=tool.kind == "python")
        for tool in session.model_tools
    ]


class _SessionTool(BaseTool):
    """Not a StructuredTool, which would take an argument named `config` or `run_manager` for its own."""

    session: Session = Field(exclude=True, repr=False)
    #: A user's function may run LangChain in its turn, and only LangChain's own path nests that in the trace.
    runs_python: bool
    handle_tool_error: Any = True

    async def arun(self, tool_input: Any, *rest: Any, **options: Any) -> Any:
        """LangChain's own inspects the signature and starts a task, which costs more than a model's usual call does."""
        call_id, verbose = options.get("tool_call_id"), bool(self.verbose or options.get("verbose"))
        usual = call_id and not rest and type(tool_input) is dict and options.keys() <= _USUAL_OPTIONS
        if not usual or self.handle_tool_error is not True:
            return await super().arun(tool_input, *rest, **options)
        callbacks, tags, metadata = map(options.get, ("callbacks", "tags", "metadata"))
        manager = AsyncCallbackManager.configure(
            callbacks, self.callbacks, verbose, tags, self.tags, metadata, self.metadata
        )
        if not manager.handlers:
            return await self._message(tool_input, call_id)
        if self.runs_python:
            return await super().arun(tool_input, **options)
        run = await manager.on_tool_start(
            {"name": self.name, "description": self.description},
            str(tool_input),
            color="green",
            name=options.get("run_name"),
            run_id=options.get("run_id"),
            inputs=tool_input,
            tool_call_id=call_id,
        )
        try:
            message = await self._message(tool_input, call_id)
        except BaseException as error:
            await run.on_tool_error(error, tool_call_id=call_id)
            raise
        await run.on_tool_end(message, color="green", name=self.name)
        return message

    async def _message(self, arguments: dict[str, Any], call_id: Any) -> ToolMessage:
        try:
            return ToolMessage(await self._arun(**arguments), tool_call_id=call_id, name=self.name)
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
