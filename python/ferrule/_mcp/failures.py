"""The one place where the core's failures become FerruleErrors."""

from __future__ import annotations

import json
from typing import Any

from ferrule._core import Failure, Forked, HttpFailure, Lost, Refused, RpcFailure, TimedOut, Unreachable, scrub
from ferrule._support.lenient import as_dict, as_list
from ferrule.errors import (
    CallTimeoutError,
    ConnectError,
    EgressError,
    FerruleError,
    ProtocolError,
    RpcError,
    ServerLostError,
    UsageError,
)

FORKED = "this session was opened before the process forked, and its servers are the parent's; open a new one here"
_QUOTED_CHARS = 2000
_URL_ELICITATION_REQUIRED = -32042
_MOST_URLS = 10


def translate(failure: Failure, server: str | None, action: str, limit: str = "") -> FerruleError:
    """`action` is what was asked for, such as a tool's name; `limit` says which timeout applied."""
    match failure:
        case RpcFailure():
            fields = failure.error if isinstance(failure.error, dict) else {"message": failure.error}
            code = fields["code"] if type(fields.get("code")) is int else 0
            said, data = quoted(fields.get("message") or "no message"), fields.get("data")
            message = f"{said} (error {code})"
            if pages := urls_to_visit(failure):
                message += "".join(f"; first visit {quoted(each['url'])}{_purpose(each, said)}" for each in pages)
                data = {key: value for key, value in as_dict(data).items() if key != "elicitations"}
            if details := _details(data, said):
                message += f"; data: {details}"
            return RpcError(message, server=server, code=code, data=fields.get("data"))
        case TimedOut():
            return CallTimeoutError(_timeout(failure, action, limit), server=server)
        case Lost(sent=sent, ending=ending):
            outcome = f"during {action}; its outcome is unknown" if sent else f"before {action} was sent"
            error = ServerLostError(
                f"{failure} {outcome}", server=server, exit_status=ending.exit_status, stderr=ending.stderr
            )
            error.may_have_run = sent
            return error
        case HttpFailure() if failure.status >= 500:
            return ServerLostError(f"the outcome of {action} is unknown: {failure}", server=server)
        case HttpFailure():
            return RpcError(f"{action}: {failure}", server=server, data={"status": failure.status})
        case Refused():
            return EgressError(str(failure), server=server)
        case Unreachable():
            return ConnectError(str(failure), server=server)
        case Forked():
            return UsageError(FORKED, server=server)
        case _:
            return ProtocolError(f"{action}: {failure}", server=server)


def error_of(failure: Failure) -> dict[str, Any]:
    """The JSON-RPC error that the server answered with, if it did."""
    return as_dict(failure.error) if isinstance(failure, RpcFailure) else {}


def urls_to_visit(failure: Failure) -> list[dict[str, Any]]:
    """The URL elicitations that an error says must come first."""
    error = error_of(failure)
    listed = as_dict(error.get("data")).get("elicitations") if error.get("code") == _URL_ELICITATION_REQUIRED else []
    return [each | {"mode": "url"} for each in map(as_dict, as_list(listed)[:_MOST_URLS]) if each.get("url")]


def quoted(said: object) -> str:
    """A server's words, short enough for a message. Scrubbing comes first, so the cut shows no half of a secret."""
    text = scrub(str(said))
    return text if len(text) <= _QUOTED_CHARS else text[:_QUOTED_CHARS] + "…"


def _purpose(page: dict[str, Any], said: str) -> str:
    return f" ({purpose})" if (purpose := _details(page.get("message"), said)) else ""


def _details(data: Any, said: str) -> str:
    """An error's `data`, less what its message has `said`. Often it alone names the argument that was wrong."""
    if isinstance(data, dict):
        data = {key: value for key, value in data.items() if not (isinstance(value, str) and quoted(value) == said)}
    if data in (None, {}, []):
        return ""
    text = quoted(data if isinstance(data, str) else json.dumps(data, ensure_ascii=False, separators=(",", ":")))
    return "" if isinstance(data, str | dict | list) and text in said else text


def _timeout(failure: TimedOut, action: str, limit: str) -> str:
    message = f"no reply to {action} within {limit}"
    if not failure.sent:
        message += "; it was never sent, because the server was busy or not reading"
    if progress := failure.progress:
        done = "/".join(str(progress[key]) for key in ("progress", "total") if progress.get(key) is not None)
        message += "; last progress: " + quoted(f"{done} {progress.get('message') or ''}".strip())
    return f"{message}; earlier, {failure.stray}" if failure.stray else message
