"""What a run gives: events as it goes, and an answer at the end."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic, Literal, TypeVar

from ferrule.agent._messages import Message
from ferrule.agent._provider import Finish, Usage
from ferrule.errors import FerruleError

if TYPE_CHECKING:
    import typing_extensions

    Output = typing_extensions.TypeVar("Output", default=str)
else:
    Output = TypeVar("Output")


@dataclass(slots=True)
class Answer(Generic[Output]):
    #: The last reply or, with `output_type` or `output_schema`, its validated value.
    output: Output = ""  # type: ignore[assignment]
    #: How many times the model replied.
    steps: int = 0
    #: Includes its subagents' usage.
    usage: Usage = field(default_factory=Usage)
    #: The whole conversation, to pass on to the next turn.
    messages: list[Message] = field(default_factory=list, repr=False)
    finish: Finish = "stop"
    #: What failed through no fault of the model or a tool: a denial, a timeout, a lost server. Subagents' too.
    faults: list[FerruleError] = field(default_factory=list)
    model_seconds: float = 0
    tool_seconds: float = 0
    #: The last reply as text. A validated one is its JSON alone.
    text: str = field(default="", repr=False)
    #: What the loop left out or changed in order to go on. Subagents' too.
    notices: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class RunEvent:
    """`text` is a piece of the reply, `message` an addition to the conversation, `notice` a word for the user."""

    kind: Literal["text", "message", "notice"]
    text: str = ""
    message: Message | None = None


Watcher = Callable[[RunEvent], object]
