"""What a server inherits from the host's environment: enough to run, and no credentials."""

from __future__ import annotations

import os
from collections.abc import Iterable

_ALLOWED = (
    *("PATH", "HOME", "USER", "LOGNAME", "SHELL", "TERM", "COLORTERM", "TZ", "TMPDIR", "TMP", "TEMP"),
    *("LANG", "LANGUAGE", "LC_ALL", "LC_CTYPE", "LC_COLLATE", "LC_MESSAGES", "LC_MONETARY", "LC_NUMERIC", "LC_TIME"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"),
    *("NO_PROXY", "no_proxy"),
    *("DISPLAY", "WAYLAND_DISPLAY", "XAUTHORITY", "XDG_RUNTIME_DIR", "XDG_SESSION_TYPE", "XDG_CURRENT_DESKTOP"),
)
_WINDOWS = (
    *("SYSTEMROOT", "SYSTEMDRIVE", "WINDIR", "COMSPEC", "PATHEXT", "PROCESSOR_ARCHITECTURE", "USERNAME"),
    *("USERPROFILE", "HOMEDRIVE", "HOMEPATH", "APPDATA", "LOCALAPPDATA", "PROGRAMDATA", "PROGRAMFILES"),
)
_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "http_proxy", "https_proxy", "all_proxy")
_INHERITED = frozenset(_ALLOWED + _PROXIES + (_WINDOWS if os.name == "nt" else ()))


def inherited(pass_env: Iterable[str]) -> dict[str, str]:
    """The allowlisted variables, and those that the operator passes on purpose."""
    lookup = os.environ.get
    env = {name: value for name in sorted(_INHERITED.intersection(os.environ)) if (value := lookup(name))}
    for name in _PROXIES:
        if "@" in env.get(name, ""):
            del env[name]
    for name in pass_env:
        if (value := lookup(name)) is not None:
            env[name] = value
    return env


def read_env_file(path: str) -> dict[str, str]:
    """The `NAME=value` lines of a file, taken literally. Raises OSError or UnicodeError."""
    from dotenv import dotenv_values

    with open(path, encoding="utf-8-sig") as stream:
        values = dotenv_values(stream=stream, interpolate=False)
    return {name: value for name, value in values.items() if value is not None}
