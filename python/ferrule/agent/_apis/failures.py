"""Finds the cause of an endpoint's error, in any provider's shape and wording, and gives it its class."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ferrule._core import loads, scrub
from ferrule._support.lenient import as_dict, from_json
from ferrule.agent._errors import (
    BadKeyError,
    ContextFullError,
    ImageRefusedError,
    ModelUnavailableError,
    RateLimitedError,
    ReasoningRefusedError,
    TooManyToolsError,
)
from ferrule.agent._provider import Request
from ferrule.errors import ModelError

_LONGEST_BODY = 1 << 16
_LONGEST_REASON = 600
_DEEPEST_CAUSE = 8
#: Where causes stand. A gateway wraps its upstream's. Other members may quote the request, and would mislead.
_CAUSES: tuple[str, ...] = ("error", "errors", "message", "msg", "detail", "details", "metadata", "raw", "innererror")
_CAUSES += ("Error", "Message", "base_resp", "status_msg")
_CODES = ("code", "Code", "type", "status", "status_code", "error_code", "reason")


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


_NO_CREDIT = _any_of(
    r"insufficient[_ ](quota|balance|credits?|funds)|credit balance|out of credits|billing_(error|hard_limit|not)",
    r"spend(ing)?[_ ](limit|cap)|API usage limits|budget (has been )?exceeded|budget_exceeded|arrearage|余额不足|欠费",
)
#: Alibaba's limit a minute, which has OpenAI's code for an empty account.
_JUST_THE_RATE = _any_of(r"^allocated quota exceeded")
_FLAGGED = _any_of(r"moderation|flagged")
_BAD_KEY = _any_of(r"api[_ ]key (is )?(not valid|invalid|expired)|(invalid|incorrect)[_ ]api[_ ]key|api_key_invalid")
#: A rate limit that one request is over by itself, so that no wait would help.
_OVER_THE_RATE = _any_of(r"request too large")
_TOO_LARGE = _any_of(
    r"context[ _](length|size|window|limit|overflow)|(prompt|input|request) (is |was )?too (long|large)",
    r"maximum (model|prompt|input) length|(input|prompt) token count.{0,40}exceed|exceeded.{0,20}token limit",
    r"(inputs?|prompt).{0,50}tokens.{0,40}must (be <=|have less)|reduce the length|range of input length",
    r"prompt exceeds|request_too_large|payload (size|too large)|上下文.{0,9}(长|超)",
    r"too (many|much) (images|media|total text)|at most [1-9]\d* image|(content|text|output)': string too long",
    r"\bn_ctx\b|max length exceeded|tokens\) (is too long|exceeds the maximum)|must have less than \d+ tokens",
)
_TOO_MANY_TOOLS = _any_of(
    r"\b(tools|functions)\W{1,6}(array too long|maximum number of items|list should have at most)",
    r"too many (tools|functions)|(at most|more than|maximum( of)?|up to) \d+ (tools|function)",
    r"maximum (number of )?(tools|functions)|(tools|function)[ _](count|limit)|number of (tools|functions)",
    r"too many states for serving",
)
_REASONING = _any_of(
    r"(invalid|corrupt).{0,20}signature|signature.{0,40}(invalid|not valid|corrupt|required)|thinking.{0,40}block",
    r"encrypted[_ ]content.{0,120}(verif|decrypt)|invalid_encrypted_content|item.{0,80}\brs_|\brs_\w+",
)
#: The opposite complaint.
_WANTS_REASONING = _any_of(r"missing.{0,20}signature|expected .thinking")
_IMAGE = _any_of(r"(?<!\w)(input_)?image|multi-?modal|\bvision\b|\bVLM\b|content.{0,10} must be a string|input text")
_REFUSAL = _any_of(r"support|valid|unknown|exceed|decod|process|not an? |(must|should) be|only|no images|expected")
#: The endpoint could not parse what its own model wrote.
_BAD_GENERATION = _any_of(r"tool_use_failed|output_parse_failed|json_validate_failed")
#: An error that comes with a good status, or in the middle of a stream, has a word in place of a status.
_STATUSES = (
    (429, _any_of(r"rate_?limit|resource_exhausted|too_many_requests|throttl")),
    (401, _any_of(r"authentication|unauthenticated")),
    (403, _any_of(r"permission")),
    (404, _any_of(r"not_found")),
    (400, _any_of(r"invalid|bad_?request|policy|filter|unsupported|mismatch|too_(large|small)")),
)
_ASKED_WAIT = _any_of(r"(?:retry|try again) (?:in|after) (\d{1,6}(?:\.\d+)?) ?(ms|s)")
_MARKUP = re.compile(r"<(style|script)\b[^<]*+|<[^<>]*+>")


class RequestRefusedError(ModelError):
    """The endpoint found fault with the request, in a way that has no class of its own."""

    reason = ""


class Failure(NamedTuple):
    """What an endpoint said. A `status` of None is worked out from the body."""

    body: object
    status: int | None = None
    headers: Mapping[str, str] = {}


def error_for(failure: Failure, request: Request, origin: str, key_source: str) -> ModelError:
    body, status, headers = failure
    found = list(_findings(body, 0))
    codes = " ".join(text for is_code, text in found if is_code)
    reason = ": ".join(dict.fromkeys(text for is_code, text in found if not is_code)) or codes or _as_text(body)
    quoted = " ".join(scrub(reason).split())[:_LONGEST_REASON]
    said = f"{origin} answered {status}: {quoted}" if status else f"{origin} failed in its reply: {quoted}"
    status, words, advice = status or _status_in(codes), f"{reason} {codes}", headers.get("x-should-retry")

    if status == 402 or (_NO_CREDIT.search(words) and not _JUST_THE_RATE.search(words)):
        return BadKeyError(f"the account has no credit, or has reached its spend limit; {said}")
    if status == 401 or _BAD_KEY.search(words):
        return BadKeyError(f"the API key is missing or was refused: check {key_source}; {said}")
    if status == 403 and not _FLAGGED.search(words):
        return BadKeyError(f"access was refused: check {key_source}, and what it may use; {said}")
    if status == 429 and not _OVER_THE_RATE.search(words):
        wait = retry_after(headers, reason)
        return RateLimitedError(f"rate limited; {said}", retry_after=wait, should_retry=advice != "false")
    if request.tools and _TOO_MANY_TOOLS.search(words):
        return TooManyToolsError(said)
    if status == 413 or _TOO_LARGE.search(words):
        return ContextFullError(said)
    is_stale = _REASONING.search(words) and not _WANTS_REASONING.search(words)
    if status in (400, 404) and is_stale and _holds(request, "native"):
        return ReasoningRefusedError(said)
    is_about_image = _IMAGE.search(reason) and _REFUSAL.search(words) and "schema" not in reason
    if status in (400, 404, 415, 422, 500) and is_about_image and _holds(request, "images"):
        return ImageRefusedError(said)
    if status in (408, 409, 498) or status >= 500 or advice == "true" or _BAD_GENERATION.search(codes):
        return ModelUnavailableError(said, retry_after=retry_after(headers), should_retry=advice != "false")
    if status in (404, 405) or status < 400:
        return ModelError(f"check the model's name and the base URL (OpenAI's kind ends in /v1); {said}")
    refusal = RequestRefusedError(said)
    refusal.reason = reason
    return refusal


def generation_failed(reason: str) -> ModelUnavailableError:
    """For a reply that came with a good status, and says that it is not whole."""
    return ModelUnavailableError(f"the model failed in the middle of its reply: {scrub(reason)[:_LONGEST_REASON]}")


def retry_after(headers: Mapping[str, str], reason: str = "") -> float | None:
    """The seconds to wait: from `Retry-After` as a number or a date, OpenAI's finer header, or Gemini's words."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", value := headers.get(name, "").strip()):
            return float(value) * unit
    from email.utils import parsedate_to_datetime

    try:
        return max(parsedate_to_datetime(value).timestamp() - time.time(), 0)
    except (ValueError, OverflowError):
        asked = _ASKED_WAIT.search(reason)
        return float(asked[1]) / (1000 if asked[2].lower() == "ms" else 1) if asked else None


