"""WIT types as JSON: each type's schema, and its values in both directions."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from wasmtime import component as wit
from wasmtime.component._types import VariantLikeType

# Left to itself wasmtime drops a case's name wherever it thinks the payload's class tells the cases apart, and then
# takes `true` for a u32. This module is loaded only in a worker, so no other user of wasmtime is affected.
VariantLikeType._tagged = lambda self: True  # type: ignore[method-assign]

_INTEGERS: dict[type, range] = {
    **{kind: range(1 << bits) for kind, bits in ((wit.U8, 8), (wit.U16, 16), (wit.U32, 32), (wit.U64, 64))},
    **{kind: range(-1 << bits, 1 << bits) for kind, bits in ((wit.S8, 7), (wit.S16, 15), (wit.S32, 31), (wit.S64, 63))},
}
_LARGEST: dict[type, float] = {wit.F32: 3.4028234663852886e38, wit.F64: 1.7976931348623157e308}


class Unsupported(Exception):
    """A type that JSON cannot hold: a resource, a stream or a future."""


class Invalid(Exception):
    """An argument does not fit its type. wasmtime itself would wrap -1 into a u32."""


class Codec(NamedTuple):
    schema: dict[str, Any]
    #: From JSON, given the value and the path to it. Raises Invalid.
    lower: Callable[[Any, str], Any]
    #: To JSON.
    lift: Callable[[Any], Any] = lambda value: value
    optional: bool = False


def codec(kind: wit.ValType | None) -> Codec:
    match kind:
        case None:
            return _checked({"type": "null"}, "null", lambda value: value is None)
        case wit.Bool():
            return _checked({"type": "boolean"}, "true or false", lambda value: type(value) is bool)
        case wit.String():
            return _checked({"type": "string"}, "a string", lambda value: type(value) is str)
        case wit.Char():
            schema = {"type": "string", "minLength": 1, "maxLength": 1}
            return _checked(schema, "one character", lambda value: type(value) is str and len(value) == 1)
        case wit.F32() | wit.F64():
            return _float(_LARGEST[type(kind)])
        case wit.EnumType():
            return _enum(kind.names)
        case wit.FlagsType():
            return _list(_enum(kind.names), set)._replace(lift=sorted)
        case wit.ListType():
            return _list(codec(kind.element), bytes if isinstance(kind.element, wit.U8) else list)
        case wit.TupleType():
            return _tuple([codec(each) for each in kind.elements])
        case wit.RecordType():
            return record(kind.fields)
        case wit.OptionType():
            return _option(codec(kind.payload))
        case wit.ResultType():
            return _variant({"ok": codec(kind.ok), "err": codec(kind.err)})
        case wit.VariantType():
            return _variant({name: codec(payload) for name, payload in kind.cases})
        case _ if type(kind) in _INTEGERS:
            return _integer(_INTEGERS[type(kind)])
    raise Unsupported


def record(kinds: Sequence[tuple[str, wit.ValType]]) -> Codec:
    fields = {name: codec(kind) for name, kind in kinds}
    required = [name for name, each in fields.items() if not each.optional]

    def lower(value: Any, path: str) -> SimpleNamespace:
        _need(type(value) is dict, path, "an object")
        prefix = f"{path}." if path else ""
        for name in value:
            if name not in fields:
                raise Invalid(f"{prefix}{name[:80]} is unknown; the names are: {', '.join(fields) or 'none'}")
        for name in required:
            _need(name in value, prefix + name, "given")
        return SimpleNamespace(**{name: each.lower(value.get(name), prefix + name) for name, each in fields.items()})

    return Codec(
        _object(fields, required),
        lower,
        lambda value: {name: each.lift(getattr(value, name)) for name, each in fields.items()},
    )


def _need(holds: bool, path: str, what: str) -> None:
    if not holds:
        raise Invalid(f"{path} must be {what}")


def _checked(
    schema: dict[str, Any], what: str, holds: Callable[[Any], bool], convert: Callable[[Any], Any] = lambda value: value
) -> Codec:
    def lower(value: Any, path: str) -> Any:
        _need(holds(value), path, what)
        return convert(value)

    return Codec(schema, lower)


def _integer(span: range) -> Codec:
    return _checked(
        {"type": "integer", "minimum": span[0], "maximum": span[-1]},
        f"a whole number from {span[0]} to {span[-1]}",
        lambda value: (type(value) is int or (type(value) is float and value.is_integer())) and int(value) in span,
        int,
    )


def _float(largest: float) -> Codec:
    number = _checked(
        {"type": "number"},
        f"a number within ±{largest:.1e}",
        lambda value: type(value) in (int, float) and abs(value) <= largest,
        float,
    )
    return number._replace(lift=lambda value: value if math.isfinite(value) else str(value))


def _enum(names: list[str]) -> Codec:
    return _checked({"type": "string", "enum": names}, f"one of {', '.join(names)}", names.__contains__)


def _list(item: Codec, collect: Callable[[list[Any]], Any]) -> Codec:
    def lower(value: Any, path: str) -> Any:
        _need(type(value) is list, path, "an array")
        return collect([item.lower(each, f"{path}[{index}]") for index, each in enumerate(value)])

    return Codec({"type": "array", "items": item.schema}, lower, lambda value: [item.lift(each) for each in value])


def _tuple(items: list[Codec]) -> Codec:
    def lower(value: Any, path: str) -> tuple[Any, ...]:
        _need(type(value) is list and len(value) == len(items), path, f"an array of {len(items)}")
        return tuple(item.lower(value[index], f"{path}[{index}]") for index, item in enumerate(items))

    schemas = [item.schema for item in items]
    # OpenAI refuses an array without `items`.
    schema = {"type": "array", "prefixItems": schemas, "items": {}, "minItems": len(items), "maxItems": len(items)}
    return Codec(schema, lower, lambda value: [item.lift(each) for item, each in zip(items, value, strict=True)])


def _option(inner: Codec) -> Codec:
    return Codec(
        {"anyOf": [inner.schema, {"type": "null"}]},
        lambda value, path: wit.Variant("none") if value is None else wit.Variant("some", inner.lower(value, path)),
        lambda value: None if value.tag == "none" else inner.lift(value.payload),
        optional=True,
    )


def _variant(cases: Mapping[str, Codec]) -> Codec:
    def lower(value: Any, path: str) -> wit.Variant:
        is_case = type(value) is dict and len(value) == 1 and value.keys() <= cases.keys()
        _need(is_case, path, f"an object with just one of the keys {', '.join(cases)}")
        ((tag, payload),) = value.items()
        return wit.Variant(tag, cases[tag].lower(payload, f"{path}.{tag}"))

    schema = {"anyOf": [_object({tag: case}, [tag]) for tag, case in cases.items()]}
    return Codec(schema, lower, lambda value: {value.tag: cases[value.tag].lift(value.payload)})


def _object(fields: Mapping[str, Codec], required: list[str]) -> dict[str, Any]:
    properties = {name: each.schema for name, each in fields.items()}
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
