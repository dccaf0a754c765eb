"""What `session.run` gives and raises, and what a model provider of your own works with."""

from ferrule.agent._answer import Answer, RunEvent
from ferrule.agent._errors import (
    BadKeyError,
    ContextFullError,
    ImageRefusedError,
    InputError,
    InvalidOutputError,
    ModelUnavailableError,
    RateLimitedError,
    ReasoningRefusedError,
    StepLimitError,
    TooManyToolsError,
)
from ferrule.agent._messages import Image, Message, ToolCall
from ferrule.agent._provider import Completion, Provider, Request, Usage

__all__ = [
    "Answer",
    "BadKeyError",
    "Completion",
    "ContextFullError",
    "Image",
    "ImageRefusedError",
    "InputError",
    "InvalidOutputError",
    "Message",
    "ModelUnavailableError",
    "Provider",
    "RateLimitedError",
    "ReasoningRefusedError",
    "Request",
    "RunEvent",
    "StepLimitError",
    "TooManyToolsError",
    "ToolCall",
    "Usage",
]
