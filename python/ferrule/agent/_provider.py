"""What a model provider is: one method."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from ferrule.agent._messages import Message
from ferrule.agent._toolset import Toolset

#: Why the model stopped: `stop`, `length`, `refusal`, `empty`, or the provider's own word for anything else.
Finish = str


@dataclass(slots=True)
class Usage:
    """Tokens, as the provider counted them. Input includes what came from its cache."""

    input_tokens: int = 0
    output_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens


@dataclass(slots=True)
class Request:
    """What came from tools is free of known secrets. The instructions and the user's words are as written."""

    instructions: str
    messages: Sequence[Message]
    tools: Toolset
    #: Set when someone is watching: give it the answer's text as it comes.
    on_text: Callable[[str], object] | None = None


@dataclass(slots=True)
class Completion:
    message: Message
    usage: Usage = field(default_factory=Usage)
    finish: Finish = "stop"


class Provider(Protocol):
    async def complete(self, request: Request) -> Completion:
        """Ask the model once. Raises a ModelError; the loop retries a ModelUnavailableError."""
