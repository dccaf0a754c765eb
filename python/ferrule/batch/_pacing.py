"""When a model request may go: within the operator's limits a minute, and within what the endpoint will take."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from math import inf
from time import monotonic
from typing import Any

from ferrule.agent import Completion, Provider, RateLimitedError, Request
from ferrule.agent._tokens import estimate_tokens
from ferrule.batch._scope import current
from ferrule.batch._settings import Settings

#: After this many seconds of nothing but 429, waiting is no longer the answer.
PATIENCE = 120.0
_MOST_ATTEMPTS = 30
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 30.0
#: The least that a success widens the window by; TCP's 1/window would take an hour to regain thousands.
_LEAST_GROWTH = 0.05
#: Timers fire late, and this much of the lost time may be made up.
_SLACK = 0.02


class Rate:
    """Spreads spending evenly over the minute, as endpoints expect."""

    def __init__(self, per_minute: float | None) -> None:
        self.seconds_each = 60 / per_minute if per_minute else 0.0
        self.free_at = 0.0

    def spend(self, amount: float, now: float) -> None:
        self.free_at = max(self.free_at, now - _SLACK) + amount * self.seconds_each

    def correct(self, amount: float) -> None:
        self.free_at += amount * self.seconds_each


class Pacer:
    """A window on the requests in flight, which a 429 halves and each success widens."""

    def __init__(self, settings: Settings) -> None:
        self.window = inf
        self._active = 0
        self._requests, self._tokens = Rate(settings.requests_per_minute), Rate(settings.tokens_per_minute)
        self._is_metered = bool(settings.requests_per_minute or settings.tokens_per_minute)
        #: Tokens a request, lately. Until one has told us, requests under a token limit go singly.
        self._estimate: float | None = None if settings.tokens_per_minute else 0
        self._paused_until = 0.0
        #: Goes up with each halving. A 429 for a request that was sent before the last halving does not halve again.
        self._round = 0
        self._pause = _FIRST_PAUSE
        self._refused_since: float | None = None
        self._queue = asyncio.Lock()
        self._queued = 0
        self._changed = asyncio.Event()

    async def send(self, provider: Provider, request: Request) -> Completion:
        attempts = 0
        while True:
            if self._queued or self._is_metered or self._paused_until or self._active >= self.window:
                await self._wait_turn()
            sent_in, reserved, used = self._round, self._estimate or 0, 0
            self._active += 1
            try:
                completion = await provider.complete(request)
            except RateLimitedError as error:
                attempts += 1
                if not (error.should_retry and self._back_off(error, sent_in)) or attempts == _MOST_ATTEMPTS:
                    raise
            else:
                if self._round:
                    self.window += max(1 / self.window, _LEAST_GROWTH)
                    self._pause = _FIRST_PAUSE
                self._refused_since = None
                if self._tokens.seconds_each:
                    used = completion.usage.total_tokens or _guess_tokens(request, completion)
                    self._estimate = used if self._estimate is None else 0.8 * self._estimate + 0.2 * used
                return completion
            finally:
                self._active -= 1
                if self._tokens.seconds_each:
                    self._tokens.correct(used - reserved)
                if self._queued:
                    self._changed.set()

    async def _wait_turn(self) -> None:
        self._queued += 1
        try:
            with current.get().waiting("throttled"):
                async with self._queue:
                    while True:
                        now = monotonic()
                        delay = max(self._paused_until, self._requests.free_at, self._tokens.free_at) - now
                        if delay > 0:
                            # In short naps, because a correction can bring the time forward.
                            await asyncio.sleep(min(delay, 0.25))
                        elif self._active + 1 > (1 if self._estimate is None else self.window):
                            self._changed.clear()
                            await self._changed.wait()
                        else:
                            break
        finally:
            self._queued -= 1
        self._paused_until = 0
        self._requests.spend(1, now)
        self._tokens.spend(self._estimate or 0, now)

    def _back_off(self, error: RateLimitedError, sent_in: int) -> bool:
        """Whether trying again is worthwhile."""
        now = monotonic()
        self._refused_since = self._refused_since or now
        pause = error.retry_after or 0
        if now + pause - self._refused_since > PATIENCE:
            return False
        if sent_in == self._round:
            self._round += 1
            self.window = max(min(self.window, self._active) / 2, 1)
            pause = pause or self._pause
            self._pause = min(self._pause * 2, _LONGEST_PAUSE)
        self._paused_until = max(self._paused_until, now + pause)
        return True


class PacedProvider:
    def __init__(self, provider: Provider, pacer: Pacer) -> None:
        self._provider, self._pacer = provider, pacer

    def complete(self, request: Request) -> Coroutine[Any, Any, Completion]:
        return self._pacer.send(self._provider, request)


def _guess_tokens(request: Request, completion: Completion) -> int:
    """For an endpoint that reports no usage."""
    sent = [request.instructions, list(request.messages), list(request.tools), completion.message]
    return estimate_tokens(sent)
