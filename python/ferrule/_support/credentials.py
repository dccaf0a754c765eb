"""Tells a credential from other text: by its name, by its look, and by its place in a command or a URL."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from functools import lru_cache

#: What may stand before a token in an Authorization header.
SCHEME = r"(?i:bearer|basic|token)\s++"
URL = re.compile(r"""(?<![\w+.-])[A-Za-z][\w+.-]*+://(?:\$\{[^{}]*+\}|[^\s"'<>`|}])*+""")

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# `tokens` is left out: it nearly always counts a model's tokens.
_CREDENTIAL = re.compile(
    r"(?:api|access|secret|private)?keys?|[a-z]*(?:token|secrets?|passw(?:or)?ds?)|cookies?|cred(?:s|entials?)"
    r"|pat|dsn|auth|authorization|bearer|jwt|(?:db|pg|mysql|smtp|ssh|admin|root|user)?(?:pass|pwd)|passphrase|pw|sig|signature"
)
#: A name that ends so is about a credential, as AUTH_MODE is.
_ABOUT = re.compile(
    r"(?:mode|type|method|provider|enabled|file|path|dir|sock|name|username|scope|id|uuid|guid|version|region|address|host"
    r"|port|domain|audience|issuer|prefix|suffix|alg|algorithm|ttl|timeout|expiry|expiration|lifetime|length|size)s?"
)
#: One that ends so holds what anyone may know, unless it also says that it is a secret, as PASSWORD_DB does.
_PUBLIC = re.compile(
    r"(?:user|email|sha|hash|digest|commit|rev|revision|ref|tag|model|image|project|tenant|subscription|account|org"
    r"|workspace|team|database|db|page|sheet|spreadsheet|folder|bucket|channel|base|board|doc|document|table)s?"
)
_COLUMN = re.compile(r"(?i:primary|foreign|sort|partition|range|hash|cache|project|space|public)[_.-]?(?i:keys?)$")
#: Credentials that say what they are.
_WELL_KNOWN = re.compile(
    r"(?<![\w-])(?:gh[pousr]_|github_pat_|glpat-|sk[-_]|xox[a-z]-|AKIA|AIza|hf_|eyJ)(?=[\w.-]*\d)[\w.-]{16,}", re.ASCII
)
_TOKEN = re.compile(r"[\w+-]{16,}=*", re.ASCII)
_BASE64 = re.compile(r"[A-Za-z0-9+][A-Za-z0-9+/]{23,}=*")
#: A key may look so, but more often it is a commit, a digest or an id.
_HEX = re.compile(r"(?:0x)?[0-9a-f-]+", re.IGNORECASE)
_PATH = re.compile(r"(?:(?:~|\.{0,2})/|[A-Za-z]:[\\/])[\w ./\\@+~-]*")

# A name and what joins it to its value: `KEY=`, `--key `, `Key: ` or `"key": `.
_LABEL = re.compile(r"""(?<![\w./@{-])(-*+)([A-Za-z_][\w.-]*+)(=(?!=)|\\?["']\s*+:\s*+|:(?!//)\s*+|\s++(?!-))""")
_LAST_LABEL = re.compile(r"""([\w-]++)["'\\]*+\s*+[=:\s]["'\\\s]*+\Z""")
_VALUE = re.compile(
    rf"""\\?"((?:(?!\$\()[^"\\`])*+)|'([^']*+)|((?:{SCHEME})?(?:\$\{{[^{{}}]*+\}}|(?!\$\()[^\s"'&;|`])++)"""
)
#: In a connection string, a value may hold spaces.
_LISTED_VALUE = re.compile(r"""(?!["'$])[^;]++""")
_FLAG = re.compile(r"--?(?!no-)[A-Za-z][\w.-]*")
_SCRIPT_FLAG = re.compile(r"-[a-z]{0,3}c|/c|-command", re.IGNORECASE)
_CALL = re.compile(r"""\(["']""")
#: `user:password@tcp(host)` and `user:password@host:port`, with no scheme. A package's `npm:name@1.0` is neither.
_LOGIN = re.compile(r"(?:^|(?<==))[\w.-]++[:/](?!//)(\S+)@(?:(?:tcp|unix)\(|(?!sha256:)[\w.-]++:\d)")


@lru_cache(maxsize=4096)
def is_credential_name(name: str) -> bool:
    """`API_KEY` and `authToken` are. `MAX_TOKENS` and `AUTH_MODE` are not."""
    is_list = name.upper().endswith(("API_TOKENS", "ACCESS_TOKENS"))
    return (is_list or _mentions_credential(name)) and not _is_public_name(name) and name != "PWD"


def is_no_secret(name: str, value: str) -> bool:
    """Whatever its name says: a switch, the path of a key's file, an issuer's address, or a table's key."""
    if len(value) < 3 or value.lower() in ("true", "false", "yes", "off", "none", "null"):
        return True
    if URL.fullmatch(value) and name.lower().endswith(("url", "uri", "endpoint")):
        return True  # though a part of it may be
    if _PATH.fullmatch(value):
        is_likely = re.search(r".[./\\]", value) and not looks_random(value) and "pass" not in name.lower()
        return bool(is_likely) or os.path.exists(os.path.expanduser(value))
    return bool(_COLUMN.search(name)) and could_be_text(value, in_any_words=True)


