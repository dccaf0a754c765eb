"""Pydantic AI: `Agent(model, toolsets=[FerruleToolset(session)])`."""

from __future__ import annotations

from base64 import b64decode
from typing import Any

from ferrule._session.sync import as_async
from ferrule._support.extras import require
from ferrule.adapters._common import AnySession, answer, described

require("pydantic_ai", "pydantic-ai")

from pydantic_ai import AbstractToolset, BinaryContent, RunContext, ToolDefinition, ToolsetTool  # noqa: E402
from pydantic_ai.exceptions import ToolFailed  # noqa: E402
from pydantic_core import SchemaValidator, core_schema  # noqa: E402

# The tool judges its own arguments.
_ANY_OBJECT = SchemaValidator(core_schema.dict_schema())


class FerruleToolset(AbstractToolset[Any]):
    """Each run starts with `session.refresh()`, and each step sees the tools as they are then."""

    def __init__(self, session: AnySession, *, id: str = "ferrule") -> None:
        self._session = as_async(session)
        self._id = id
        self._described: tuple[object, list[ToolDefinition]] = None, []

    @property
    def id(self) -> str:
        return self._id

    async def for_run(self, ctx: RunContext[Any]) -> FerruleToolset:
        await self._session.refresh()
        return self

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        if (tools := self._session.model_tools) is not self._described[0]:
            self._described = tools, [ToolDefinition(**described(tool, "parameters_json_schema")) for tool in tools]
        return {
            each.name: ToolsetTool(toolset=self, tool_def=each, max_retries=ctx.max_retries, args_validator=_ANY_OBJECT)
            for each in self._described[1]
        }

    async def call_tool(self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: object) -> Any:
        message = await answer(self._session, {"id": "", "name": name, "arguments": tool_args})
        if message.get("is_error"):
            # ModelRetry would tell the model to fix its call, and end the run when a server stays down.
            raise ToolFailed(message["content"])
        if "images" not in message:
            return message["content"]
        images = (BinaryContent(b64decode(each["data"]), media_type=each["media_type"]) for each in message["images"])
        return [message["content"], *images]
