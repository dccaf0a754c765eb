"""What each refresh does about a declared server."""

from __future__ import annotations

from enum import Enum, auto

#: Seconds for which a failure stands before the server is tried again.
FAILURE_CACHED = 30.0


class Status(Enum):
    NEW = auto()
    #: Its tools are on offer, whether or not its server is running.
    READY = auto()
    FAILED = auto()
    DENIED = auto()


class Finding(Enum):
    """How the server's declaration and authority compare with last time."""

    SAME = auto()
    #: The same, and its failure is older than FAILURE_CACHED.
    EXPIRED = auto()
    #: The same, but its trust record was replaced or revoked.
    RETRUSTED = auto()
    CHANGED = auto()
    REMOVED = auto()


class Action(Enum):
    KEEP = auto()
    #: Pass the gate and connect. An approval for the session still counts.
    CONNECT = auto()
    #: Read the record again: offer what it now pins, or CONNECT if the approval is gone.
    RECHECK = auto()
    #: Close, forget every approval, then CONNECT.
    REPLACE = auto()
    CLOSE = auto()


_ROWS = {
    #               SAME            EXPIRED         RETRUSTED       CHANGED         REMOVED
    Status.NEW:    (Action.CONNECT, Action.CONNECT, Action.CONNECT, Action.REPLACE, Action.CLOSE),
    Status.READY:  (Action.KEEP,    Action.KEEP,    Action.RECHECK, Action.REPLACE, Action.CLOSE),
    Status.FAILED: (Action.KEEP,    Action.CONNECT, Action.CONNECT, Action.REPLACE, Action.CLOSE),
    Status.DENIED: (Action.CONNECT, Action.CONNECT, Action.CONNECT, Action.REPLACE, Action.CLOSE),
}  # fmt: skip
_TABLE = {(status, finding): due for status, row in _ROWS.items() for finding, due in zip(Finding, row, strict=True)}


def action(status: Status, finding: Finding) -> Action:
    return _TABLE[status, finding]
