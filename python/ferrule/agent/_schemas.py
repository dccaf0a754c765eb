"""Tool schemas as model APIs take them. One schema that an API dislikes fails the whole request, for every tool."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ferrule._support.json_schema import target_of
from ferrule._support.lenient import as_dict, as_list
from ferrule.agent._references import DEFINITIONS, Schema, drop_unused

_UNIONS = ("allOf", "anyOf", "oneOf")
_ONE_SCHEMA = ("items", "additionalProperties", "not", "if", "then", "else", "contains", "propertyNames")
_SCHEMA_LISTS = (*_UNIONS, "prefixItems")
_SCHEMA_MAPS = ("properties", "patternProperties", *DEFINITIONS)
_NOT_AT_THE_ROOT = ("not", "enum", "const")
_PLAIN_KEYWORDS = (
    *("type", "format", "title", "description", "nullable", "enum", "default", "anyOf", "properties", "required"),
    *("items", "minItems", "maxItems", "minimum", "maximum", "minLength", "maxLength", "pattern"),
)
_COMMENTARY = frozenset(("$schema", "$id", "$comment", *DEFINITIONS, "examples", "additionalProperties"))
#: References can multiply each other, so only so many are expanded, and only so deep.
_EXPANSIONS = 200
_DEPTH = 40


def adapt(schema: Schema, losses: list[str] | None = None, *, plain: bool = False) -> Schema:
    """A copy whose root is a simple object, whose objects and arrays are complete, and with no unused definition.

    `plain` also expands references and keeps to the keywords that Gemini knows. `losses` gets what was left out.
    """
    adapter = _Adapter(schema, [] if losses is None else losses, plain)
    adapted = adapter.node(adapter.flat(schema, ()) | {"type": "object"}, (), 0)
    drop_unused(adapted, adapter.with_definitions)
    return adapted


class _Adapter:
    def __init__(self, root: Schema, losses: list[str], plain: bool) -> None:
        self._root = root
        self._losses = losses
        self._plain = plain
        self._budget = _EXPANSIONS
        self.with_definitions: list[Schema] = []

    def flat(self, schema: Schema, within: tuple[str, ...]) -> Schema:
        """One object that takes whatever any branch of a union takes."""
        schema, within = self._expanded(schema, within)
        flat = {key: value for key, value in schema.items() if key not in (*_UNIONS, *_NOT_AT_THE_ROOT)}
        self._losses += (f"`{key}` at the root" for key in _NOT_AT_THE_ROOT if key in schema)
        for union in _UNIONS:
            if not (branches := [self.flat(as_dict(branch), within) for branch in as_list(schema.get(union))]):
                continue
            if union != "allOf" and len(branches) > 1:
                self._losses.append(f"which arguments go together (`{union}` at the root)")
            each = [_names(branch.get("required")) for branch in branches]
            needed = any if union == "allOf" else all
            common = [name for names in each for name in names if needed(name in other for other in each)]
            flat["required"] = _names(flat.get("required")) + common
            flat["properties"] = _merged([flat, *branches], "allOf" if union == "allOf" else "anyOf")
        return flat

    def node(self, schema: Any, within: tuple[str, ...], depth: int) -> Schema:
        if depth > _DEPTH:
            self._losses.append(f"what is nested more than {_DEPTH} deep")
            return {}
        schema = as_dict(schema)
        reference = schema.get("$ref")
        if reference is not None and (self._plain or target_of(reference, self._root) is None):
            schema, within = self._expanded(schema, within)
        node = {key: value for key, value in schema.items() if _is_usable(key, value)}
        _modernise(node)
        if self._plain:
            node = self._for_gemini(node)
        _map_children(node, lambda child: self.node(child, within, depth + 1))
        if not node.keys().isdisjoint(DEFINITIONS):
            self.with_definitions.append(node)

        kinds = as_list(node.get("type")) or [node.get("type")]
        if "object" in kinds:
            node.setdefault("properties", {})
        if "array" in kinds:
            node.setdefault("items", {})
        if "required" in node:
            names = _names(node["required"])
            node["required"] = [name for name in names if not self._plain or name in node.get("properties", ())]
        return node

    def _expanded(self, schema: Schema, within: tuple[str, ...]) -> tuple[Schema, tuple[str, ...]]:
        """`schema` with what it refers to in place of the reference. `within` holds the references being expanded."""
        while "$ref" in schema:
            reference = schema["$ref"]
            target = target_of(reference, self._root)
            schema = {key: value for key, value in schema.items() if key != "$ref"}
            self._budget -= 1
            if target is None:
                self._losses.append("a reference that leads outside the schema")
            elif reference in within or self._budget < 0 or len(within) > _DEPTH:
                self._losses.append("the depths of a recursive or very large schema")
                schema = {"type": target.get("type", "object")} | schema
            else:
                schema, within = target | schema, (*within, reference)
        return schema, within

    def _for_gemini(self, node: Schema) -> Schema:
        if "const" in node:
            node["enum"] = [node.pop("const")]
        if "oneOf" in node and "anyOf" not in node:
            node["anyOf"] = node.pop("oneOf")
        if kinds := as_list(node.get("type")):
            others = [kind for kind in kinds if kind != "null"] or kinds
            del node["type"]
            node |= {"type": others[0]} if len(others) == 1 else {"anyOf": [{"type": kind} for kind in others]}
            if "null" in kinds:
                node["nullable"] = True
        self._losses += (f"`{key}`" for key in node if key not in _PLAIN_KEYWORDS and key not in _COMMENTARY)
        return {key: value for key, value in node.items() if key in _PLAIN_KEYWORDS}


def _modernise(node: Schema) -> None:
    """Older drafts' tuples and exclusive bounds, which APIs that check a schema refuse."""
    if isinstance(node.get("items"), list):
        node["prefixItems"] = node.pop("items")
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(node.get(flag), bool) and node.pop(flag) and bound in node:
            node[flag] = node.pop(bound)


def _map_children(node: Schema, convert: Callable[[Any], Schema]) -> None:
    for key, value in node.items():
        if key in _SCHEMA_MAPS:
            node[key] = {name: convert(child) for name, child in as_dict(value).items()}
        elif key in _SCHEMA_LISTS:
            node[key] = [convert(child) for child in as_list(value)] or [{}]
        elif key in _ONE_SCHEMA and not isinstance(value, bool):
            node[key] = convert(value)


def _merged(branches: list[Schema], union: str) -> Schema:
    """The properties of all branches. One that they describe differently becomes a union of its own."""
    variants: dict[str, list[Any]] = {}
    for branch in branches:
        for name, schema in as_dict(branch.get("properties")).items():
            if schema not in variants.setdefault(name, []):
                variants[name].append(schema)
    return {name: each[0] if len(each) == 1 else {union: each} for name, each in variants.items()}


def _names(required: object) -> list[str]:
    return list(dict.fromkeys(name for name in as_list(required) if isinstance(name, str)))


def _is_usable(key: str, value: object) -> bool:
    # `$schema` goes because APIs that check a schema insist on their own draft.
    return key != "$schema" and (value is not None or key in ("default", "const")) and _is_finite(value, key)


def _is_finite(value: object, key: str = "") -> bool:
    """Python servers send Infinity for a bound or a default, and JSON has no such number."""
    if key in _SCHEMA_MAPS or key in _SCHEMA_LISTS or key in _ONE_SCHEMA:
        return True  # these are looked at in their turn
    if isinstance(value, dict | list):
        return all(map(_is_finite, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, float) or math.isfinite(value)
