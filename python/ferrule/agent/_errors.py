"""The kinds of ModelError, named for what the caller can do next.

ModelError
├── BadKeyError             fix the key or the account
├── ContextFullError        send less; with `trim`, the loop does
├── TooManyToolsError       offer fewer; with `tool_search="auto"`, the loop does
├── ImageRefusedError       send no images; the loop leaves out those of tools
├── ReasoningRefusedError   send no earlier reasoning; the loop does that by itself
├── InvalidOutputError      loosen the schema, or allow more retries
├── StepLimitError          allow more steps
└── ModelUnavailableError   try again
    └── RateLimitedError    try again, more slowly
"""

from __future__ import annotations

from ferrule.errors import ModelError, UsageError


class InputError(UsageError):
    """What one run was given is wrong. In a batch, that is the fault of its row alone."""


class BadKeyError(ModelError):
    """The endpoint refused the key, or the account has no credit."""


class ContextFullError(ModelError):
    """The conversation and the tools do not fit the model's context, or the largest request that it takes."""


class TooManyToolsError(ModelError):
    """The endpoint takes fewer tools than are offered."""


class ImageRefusedError(ModelError):
    """The model takes no images, or not this one."""


class ReasoningRefusedError(ModelError):
    """The model's earlier reasoning was signed for another conversation, model or account."""


class InvalidOutputError(ModelError):
    """No answer fitted `output_type` or `output_schema`."""


class StepLimitError(ModelError):
    """The model was still calling tools at the last step allowed."""


class ModelUnavailableError(ModelError):
    """The endpoint could not be reached, timed out, broke off or was overloaded."""

    def __init__(self, message: str, *, retry_after: float | None = None, should_retry: bool = True) -> None:
        super().__init__(message)
        #: The seconds that the endpoint asked to be left alone for.
        self.retry_after = retry_after
        #: False if the endpoint said that trying again will not help.
        self.should_retry = should_retry


class RateLimitedError(ModelUnavailableError):
    """HTTP 429."""
