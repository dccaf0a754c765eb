"""What `session.run` gives and raises, and what a model provider of your own works with."""

from ferrule.agent._errors import (
    BadKeyError,
    ContextFullError,
    ImageRefusedError,
    ModelUnavailableError,
    RateLimitedError,
    StepLimitError,
)
from ferrule.agent._loop import Answer, RunEvent
from ferrule.agent._messages import Image, Message, ToolCall
from ferrule.agent._provider import Completion, Provider, Request, Usage

__all__ = [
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
    "Usage",
]
