"""What counts as a secret, and how to show a command or a URL without one.

`add_secret` and `scrub` are process-wide: once a value is known, it is removed from every free text.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from urllib.parse import unquote

from ferrule._core import add_secret, scrub
from ferrule.policy.variables import REFERENCE, without_defaults

__all__ = [
    "add_secret",
    "is_credential_name",
    "register",
    "register_args",
    "scrub",
    "shown_args",
    "shown_command",
    "shown_url",
]

HIDDEN = "***"
_MIN_SECRET = 8
_MIN_PASSWORD = 6

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# `tokens` is left out: it nearly always counts a model's tokens.
_CREDENTIAL = re.compile(
    r"(?:api|access|secret|private)?keys?|[a-z]*(?:token|secrets?|passwords?)|cookies?"
    r"|pat|dsn|auth|authorization|pass|passwd|passphrase"
)
_SCHEME = r"(?i:bearer|basic|token)\s++"
# A name and what joins it to its value: `KEY=`, `--key `, `Key: ` or `"key": `.
_LABEL = re.compile(r"""(?<![\w./@{-])(-*+)([A-Za-z_][\w.-]*+)(=(?!=)|\\?["']\s*+:\s*+|:(?!//)\s*+|\s++(?!-))""")
_VALUE = re.compile(
    rf"""\\?"((?:(?!\$\()[^"\\`])*+)|'([^']*+)|((?:{_SCHEME})?(?:\$\{{[^{{}}]*+\}}|(?!\$\()[^\s"'&;|`])++)"""
)
_HEADER = re.compile(r"(--headers?=)?[\w-]++:\s*+")
#: Credentials that say what they are, and so are found even in an argument with no name.
_WELL_KNOWN_TOKEN = re.compile(
    r"(?:gh[pousr]_|github_pat_|glpat-|sk[-_]|xox[a-z]-|AKIA|AIza|hf_|eyJ)(?=.*\d)[\w.-]{16,}"
)
_FLAG = re.compile(r"--?(?!no-)[A-Za-z][\w.-]*")
_SCRIPT_FLAG = re.compile(r"-[a-z]{0,3}c|/c|-command", re.IGNORECASE)
_CALL = re.compile(r"""\(["']""")
_URL = re.compile(r"""(?<![\w+.-])[A-Za-z][\w+.-]*+://(?:\$\{[^{}]*+\}|[^\s"'<>`|}])*+""")
_HOST = re.compile(r"(?:\[[^\[\]]*+\]|\$\{[^{}]*+\}|[^/?#\\:@;])*+(?::(?:\d|\$\{[^{}]*+\})*+)?(?=[/?#\\;]|\Z)")


@lru_cache(maxsize=4096)
def is_credential_name(name: str) -> bool:
    """Whether a word of `name` says that it holds a credential: `API_KEY` and `authToken` do, `MAX_TOKENS` does not."""
    return any(_CREDENTIAL.fullmatch(word.lower()) for word in _WORDS.findall(name))


def register(name: str, value: str) -> None:
    """Make known the secrets in one expanded value, whose key or source variable is `name`."""
    if is_credential_name(name):
        _add(value)
        if "cookie" in name.lower():
            for cookie in value.split(";"):
                _add(cookie.partition("=")[2])
    register_args([value])


def register_args(args: Sequence[str]) -> None:
    """Make known the credentials that stand in arguments, and in URLs inside them."""
    for previous, arg in zip(("", *args), args, strict=False):
        for start, end in _credential_spans(previous, arg):
            _add(arg[start:end])
            if "%" in arg:
                _add(unquote(arg[start:end]))
        for url in _URL.findall(arg) if "@" in arg else ():
            user, _, password = _split(url.partition("://")[2])[0].partition(":")
            if password:
                # Scrubbing a very short password alone would blank ordinary words.
                for secret in {password, unquote(password)}:
                    add_secret(secret if len(secret) >= _MIN_PASSWORD else f"{user}:{secret}")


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


def _shown_arg(previous: str, arg: str) -> str:
    header = _HEADER.match(arg)
    if header and (header[1] or previous in ("-H", "--header", "--headers")):
        return header[0] + _hide(arg[header.end() :])
    pieces: list[str] = []
    position = 0
    for start, end in _credential_spans(previous, arg):
        pieces += arg[position:start], _hide(arg[start:end])
        position = end
    text = "".join(pieces) + arg[position:]
    if ":-" in text:
        text = REFERENCE.sub(_hide_default, text)
    return _URL.sub(_hide_url, text) if "://" in text else text


def _add(value: str) -> None:
    secret = re.sub(f"^{_SCHEME}", "", value.strip())
    if len(secret) >= _MIN_SECRET:
        add_secret(secret)
    elif len(value.strip()) >= _MIN_SECRET:
        add_secret(value.strip())


def _credential_spans(previous: str, arg: str) -> Iterator[tuple[int, int]]:
    """Where `arg` holds the value of something with a credential's name, in order and without overlap."""
    named = _FLAG.fullmatch(previous) and is_credential_name(previous) and not arg.startswith("--")
    if named or _WELL_KNOWN_TOKEN.fullmatch(arg):
        yield 0, len(arg)
        return
    position = 0
    while label := _LABEL.search(arg, position):
        dashes, name, joint = label.groups()
        position = label.end()
        if (joint.isspace() and (not dashes or name.startswith("no-"))) or not is_credential_name(name):
            continue
        # In a script, hiding the rest would hide what runs.
        if label.start() == 0 and not joint.isspace() and not (_SCRIPT_FLAG.fullmatch(previous) or _CALL.search(arg)):
            yield position, len(arg)
            return
        if value := _VALUE.match(arg, position):
            yield value.span(value.lastindex or 0)
            position = value.end()


def _split(rest: str) -> tuple[str, str]:
    """The credentials and the host with its port, from what follows a URL's `://`."""
    authority = re.split(r"[/?#\\]", rest, maxsplit=1)[0]
    # No host there means a password with an unescaped `/`, `?` or `#` in it.
    for at in (authority.rfind("@"), rest.rfind("@")):
        if host := _HOST.match(rest, at + 1):
            return rest[: max(at, 0)], host[0]
    return "", HIDDEN


def _hide(value: str) -> str:
    literal = REFERENCE.sub("", re.sub(f"^{_SCHEME}", "", value))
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
