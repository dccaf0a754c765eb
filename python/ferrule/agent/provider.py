"""What a model provider is: one method."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from ferrule.agent.messages import Message
from ferrule.agent.toolset import Toolset

#: Why the model stopped: it was done, it ran out of tokens, or it declined.
Finish = Literal["stop", "length", "refusal"]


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
    """Everything here is already free of known secrets."""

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
