"""Whether a request that the core reports as failed may be sent again: only if it provably did not run.

The tries that the HTTP client makes within one request are decided in the core's `http/resend.rs`.
"""

from __future__ import annotations

from enum import Enum, auto

from ferrule._core import Failure, HttpFailure, Lost
from ferrule._mcp.failures import error_of, urls_to_visit

_HEADER_MISMATCH = -32020


class Remedy(Enum):
    """What has to happen first."""

    #: The connection ended before the request left.
    RECONNECT = auto()
    #: The server wants another OAuth token.
    AUTHORIZE = auto()
    #: The tool's `x-mcp-header` annotations have changed since it was listed.
    RELIST = auto()
    #: The server wants the user to visit some pages.
    VISIT = auto()


_MOST_TRIES = {Remedy.RECONNECT: 1, Remedy.AUTHORIZE: 3, Remedy.RELIST: 1, Remedy.VISIT: 1}


def remedy_for(failure: Failure, tried: list[Remedy], *, modern: bool, oauth: bool) -> Remedy | None:
    """None if the failure is final. `tried` has what was done for this request so far."""
    match failure:
        case Lost(sent=False):
            remedy = Remedy.RECONNECT
        case HttpFailure(status=401 | 403) if oauth and (
            failure.status == 401 or "insufficient_scope" in failure.challenge
        ):
            remedy = Remedy.AUTHORIZE
        case _ if modern and error_of(failure).get("code") == _HEADER_MISMATCH:
            remedy = Remedy.RELIST
        case _ if urls_to_visit(failure):
            remedy = Remedy.VISIT
        case _:
            return None
    return remedy if tried.count(remedy) < _MOST_TRIES[remedy] else None
