"""The limit on open files, which a few hundred servers pass where it is 1,024."""

from __future__ import annotations

import sys
from contextlib import suppress

import psutil

from ferrule.errors import UsageError

#: Three pipes, and one to wait for the process.
PER_SERVER = 4
_SPARE = 16


def raise_limit(wanted: int = 10_240) -> int:
    """Raise it as far towards `wanted` as the system allows, and return it. The default is the most on macOS."""
    if sys.platform == "win32":
        return wanted
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return wanted
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, allowed), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def make_room(more: int) -> None:
    """Allow `more` descriptors than are open now, or say what to set."""
    needed = more + _SPARE
    if sys.platform != "win32":
        needed += psutil.Process().num_fds()
    if (limit := raise_limit(needed)) < needed:
        raise UsageError(
            f"this run needs {needed} open files and the system allows {limit}; raise the hard limit (`ulimit -n "
            f"{needed}` as root, `nofile` in limits.conf, or `docker run --ulimit nofile={needed}`), or run fewer"
        )
