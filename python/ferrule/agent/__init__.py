"""The model loop and its providers. It needs only a registry of tools."""

from ferrule.agent.errors import (
    BadKeyError,
    ContextFullError,
    ImageRefusedError,
    ModelUnavailableError,
    RateLimitedError,
    StepLimitError,
)
from ferrule.agent.loop import Agent, Answer, RunEvent
from ferrule.agent.messages import Image, Message, ToolCall
from ferrule.agent.provider import Completion, Provider, Request, Usage
from ferrule.agent.toolset import Toolset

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
