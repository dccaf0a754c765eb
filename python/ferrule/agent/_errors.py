"""The kinds of ModelError, named for what the caller can do next.

ModelError
├── BadKeyError             fix the key or the account
├── ContextFullError        send less
├── ImageRefusedError       send no images; the loop does that by itself
├── StepLimitError          allow more steps
└── ModelUnavailableError   try again
    └── RateLimitedError    try again, more slowly
"""

from __future__ import annotations

from ferrule.errors import ModelError


class BadKeyError(ModelError):
    """The endpoint refused the key, or the account has no credit."""


class ContextFullError(ModelError):
    """The conversation and the tools do not fit the model's context."""


class ImageRefusedError(ModelError):
    """The model takes no images, or not this one."""


class StepLimitError(ModelError):
    """The model was still calling tools at the last step allowed."""


class ModelUnavailableError(ModelError):
    """The endpoint could not be reached, timed out, broke off or was overloaded."""

    def __init__(self, message: str, *, retry_after: float | None = None) -> None:
        super().__init__(message)
        #: The seconds that the endpoint asked to be left alone for.
        self.retry_after = retry_after


class RateLimitedError(ModelUnavailableError):
    """HTTP 429."""
