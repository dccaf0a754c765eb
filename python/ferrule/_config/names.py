"""Which of a server's tools are exposed, and under what names."""

from __future__ import annotations

import re
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache

from ferrule._config.spec import ServerSpec, rule_spelling

MAX_NAME = 64
_MAX_SERVER = 30
_UNSAFE = re.compile(r"[^A-Za-z0-9_-]")
# Gemini wants a letter or an underscore first.
_GOOD_START = re.compile(r"[A-Za-z_]")


def safe_name(text: str) -> str:
    """`text` as a name that every model API accepts."""
    return _fit("", text, MAX_NAME)


def server_prefix(spec: ServerSpec) -> str:
    """What goes before a tool's name where the format namespaces them: `docs__`."""
    return _fit("" if _GOOD_START.match(spec.id) else "mcp-", spec.id, _MAX_SERVER) + "__"


def has_prefix_of(spec: ServerSpec, name: str) -> bool:
    return spec.prefixed and name.startswith(server_prefix(spec))


def may_expose(spec: ServerSpec, name: str) -> bool:
    """Whether a tool of this server could have the name."""
    return not spec.prefixed or has_prefix_of(spec, name)


def exposed_names(spec: ServerSpec, original_names: Sequence[str]) -> dict[str, str]:
    """The exposed name of each tool that the filter keeps. The order of the listing makes no difference."""
    names = _selected(spec, original_names)
    prefix = server_prefix(spec) if spec.prefixed else ""
    room = MAX_NAME - len(prefix)
    exposed = {name: prefix + name for name in names}
    if max(map(len, names), default=0) <= room and not _UNSAFE.search("".join(names)):
        altered = [] if prefix else [name for name in names if not _GOOD_START.match(name)]
    else:
        altered = [name for name in names if _fit(prefix, name, MAX_NAME) != prefix + name]
    if not altered:
        return exposed

    # A name that is already safe keeps its spelling; whatever would land on another name gets a checksum.
    exposed.update({name: _fit(prefix, name, MAX_NAME) for name in altered})
    uses = Counter(exposed.values())
    taken = set(uses)
    for name in sorted({name for name in altered if uses[exposed[name]] > 1}):
        stem, salted = exposed[name], name
        while (candidate := _with_checksum(stem, salted, MAX_NAME)) in taken:
            salted += f"#{len(taken)}"
        exposed[name] = candidate
        taken.add(candidate)
    return exposed


def unmatched_filters(spec: ServerSpec, original_names: Sequence[str]) -> list[str]:
    """The filter's entries that match none of the server's tools: usually misspellings."""
    entries = dict.fromkeys(spec.tools.keep + spec.tools.drop)
    unmatched = [entry for entry in entries if not any(map(matcher((entry,), spec.tools.wildcards), original_names))]
    # Another client's pattern may be meant for other servers, or for that client's own tools.
    denied = {name for rules in spec.tools.rules for name, keeps in rules if not (keeps or "*" in name or "?" in name)}
    return unmatched + sorted(denied.difference(map(rule_spelling, original_names))) if denied else unmatched


def _selected(spec: ServerSpec, names: Sequence[str]) -> Sequence[str]:
    tools = spec.tools
    if tools.keep:
        names = list(filter(matcher(tools.keep, tools.wildcards), names))
    if tools.drop:
        dropped = matcher(tools.drop, tools.wildcards)
        names = [name for name in names if not dropped(name)]
    if tools.rules:
        names = list(filter(tools.passes_rules, names))
    return names


@lru_cache(maxsize=1024)
def matcher(entries: tuple[str, ...], wildcards: bool) -> Callable[[str], object]:
    exact = frozenset(entries)
    patterns = [entry for entry in entries if wildcards and "*" in entry]
    if not patterns:
        return exact.__contains__
    from fnmatch import translate

    # Only `*` is special.
    matches = re.compile("|".join(translate(re.sub(r"[?\[]", r"[\g<0>]", entry)) for entry in patterns)).match
    return lambda name: name in exact or matches(name)


def _fit(prefix: str, text: str, limit: int) -> str:
    name = prefix + _UNSAFE.sub("-", text)
    if not _GOOD_START.match(name):
        name = "tool-" + name
    # Dashes alone would not tell two non-Latin names apart.
    return name if len(name) <= limit and text.isascii() else _with_checksum(name, text, limit)


def _with_checksum(name: str, original: str, limit: int) -> str:
    return f"{name[: limit - 9].rstrip('-')}-{zlib.crc32(original.encode(errors='surrogatepass')):08x}"
