"""An agent: instructions, a model and tools. Its turns share these."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from math import inf

from ferrule._calls.registry import Registry
from ferrule._calls.tool import are_alike
from ferrule._config import Declarations, ModelSpec
from ferrule._config.options import HostOptions
from ferrule.agent._choice import choose_provider, inherit
from ferrule.agent._provider import Provider
from ferrule.agent._tool_search import Search
from ferrule.agent._toolset import Toolset
from ferrule.errors import FerruleError


class Agent:
    """Holds nothing of any one conversation, so any number can run at once."""

    def __init__(
        self,
        declarations: Declarations,
        options: HostOptions,
        registry: Registry,
        search: Search,
        failures: Callable[[], list[FerruleError]],
        provider: object = None,
        parent: Agent | None = None,
    ) -> None:
        """`failures` gives the errors of the servers that did not start. `parent` makes this a subagent."""
        self.model: ModelSpec = declarations.manifest.model
        if parent:
            self.model = inherit(self.model, parent.model)
            if options.fake_script:
                options = replace(options, provider=options.provider or "fake", fake_script=None)
        self.options, self.registry, self.search, self.failures = options, registry, search, failures
        self.instructions = declarations.instructions
        self.max_steps = min(options.limits.max_steps, declarations.manifest.max_steps or options.limits.max_steps)
        #: The fewest tools that the endpoint has refused as too many.
        self.too_many_tools = inf
        self._given_provider = provider
        self.is_subagent = parent is not None
        self._toolset = Toolset(())

    @cached_property
    def provider(self) -> Provider:
        """It makes one attempt a request. Raises UsageError if none is chosen, or its key is missing."""
        return choose_provider(self.model, self.options, self._given_provider)

    def toolset(self) -> Toolset:
        tools = self.registry.routes.model_tools
        if tools is not self._toolset.tools:
            if not are_alike(tools, self._toolset.tools):
                self._toolset = Toolset(tools)
            self._toolset.tools = tools
        return self._toolset
