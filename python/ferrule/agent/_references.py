"""The definitions in a schema that no reference leads to."""

from __future__ import annotations

from typing import Any

from ferrule._support.json_schema import pointer_path

Schema = dict[str, Any]

DEFINITIONS = ("$defs", "definitions")
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")


def drop_unused(root: Schema, holders: list[Schema]) -> None:
    """Delete the definitions that nothing reachable refers to. `holders` are the schemas in `root` that have any."""
    if holders and (unused := _unused(root, holders)) is not None:
        for holder in holders:
            for key in DEFINITIONS:
                holder[key] = {name: each for name, each in holder.get(key, {}).items() if id(each) not in unused}
                if not holder[key]:
                    del holder[key]


def _unused(root: Schema, holders: list[Schema]) -> set[int] | None:
    """By identity. None where following pointers cannot tell, as when a reference names an anchor or a URI."""
    groups = {id(holder[key]): holder[key] for holder in holders for key in DEFINITIONS if key in holder}
    unused = {id(definition) for group in groups.values() for definition in group.values()}
    # Every value is searched, whatever its keyword: to mistake data for a reference only keeps a definition.
    pending: list[Any] = [root]
    while pending:
        if isinstance(value := pending.pop(), list):
            pending += value
        elif isinstance(value, dict) and id(value) not in groups:
            if value is not root and isinstance(value.get("$id"), str):
                return None  # its pointers start from itself
            pending += value.values()
            for passed in (pointer_path(root, value[key]) for key in _REFERENCES if isinstance(value.get(key), str)):
                if not passed or id(passed[-1]) in groups:
                    return None
                reached = [step for step in passed if id(step) in unused]
                unused.difference_update(map(id, reached))
                pending += reached
    return unused
