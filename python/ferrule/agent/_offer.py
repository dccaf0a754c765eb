"""What a model is offered at each step: instructions, and either the tools or the pair that searches them."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from ferrule._config.options import ToolSearchMode
from ferrule._config.shapes import nearest
from ferrule._core import scrub
from ferrule.agent._agent import Agent
from ferrule.agent._errors import InputError
from ferrule.agent._messages import Message, ToolCall, has_redaction
from ferrule.agent._task import Task
from ferrule.agent._tool_search import PAIR, SEARCH, find, is_for_pair, listing
from ferrule.agent._toolset import Definitions, Toolset
from ferrule.errors import FerruleError

_TAG = "server_instructions"


class Offer:
    __slots__ = ("_agent", "_mode", "_only", "_own_instructions", "instructions", "searches", "tools")

    instructions: str
    #: Those that the model may use at this step.
    tools: Toolset
    #: It reaches them through the pair.
    searches: bool

    def __init__(self, agent: Agent, task: Task, mode: ToolSearchMode) -> None:
        self._agent, self._only, self._mode, self._own_instructions = agent, task.tools, mode, agent.instructions
        if task.system or task.output:
            answer_format = task.output and task.output.instructions
            self._own_instructions = _paragraphs(agent.instructions, task.system, answer_format)
        for pattern in sorted(task.tools) if task.tools else ():
            self._check(pattern)

    def update(self) -> Definitions:
        """The tools can change from step to step. Returns what the request is to list."""
        agent = self._agent
        tools = self.tools = agent.toolset() if self._only is None else agent.toolset().subset(self._only)
        least = 1 if self._mode == "always" else agent.too_many_tools
        self.searches = len(tools.tools) >= least and self._mode != "never"
        # When the model searches, a server's instructions come with its tools instead.
        if agent.registry.routes.instructions and not self.searches:
            self.instructions = _paragraphs(self._own_instructions, *self._from_servers(tools.servers))
        else:
            self.instructions = self._own_instructions
        return PAIR if self.searches else tools

    def fall_back_to_search(self) -> bool:
        """After the endpoint has refused so many tools. Later runs then do not try."""
        if self.searches or self._mode != "auto" or len(self.tools) <= len(PAIR):
            return False
        self._agent.too_many_tools = min(len(self.tools), self._agent.too_many_tools)
        return True

    def missing(self) -> Sequence[FerruleError]:
        """Why servers whose tools the model should have had are not there."""
        return self._agent.failures() if self._only is None or any("*" in each for each in self._only) else ()

    def shows_redaction(self) -> bool:
        told = self._agent.registry.routes.instructions.values()
        return has_redaction([*self._agent.toolset(), *told])

    def handles(self, call: ToolCall) -> bool:
        """Whether it reaches no tool: it is for the pair, or for a tool that this run does not have."""
        if self.searches and is_for_pair(call):
            return True
        return self._only is not None and call["name"] not in self.tools.by_name

    async def handle(self, call: ToolCall, earlier: Sequence[Message]) -> Message:
        message: Message = {"role": "tool", "tool_call_id": call["id"], "name": call["name"], "content": ""}
        if not (self.searches and is_for_pair(call)):
            return message | {"content": scrub(f"{call['name']:.200} is not one of your tools."), "is_error": True}
        try:
            found = await find(call, self.tools.tools, self._agent.search)
        except InputError as mistake:
            return message | {"content": mistake.message, "is_error": True}
        told = [each["content"] for each in earlier if each.get("name") == SEARCH and "left_out" not in each]
        notes = self._from_servers({tool.server for tool in found})
        text = listing(found, self.tools.tools, self._agent.options.limits.max_result_chars)
        return message | {"content": _paragraphs(text, *(new for new in notes if all(new not in old for old in told)))}

    def _from_servers(self, servers: Collection[str | None]) -> list[str]:
        """Marked off, so that a server's words cannot pass for the operator's."""
        return [
            f'<{_TAG} server="{server}">\n{re.sub(_TAG, "server instructions", text, flags=re.I)}\n</{_TAG}>'
            for server, text in self._agent.registry.routes.instructions.items()
            if server in servers
        ]

    def _check(self, pattern: str) -> None:
        tools = self._agent.toolset()
        if pattern in tools.by_name or ("*" in pattern and tools.subset(frozenset([pattern]))):
            return
        if reason := self._agent.registry.routes.hidden.get(pattern):
            raise InputError(f"tools names {pattern!r}, which is {reason}, so a model cannot use it")
        endings = (name for name in tools.by_name if name.endswith(f"__{pattern}"))
        guess = next(endings, None) or nearest(pattern, tools.by_name)
        advice = [f"did you mean '{guess}'?"] if guess else map(str, self._agent.failures())
        raise InputError("; ".join([f"tools names {pattern!r:.200}, which is no tool of this agent", *advice]))


def _paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))
