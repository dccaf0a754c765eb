"""The one place where the core's failures become FerruleErrors."""

from __future__ import annotations

from typing import Any

from ferrule._core import Failure, scrub
from ferrule._support.lenient import as_dict, as_list
from ferrule.errors import (
    CallTimeoutError,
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


def translate(failure: Failure, server: str, action: str, limit: str = "") -> FerruleError:
    """`action` is what was asked for, such as a tool's name; `limit` says which timeout applied."""
    kind, details = failure.args
    match kind:
        case "rpc":
            return rpc_error(details["error"], server)
        case "timeout":
            return CallTimeoutError(_timeout(details, action, limit), server=server)
        case "lost":
            outcome = f"during {action}; its outcome is unknown" if details["sent"] else f"before {action} was sent"
            error = ServerLostError(
                f"{details['reason']} {outcome}",
                server=server,
                exit_status=details["exit_status"],
                stderr=details["stderr"],
            )
            error.may_have_run = details["sent"]
            return error
        case "http" if details["status"] >= 500:
            return ServerLostError(f"the outcome of {action} is unknown: {details['reason']}", server=server)
        case "http":
            return RpcError(f"{action}: {details['reason']}", server=server, data={"status": details["status"]})
        case "refused":
            return EgressError(details["reason"], server=server)
        case "forked":
            return UsageError(FORKED, server=server)
        case _:
            return ProtocolError(f"{action}: {details['reason']}", server=server)


def rpc_error(error: Any, server: str) -> RpcError:
    fields = error if isinstance(error, dict) else {"message": error}
    code = fields["code"] if type(fields.get("code")) is int else 0
    message = f"{quoted(fields.get('message') or 'no message')} (error {code})"
    message += "".join(f"; first visit {quoted(each['url'])}" for each in urls_to_visit(fields))
    return RpcError(message, server=server, code=code, data=fields.get("data"))


def urls_to_visit(error: Any) -> list[dict[str, Any]]:
    """The URL elicitations that an error says must come first."""
    fields = as_dict(error)
    listed = as_dict(fields.get("data")).get("elicitations") if fields.get("code") == _URL_ELICITATION_REQUIRED else []
    return [each | {"mode": "url"} for each in map(as_dict, as_list(listed)[:_MOST_URLS]) if each.get("url")]


def quoted(said: object) -> str:
    """A server's words, short enough for a message. Scrubbing comes first, so the cut shows no half of a secret."""
    text = scrub(str(said))
    return text if len(text) <= _QUOTED_CHARS else text[:_QUOTED_CHARS] + "…"


def _timeout(details: dict[str, Any], action: str, limit: str) -> str:
    message = f"no reply to {action} within {limit}"
    if not details["sent"]:
        message += "; it was never sent, because the server was busy or not reading"
    if progress := details["progress"]:
        done = "/".join(str(progress[key]) for key in ("progress", "total") if progress.get(key) is not None)
        message += "; last progress: " + quoted(f"{done} {progress.get('message') or ''}".strip())
    return f"{message}; earlier, {details['oddity']}" if details["oddity"] else message
