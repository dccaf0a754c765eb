"""Mends two slips that models make in a call's arguments, where the schema leaves only one reading.

A value is changed only if the schema is sure to refuse it. So whatever is not understood here, such as `not`, `if` or
a reference to another document, counts as taking anything. Regular expressions are the server's, and are never run.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from ferrule._core import dumps
from ferrule._support.json_schema import target_of
from ferrule._support.lenient import as_dict, as_list

Schema = dict[str, Any]
#: One way to satisfy a schema, with its references and unions resolved: every schema in it applies.
Branch = tuple[Schema, ...]

_ANYTHING: list[Branch] = [()]
#: Unions multiply each other. A schema with more branches than this counts as taking anything.
_MOST_BRANCHES = 256
_TYPES = {dict: "object", list: "array", str: "string", type(None): "null"}
_FIRST_CHARACTERS = frozenset("{[ \t\r\n")


def mend(arguments: dict[str, Any], schema: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Parse an object or array that came as JSON text, and drop a null that stands for an optional argument.

    Returns the arguments, which are the same object if nothing was mended, and a sentence on each change.
    """
    try:
        if _may_need_mending(arguments.values()):
            mender = _Mender(schema)
            mended = mender.mend(arguments, mender.branches(schema), "")
            if mender.notes:
                return mended, mender.notes
    except RecursionError:
        pass
    return arguments, []


def _may_need_mending(values: Iterable[Any]) -> bool:
    """Without reading the schema, which most calls never need."""
    for value in values:
        kind = type(value)
        if kind is str:
            if value[:1] in _FIRST_CHARACTERS:
                return True
        elif value is None or (kind in _TYPES and _may_need_mending(value.values() if kind is dict else value)):
            return True
    return False


class _Mender:
    def __init__(self, root: Schema) -> None:
        self.notes: list[str] = []
        self._root = root
        self._is_old_draft = "draft-0" in str(root.get("$schema"))
        self._branches: dict[int, list[Branch]] = {}

    def mend(self, value: Any, branches: list[Branch], path: str) -> Any:
        if type(value) is str and not _any_takes(branches, "string"):
            parsed = _parsed(value)
            if parsed is None or not _any_takes(branches, _TYPES[type(parsed)]):
                return value
            self.notes.append(f"`{path}` came as JSON text, and was read as an {_TYPES[type(parsed)]}.")
            value = parsed
        if type(value) is dict:
            branches = [branch for branch in branches if _takes(branch, "object")]
            if len(branches) > 1:
                branches = [branch for branch in branches if self._may_fit(branch, value)]
            return self._mend_object(value, branches, path)
        if type(value) is list:
            return self._mend_array(value, [branch for branch in branches if _takes(branch, "array")], path)
        return value

    def branches(self, schema: Any) -> list[Branch]:
        if schema is False:
            return []
        # An `$id` gives the references under it another root.
        if not isinstance(schema, dict) or ("$id" in schema and schema is not self._root):
            return _ANYTHING
        if id(schema) not in self._branches:
            self._branches[id(schema)] = _ANYTHING  # for a reference that leads back here
            self._branches[id(schema)] = self._resolve(schema)
        return self._branches[id(schema)]

    def _resolve(self, schema: Schema) -> list[Branch]:
        demands = [self.branches(target_of(schema["$ref"], self._root))] if "$ref" in schema else []
        # Up to draft 7, what stands beside a reference is ignored.
        if not (demands and self._is_old_draft):
            demands.append([(schema,)])
            demands += map(self.branches, as_list(schema.get("allOf")))
            for union in filter(None, (as_list(schema.get("anyOf")), as_list(schema.get("oneOf")))):
                demands.append([branch for member in union for branch in self.branches(member)])
        # OpenAPI's way to allow null, which servers that are made from such a document keep.
        return _all_of(demands) + ([({"type": "null"},)] if schema.get("nullable") is True else [])

    def _mend_object(self, value: dict[str, Any], branches: list[Branch], path: str) -> dict[str, Any]:
        mended = dict(value)
        for name, member in value.items():
            if not _may_need_mending((member,)):
                continue
            place, inner = f"{path}.{name}" if path else name, self._within(branches, name)
            if member is not None:
                mended[name] = self.mend(member, inner, place)
            elif not _any_takes(inner, "null") and any(_is_optional(branch, name) for branch in branches):
                self.notes.append(f"`{place}` is optional and cannot be null, so it was left out.")
                del mended[name]
        return mended

    def _mend_array(self, value: list[Any], branches: list[Branch], path: str) -> list[Any]:
        return [
            self.mend(item, self._within(branches, index), f"{path}[{index}]") if _may_need_mending((item,)) else item
            for index, item in enumerate(value)
        ]

    def _within(self, branches: list[Branch], key: str | int) -> list[Branch]:
        """The branches for one member of an object, or one item of an array."""
        inner = [
            each for branch in branches for each in _all_of([self.branches(_member(schema, key)) for schema in branch])
        ]
        return inner if len(inner) <= _MOST_BRANCHES else _ANYTHING

    def _may_fit(self, branch: Branch, value: dict[str, Any]) -> bool:
        """False if the object is plainly meant for another branch: it lacks a member, or has another's tag."""
        if not all(name in value for name in _required(branch)):
            return False
        return all(
            any(_lists(inner, tag) for inner in self._within([branch], name))
            for name, tag in value.items()
            if type(tag) is str and tag[:1] not in _FIRST_CHARACTERS
        )


def _all_of(demands: list[list[Branch]]) -> list[Branch]:
    branches = _ANYTHING
    for demand in demands:
        if len(branches) * len(demand) > _MOST_BRANCHES:
            return _ANYTHING
        branches = [tuple({id(each): each for each in one + other}.values()) for one in branches for other in demand]
    return branches


def _member(schema: Schema, key: str | int) -> Any:
    if isinstance(key, str):
        others = None if "patternProperties" in schema else schema.get("additionalProperties")
        return as_dict(schema.get("properties")).get(key, others)
    first = as_list(schema.get("prefixItems")) or as_list(schema.get("items"))
    return first[key] if key < len(first) else schema.get("items")


def _any_takes(branches: list[Branch], kind: str) -> bool:
    return any(_takes(branch, kind) for branch in branches)


def _takes(branch: Branch, kind: str) -> bool:
    """Whether it may take some value of this JSON type."""
    for schema in branch:
        named = schema.get("type")
        if named and named != "any" and named != kind and kind not in as_list(named):
            return False
        if (listed := _listed(schema)) and not any(_TYPES.get(type(each)) == kind for each in listed):
            return False
    return True


def _lists(branch: Branch, tag: str) -> bool:
    return all(tag in listed for listed in map(_listed, branch) if listed)


def _listed(schema: Schema) -> list[Any]:
    """The only values that it takes, if it lists them."""
    return [schema["const"]] if "const" in schema else as_list(schema.get("enum"))


def _required(branch: Branch) -> list[str]:
    return [name for schema in branch for name in as_list(schema.get("required")) if isinstance(name, str)]


def _is_optional(branch: Branch, name: str) -> bool:
    """Only a declared argument is. In a map, a null may well mean "delete this key"."""
    return name not in _required(branch) and any(name in as_dict(schema.get("properties")) for schema in branch)


def _parsed(text: str) -> dict[str, Any] | list[Any] | None:
    """None unless it is an object or an array, in strict JSON."""
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats)
        dumps(value)  # refuses NaN and the infinities
    except ValueError:
        return None
    return value if isinstance(value, dict | list) else None


def _without_repeats(members: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(value := dict(members)) < len(members):
        raise ValueError("a repeated key has two readings")
    return value
