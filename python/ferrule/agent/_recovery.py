"""What is done about a request that failed: waiting, sending something else, or giving up with the cause."""

from __future__ import annotations

from ferrule.agent._conversation import Conversation
from ferrule.agent._errors import (
    ContextFullError,
    ImageRefusedError,
    ModelUnavailableError,
    ReasoningRefusedError,
    TooManyToolsError,
)
from ferrule.agent._offer import Offer
from ferrule.agent._provider import Request
from ferrule.errors import ModelError

_RETRIES = 3
_FIRST_WAIT = 0.5
_LONGEST_WAIT = 60


def seconds_to_wait(error: ModelError, failures: int) -> float | None:
    """None if the same request is not worth sending again."""
    if not isinstance(error, ModelUnavailableError) or not error.should_retry or failures >= _RETRIES:
        return None
    if error.retry_after is not None:
        return error.retry_after if error.retry_after <= _LONGEST_WAIT else None
    from random import uniform

    return _FIRST_WAIT * 2.0**failures * uniform(0.75, 1)


def searching(tools: int) -> str:
    return f"the endpoint does not take {tools} tools, so the model searches them instead"


def adjust(error: ModelError, request: Request, conversation: Conversation, offer: Offer, *, trims: bool) -> str:
    """Change what the next request will hold, and say how; or else raise. Each change can be made only so often."""
    match error:
        case ReasoningRefusedError() if signed := conversation.still_sent("native"):
            # All of it: each block is bound to those before, and one may not be missing from between others.
            conversation.leave_out("native", signed)
            return "the model no longer accepts its earlier reasoning, as after a change of tools; going on without it"
        case ImageRefusedError() if returned := conversation.still_sent("images", "tool"):
            # Never the user's: an answer without those would be to another question.
            conversation.leave_out("images", returned)
            return f"{error}; going on without the images that tools returned"
        case TooManyToolsError():
            if offer.fall_back_to_search():
                return searching(len(request.tools))
            advice = "pass --tool-search always, or offer fewer tools with `tools.include` or `tools.allow`"
            raise TooManyToolsError(
                f"the endpoint does not take {len(request.tools)} tools: {advice}; {error}"
            ) from None
        case ContextFullError():
            from ferrule.agent._trimming import trim, what_fills

            if trims and (notice := trim(conversation)):
                return notice
            filled = what_fills(request, offer.tools, trims=trims)
            raise ContextFullError(f"the model's context is full: {filled}; {error}") from None
    raise error
