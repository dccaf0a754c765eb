"""What the HTTP providers share: sending, streaming, and naming what went wrong."""

from __future__ import annotations

import re
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

from ferrule._config.options import Endpoint, HostOptions
from ferrule._config.redaction import shown_url
from ferrule._core import loads, scrub
from ferrule._mcp.http import HttpClient, StreamedResponse
from ferrule._support.lenient import as_dict
from ferrule._support.secrets import register
from ferrule.agent._errors import (
    BadKeyError,
    ContextFullError,
    ImageRefusedError,
    ModelUnavailableError,
    RateLimitedError,
)
from ferrule.agent._provider import Completion, Request
from ferrule.errors import CallTimeoutError, ConnectError, ModelError, ProtocolError

Json = dict[str, Any]

#: For a whole reply or, in a stream, for each piece.
_TIMEOUT = 600
_LONGEST_STREAM = 3600
_LONGEST_REASON = 600
_NO_CREDIT = re.compile(r"insufficient_quota|credit balance", re.IGNORECASE)
_CONTEXT = re.compile(r"context[ _](length|size|window|limit)|prompt is too long|maximum model length", re.IGNORECASE)
_TOO_MANY_TOOLS = re.compile(r"tools.{0,40}(too long|maximum|at most)", re.IGNORECASE)
_IMAGE = re.compile(r"image|multi-?modal", re.IGNORECASE)
#: An error in the middle of a stream has a type in place of a status.
_STATUSES = {"rate_limit_error": 429, "overloaded_error": 529, "api_error": 500, "server_error": 500}

FEWER_TOOLS = "offer fewer tools with `tools.include` or `tools.allow`, or move some into a subagent"