def could_be_text(value: str, *, in_any_words: bool = False) -> bool:
    """Whether it might turn up by chance, as a word, two short ones or a number might."""
    if len(value) < 8 or (value.isdecimal() and len(value) <= 12):
        return True
    words = _WORDS.findall(value) if value.isascii() else re.split(r"[ _.-]", value)
    most_words = len(words) if in_any_words else 2 if len(value) < 12 else 1
    is_letters = re.sub(r"[ _.-]", "", value).isalpha()
    return is_letters and len(words) <= most_words and all(len(word) < 3 or _is_word(word) for word in words)


def looks_random(text: str) -> bool:
    """Whether a machine made it up: it has long unbroken runs, and they are not words."""
    runs = re.findall(r"[A-Za-z0-9]+", text)
    longest, whole = max(runs, key=len, default=""), "".join(runs)
    sample = longest if len(longest) >= 16 else whole if len(whole) >= max(20, 6 * len(runs)) else ""
    words = _WORDS.findall(sample)
    if sum(map(len, words)) < 4:
        return False
    in_words = sum(len(word) for word in words if len(word) >= 3 and _is_word(word))
    return in_words < len(sample) / 2 or len(re.findall(r"\d+", sample)) >= 4


def named_spans(previous: str, arg: str) -> Iterator[tuple[int, int, str]]:
    """Where `arg` holds the value of something with a credential's name, and that name. `previous` may be its flag."""
    if _FLAG.fullmatch(previous) and is_credential_name(previous) and not arg.startswith("--"):
        yield 0, len(arg), previous
        return
    if previous in ("-u", "--user") and (login := re.fullmatch(r"[\w.@-]++:(?!\d+$)(.+)", arg)):
        yield *login.span(1), "password"
        return
    if "@" in arg and (login := _LOGIN.search(arg)):
        yield *login.span(1), "password"
    position = 0
    while label := _LABEL.search(arg, position):
        dashes, name, joint = label.groups()
        position = label.end()
        # In a connection string, PWD is no working directory.
        if (joint.isspace() and (not dashes or name.startswith("no-"))) or not is_credential_name(name + " "):
            continue
        # In a script, hiding the rest would hide what runs.
        if label.start() == 0 and not joint.isspace() and not _is_script(previous, arg):
            yield position, len(arg), name
            if not re.search(r"[;&]\s*[\w ]+=", arg):
                return
        is_in_list = joint == "=" and arg[: label.start()].rstrip().endswith(";") and not _is_script(previous, arg)
        if value := (is_in_list and _LISTED_VALUE.match(arg, position)) or _VALUE.match(arg, position):
            yield *value.span(value.lastindex or 0), name
            position = value.end()


def random_spans(name: str, text: str) -> Iterator[tuple[int, int]]:
    """Where `text` holds what looks like a token, whatever it is called. `name` is its key or its flag, if any."""
    if len(text) < 16 or _PATH.fullmatch(text):
        return
    yield from (found.span() for found in _WELL_KNOWN.finditer(text))
    if _is_script(name, text) or (_is_public_name(name) and not _mentions_credential(name) and "://" not in text):
        return
    if _BASE64.fullmatch(text) and "/" in text and looks_random(text) and not os.path.exists(text):
        yield 0, len(text)
    urls = list(URL.finditer(text)) if "://" in text else []
    for token in _TOKEN.finditer(text):
        url = next((url[0] for url in urls if url.start() < token.start() < url.end()), None)
        if _is_token(token, name, url):
            yield token.span()


def _is_token(token: re.Match[str], name: str, url: str | None) -> bool:
    text, (start, end) = token.string, token.span()
    before, after = text[max(start - 80, 0) : start], text[end : end + 1]
    label = _LAST_LABEL.search(before)
    if label and _is_public_name(label[1]) and after != "@":
        return False
    if url is None and ("/" in (before[-1:], after) or before.endswith("\\")):
        return False  # part of a path
    if url is not None and (url.startswith("file:") or (after == "." and "/" not in before.rpartition("://")[2])):
        return False  # part of a host's name
    if not _HEX.fullmatch(token[0]):
        return looks_random(token[0])
    # Hosted servers and webhooks keep their key in the path.
    is_key_place = (
        not after and not before.endswith("@") if url is None else bool(re.search("hook|mcp", name + url, re.I))
    )
    return (after == "@" or is_key_place) and len(token[0]) >= 24 and not token[0].isdecimal()


def _mentions_credential(name: str) -> bool:
    return any(_CREDENTIAL.fullmatch(word.lower()) for word in _WORDS.findall(name))


def _is_public_name(name: str) -> bool:
    *others, last = ["", *map(str.lower, _WORDS.findall(name))]
    says_secret = any(word != "auth" and _CREDENTIAL.fullmatch(word) for word in others)
    return bool(_ABOUT.fullmatch(last) or (_PUBLIC.fullmatch(last) and not says_secret))


def _is_script(previous: str, arg: str) -> bool:
    return bool(_SCRIPT_FLAG.fullmatch(previous) or _CALL.search(arg))


def _is_word(word: str) -> bool:
    is_sayable = not word.isascii() or re.fullmatch(r"(?:[^aeiouy]{0,4}[aeiouy])+[^aeiouy]{0,4}", word.lower())
    return len(word) <= 13 and bool(is_sayable)