def _findings(value: Any, depth: int) -> Iterator[tuple[bool, str]]:
    """Each message and each code, outermost first, and whether it is a code."""
    if depth > _DEEPEST_CAUSE:
        return
    if isinstance(value, str | bytes):
        try:
            yield from _findings(from_json(value) if isinstance(value, str) else loads(value), depth + 1)
        except ValueError:
            if text := _as_text(value).strip():
                yield False, _MARKUP.sub(" ", text) if text.startswith("<") else text
    elif isinstance(value, list):
        for item in value[:5]:
            yield from _findings(item, depth + 1)
    elif isinstance(value, dict):
        yield from ((True, str(value[key])) for key in _CODES if isinstance(value.get(key), str | int))
        if isinstance(place := value.get("loc"), list):  # as FastAPI names a field
            yield False, ".".join(map(str, place))
        for key in _CAUSES:
            yield from _findings(value.get(key), depth + 1)


def _as_text(body: object) -> str:
    return (body.decode(errors="replace") if isinstance(body, bytes) else str(body or ""))[:_LONGEST_BODY]


def _status_in(codes: str) -> int:
    """What broke off for no stated reason is worth another try."""
    if number := re.search(r"\b[45]\d\d\b", codes):
        return int(number[0])
    return next((status for status, words in _STATUSES if words.search(codes)), 500)


def _holds(request: Request, part: str) -> bool:
    return any(as_dict(message).get(part) for message in request.messages)
