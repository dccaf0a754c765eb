"""Checks structured content against a tool's output schema, at a bounded cost.

The server writes both, and a few lines of schema can take years to evaluate, or overflow the stack. So only what is
plainly cheap is checked here; the rest is checked in a process that ends itself when its time is up.
"""

from __future__ import annotations

import math
from concurrent.futures import Future
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from ferrule._core import dumps, finite, loads
from ferrule._mcp import schema_pool, schema_worker
from ferrule._support.lenient import as_dict

if TYPE_CHECKING:
    from jsonschema_rs import Validator

#: A plain schema's values with its references written out, and their nesting.
_MOST_WEIGHT, _MOST_DEPTH = 20_000, 64
#: What a regular expression weighs.
_PATTERN_WEIGHT = 200
#: A plain schema's weight times the data's bytes, which bounds the work.
_MOST_WORK = 20_000_000
#: With these, a reference is no longer a simple pointer, or one subschema is evaluated many times.
_INTRICATE = frozenset({"$id", "$dynamicRef", "$recursiveRef", "unevaluatedProperties", "unevaluatedItems"})


def violation(schema: dict[str, Any], data: Any) -> str | Future[str]:
    """A sentence on how `data` breaks `schema`, or on why that is unknown; empty if it does not."""
    try:
        schema_json, data_json = dumps(schema), dumps(data)
    except ValueError:
        # An infinite bound is no bound. A NaN in the data is judged as the null that JSON would have for it.
        schema, data = _without_infinities(schema), finite(data)
        schema_json, data_json = dumps(schema), dumps(data)
    validator, weight = _plain_validator(schema_json)
    if validator is not None and weight * len(data_json) <= _MOST_WORK:
        return schema_worker.first_fault(validator, data)
    return schema_pool.check(schema_json, data_json)


def _without_infinities(schema: Any) -> Any:
    if isinstance(schema, dict):
        kept = ((key, value) for key, value in schema.items() if type(value) is not float or math.isfinite(value))
        return {key: _without_infinities(value) for key, value in kept}
    return list(map(_without_infinities, schema)) if isinstance(schema, list) else finite(schema)


@lru_cache(maxsize=128)
def _plain_validator(schema_json: bytes) -> tuple[Validator | None, int]:
    from jsonschema_rs import RegexOptions

    schema = loads(schema_json)
    weight = _weight(schema)
    try:
        # This engine takes linear time. It refuses the patterns that it cannot promise that for.
        patterns = RegexOptions(size_limit=1 << 18)
        return (None, 0) if weight is None else (schema_worker.compiled(schema, patterns), weight)
    except schema_worker.UnusableSchemaError:
        return None, 0


def _weight(schema: dict[str, Any]) -> int | None:
    """None for a schema that is not plain, such as one that refers to itself."""
    weight, pending = 0, [(schema, 0)]
    while pending:
        value, depth = pending.pop()
        children = list(value) if isinstance(value, list) else []
        if isinstance(value, dict):
            # Draft 4 spells `$id` as `id`.
            if not _INTRICATE.isdisjoint(value) or isinstance(value.get("id"), str):
                return None
            children = list(value.values())
            weight += _PATTERN_WEIGHT * (("pattern" in value) + len(as_dict(value.get("patternProperties"))))
            if isinstance(reference := value.get("$ref"), str):
                if (target := _target(schema, reference)) is None:
                    return None
                children.append(target)
        weight += len(children)
        if weight > _MOST_WEIGHT or depth > _MOST_DEPTH:
            return None
        pending += ((child, depth + 1) for child in children)
    return weight


def _target(schema: dict[str, Any], reference: str) -> Any:
    """Only for a pointer with nothing escaped in it, which every reader takes the same way."""
    if not reference.startswith("#/") or "%" in reference or "~" in reference:
        return None
    target: Any = schema
    for part in reference.split("/")[1:]:
        target = as_dict(target).get(part)
    return target
