"""The model loop and its providers. It needs only a registry of tools."""

from ferrule.agent._errors import (
    BadKeyError,
    ContextFullError,
    ImageRefusedError,
    ModelUnavailableError,
    RateLimitedError,
    StepLimitError,
)
from ferrule.agent._loop import Agent, Answer, RunEvent
from ferrule.agent._messages import Image, Message, ToolCall
from ferrule.agent._provider import Completion, Provider, Request, Usage
from ferrule.agent._toolset import Toolset

__all__ = [
    "Agent",
    "Answer",
    "BadKeyError",
    "Completion",
    "ContextFullError",
    "Image",
    "ImageRefusedError",
    "Message",
    "ModelUnavailableError",
    "Provider",
    "RateLimitedError",
    "Request",
    "RunEvent",
    "StepLimitError",
    "ToolCall",
    "Toolset",
    "Usage",
]
