"""Makes declared secrets known, and shows a command or a URL without them.

`scrub` is process-wide. It hides a secret for as long as someone holds what `register` returned, and a while longer.
"""

from __future__ import annotations

import binascii
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from urllib.parse import unquote

from ferrule._config.spec import OAuthSpec
from ferrule._config.variables import REFERENCE, without_defaults
from ferrule._core import Secret, add_secret, scrub
from ferrule._support.credentials import (
    SCHEME,
    URL,
    could_be_text,
    is_credential_name,
    is_no_secret,
    looks_random,
    named_spans,
    random_spans,
)

__all__ = [
    "Secret",
    "add_secret",
    "is_credential_name",
    "register",
    "register_args",
    "remote_values",
    "scrub",
    "shown_args",
    "shown_command",
    "shown_url",
]

HIDDEN = "***"

_HEADER = re.compile(r"(--headers?=)?[\w-]++:\s*+")
_HOST = re.compile(r"(?:\[[^\[\]]*+\]|\$\{[^{}]*+\}|[^/?#\\:@;])*+(?::(?:\d|\$\{[^{}]*+\})*+)?(?=[/?#\\;]|\Z)")


def register(name: str, value: str) -> list[Secret]:
    """Make known the secrets in one expanded value, whose key or source variable is `name`."""
    secrets = [*_within(name, "", value)]
    if is_credential_name(name):
        secrets += _credential(name, value)
        for cookie in value.split(";") if "cookie" in name.lower() else ():
            secrets += _credential(name, cookie.partition("=")[2])
        for member in value.split(",") if name.lower().endswith("s") and "," in value else ():
            secrets += _credential(name, member)
    return secrets


def remote_values(url: str | None, headers: Mapping[str, str], oauth: OAuthSpec | None) -> list[tuple[str, str]]:
    """The parts of a remote server that may hold a secret, each under the name to `register` it by."""
    parts = {"mcp_url": url} | ({"secret": oauth.client_secret, "key": oauth.private_key} if oauth else {})
    return [(name, value) for name, value in (*parts.items(), *headers.items()) if value]


def register_args(args: Sequence[str]) -> list[Secret]:
    """Make known the credentials that stand in arguments, and in URLs inside them."""
    pairs = zip(("", *args), args, strict=False)
    return [secret for previous, arg in pairs for secret in _within(_flag(previous), previous, arg)]


def shown_url(url: str) -> str:
    """Scheme, host and port only."""
    scheme, separator, rest = without_defaults(url).partition("://")
    if not separator or "/" in scheme or "?" in scheme:
        return _split(scheme + separator + rest)[1]
    return f"{scheme}://{_split(rest)[1]}"


def shown_args(args: Sequence[str]) -> list[str]:
    """Arguments without their literal secrets. Package names and `${VAR}` references stay readable."""
    return list(map(_shown_arg, ("", *args), args))


def shown_command(command: str) -> str:
    """A command, which may by mistake be a whole command line, without its literal secrets."""
    return _shown_arg("-c", command)


def _within(name: str, previous: str, text: str) -> Iterator[Secret]:
    for start, end, label in named_spans(previous, text):
        for value in {text[start:end], unquote(text[start:end])}:
            yield from _credential(label, value)
    yield from (add_secret(text[start:end]) for start, end in random_spans(name, text))
    for url in URL.findall(text) if "@" in text else ():
        user, _, password = _split(url.partition("://")[2])[0].partition(":")
        if password:
            for value in {password, unquote(password)}:
                yield from _credential("password", value)
            yield add_secret(
                binascii.b2a_base64(unquote(f"{user}:{password}").encode(errors="replace")).decode().strip()
            )


def _credential(name: str, value: str) -> Iterator[Secret]:
    """A value that is known to be one."""
    secret = re.sub(f"^{SCHEME}", "", value.strip())
    if is_no_secret(name, secret):
        return
    yield add_secret(secret, name) if could_be_text(secret) else add_secret(secret)
    # A key's lines, or the members of a JSON one, may come back one by one.
    parts = re.split(r'\\n|[\n"]', secret)
    yield from (
        add_secret(part.strip()) for part in parts if len(parts) > 1 and " " not in part.strip() and looks_random(part)
    )
    if value.lower().startswith("basic "):
        with suppress(ValueError):
            yield from _credential("password", binascii.a2b_base64(secret).decode().partition(":")[2])


def _flag(previous: str) -> str:
    return previous if previous.startswith("-") and "=" not in previous else ""


def _shown_arg(previous: str, arg: str) -> str:
    header = _HEADER.match(arg)
    if header and (header[1] or previous in ("-H", "--header", "--headers")):
        return header[0] + _hide(arg[header.end() :])
    # Inside a reference, a default is dealt with below, and a name is no secret.
    literal = REFERENCE.sub(lambda found: " " * len(found[0]), arg) if "${" in arg else arg
    spans = [*((start, end) for start, end, _ in named_spans(previous, arg)), *random_spans(_flag(previous), literal)]
    pieces: list[str] = []
    position = 0
    for start, end in sorted(spans, key=lambda span: (span[0], -span[1])):
        if end > position:
            pieces += arg[position:start], _hide(arg[max(start, position) : end])
            position = end
    text = "".join(pieces) + arg[position:]
    if ":-" in text:
        text = REFERENCE.sub(_hide_default, text)
    return URL.sub(_hide_url, text) if "://" in text else text


def _split(rest: str) -> tuple[str, str]:
    """The credentials and the host with its port, from what follows a URL's `://`."""
    authority = re.split(r"[/?#\\]", rest, maxsplit=1)[0]
    # No host there means a password with an unescaped `/`, `?` or `#` in it.
    for at in (authority.rfind("@"), rest.rfind("@")):
        if host := _HOST.match(rest, at + 1):
            return rest[: max(at, 0)], host[0]
    return "", HIDDEN


def _hide(value: str) -> str:
    literal = REFERENCE.sub("", re.sub(f"^{SCHEME}", "", value))
    if not literal:
        return without_defaults(value)
    return HIDDEN + "".join(without_defaults(found[0]) for found in REFERENCE.finditer(value))


def _hide_default(found: re.Match[str]) -> str:
    return without_defaults(found[0]) if is_credential_name(found["input"] or found["name"]) else found[0]


def _hide_url(found: re.Match[str]) -> str:
    url = found[0]
    if url.startswith("file:"):
        return url
    origin = shown_url(url)
    if url.startswith("git+"):  # the path is the package's name
        credentials, host = _split(url.partition("://")[2])
        return origin + url.partition(f"{credentials}@{host}" if credentials else f"//{host}")[2].partition("?")[0]
    return origin if url.rstrip("/") == origin else f"{origin}/…"