class RemoteProvider(ABC):
    def __init__(self, endpoint: Endpoint, path: str, headers: Mapping[str, str], options: HostOptions) -> None:
        base, mark, query = (endpoint.base_url or "").partition("?")
        self._url = base.rstrip("/").removesuffix(path) + path + mark + query
        self._origin = shown_url(self._url)
        self._key_source = endpoint.api_key_env or "api_key"
        self._headers = {"content-type": "application/json", **headers}
        if endpoint.api_key:
            self._headers["authorization"] = f"Bearer {endpoint.api_key}"
        self._http = HttpClient.trusted(options)
        self._secrets = register("api_key", endpoint.api_key or "") + register("base_url", self._url)
        self._max_bytes = options.limits.max_message_bytes

    @abstractmethod
    def body(self, request: Request) -> bytes: ...

    @staticmethod
    @abstractmethod
    def parse(reply: Json) -> Completion: ...

    @abstractmethod
    async def assemble(self, events: AsyncIterator[Json], on_text: Callable[[str], object]) -> Json | None:
        """A stream as the reply that `parse` takes, or None if it ended early."""

    async def complete(self, request: Request) -> Completion:
        body = self.body(request)
        try:
            if request.on_text:
                return await self._stream(body, request.on_text)
            # A redirect could carry the conversation to another host.
            response = await self._http.request(
                "POST", self._url, headers=self._headers, body=body, timeout=_TIMEOUT, follow_redirects=False
            )
            return self._unstreamed(response.status, response.headers, response.body)
        except (ConnectError, CallTimeoutError) as error:
            raise ModelUnavailableError(f"no reply from the model at {self._origin}: {error}") from None
        except ProtocolError as error:
            raise ModelError(f"cannot read the reply of the model at {self._origin}: {error}") from None

    async def _stream(self, body: bytes, on_text: Callable[[str], object]) -> Completion:
        async with self._http.stream(
            "POST", self._url, headers=self._headers, body=body, timeout=_TIMEOUT, follow_redirects=False
        ) as response:
            if response.status != 200 or "event-stream" not in response.headers.get("content-type", ""):
                completion = self._unstreamed(response.status, response.headers, await response.read())
                on_text(completion.message["content"])
                return completion
            reply = await self.assemble(self._events(response), on_text)
        if reply is None:
            raise ModelUnavailableError(f"the reply of the model at {self._origin} broke off")
        return self._completion(reply)

    async def _events(self, response: StreamedResponse) -> AsyncIterator[Json]:
        size, due = 0, time.monotonic() + _LONGEST_STREAM
        async for event in response.events():
            if (size := size + len(event.data)) > self._max_bytes:
                raise ProtocolError(f"it is larger than {self._max_bytes} bytes (limits.max_message_bytes)")
            if time.monotonic() > due:
                raise CallTimeoutError(f"it was still streaming after {_LONGEST_STREAM} s")
            if event.data.strip() == "[DONE]":
                yield {"done": True}
                return
            if event.data:
                yield self._decoded(event.data.encode())

    def _unstreamed(self, status: int, headers: Mapping[str, str], body: bytes) -> Completion:
        if status != 200:
            raise self._error_for(status, headers, body)
        return self._completion(self._decoded(body))

    def _completion(self, reply: Json) -> Completion:
        completion = self.parse(reply)
        message = completion.message
        # A model that chose to say nothing has still read its input, and an endpoint that dropped the request has not.
        if completion.finish == "stop" and not (
            message["content"] or "tool_calls" in message or completion.usage.total_tokens
        ):
            raise generation_failed("it holds no text, no call and no usage")
        return completion

    def _decoded(self, body: bytes) -> Json:
        try:
            reply = loads(body)
        except ValueError:
            reply = None
        if not isinstance(reply, dict):
            raise ProtocolError("it is not a JSON object; check the base URL")
        if error := reply.get("error"):
            code, kind = as_dict(error).get("code"), str(as_dict(error).get("type"))
            raise self._error_for(code if isinstance(code, int) else _STATUSES.get(kind, 400), {}, body)
        return reply

    def _error_for(self, status: int, headers: Mapping[str, str], body: bytes) -> ModelError:
        text = body.decode(errors="replace")
        said = f"{self._origin} answered {status}: {scrub(_reason(body) or text)[:_LONGEST_REASON].strip()}"
        if status == 402 or _NO_CREDIT.search(text):
            return BadKeyError(f"the account has no credit; {said}")
        if status in (401, 403):
            return BadKeyError(f"the API key is missing or was refused: check {self._key_source}; {said}")
        if status == 429:
            return RateLimitedError(f"rate limited; {said}", retry_after=retry_after(headers))
        if status == 413 or _CONTEXT.search(text):
            advice = "start a new conversation, offer fewer tools, or lower max_result_chars"
            return ContextFullError(f"the model's context is full: {advice}; {said}")
        if _TOO_MANY_TOOLS.search(text):
            return ModelError(f"{FEWER_TOOLS}; {said}")
        if status in (400, 404, 415, 422, 500) and _IMAGE.search(_reason(body)):
            return ImageRefusedError(said)
        if status in (408, 409) or status >= 500:
            return ModelUnavailableError(said, retry_after=retry_after(headers))
        if status in (404, 405) or status < 400:
            return ModelError(f"check the model's name and the base URL (OpenAI's kind ends in /v1); {said}")
        return ModelError(said)


def generation_failed(reason: str) -> ModelUnavailableError:
    """For a reply that came with a good status, and says that it is not whole."""
    return ModelUnavailableError(f"the model failed in the middle of its reply: {scrub(reason)[:_LONGEST_REASON]}")


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds to wait, from `Retry-After` as a number or a date, or from OpenAI's finer header."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", value := headers.get(name, "").strip()):
            return float(value) * unit
    from email.utils import parsedate_to_datetime

    try:
        return max(parsedate_to_datetime(value).timestamp() - time.time(), 0)
    except (ValueError, OverflowError):
        return None


def count(usage: object, *keys: str) -> int:
    """The sum of those token counts that are there."""
    total, counts = 0, as_dict(usage)
    for key in keys:
        if type(tokens := counts.get(key)) is int:
            total += tokens
    return total


def as_text(value: object) -> str:
    return value if isinstance(value, str) else ""


def error_text(error: object) -> str:
    """APIs send an error as a string, or as an object with a `message`."""
    return as_text(error) or as_text(as_dict(error).get("message"))


def _reason(body: bytes) -> str:
    try:
        reply = as_dict(loads(body))
    except ValueError:
        return ""
    return error_text(reply.get("error") or reply)
