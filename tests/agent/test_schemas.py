"""Definitions that nothing refers to are not sent, and the schema means what it did."""

import random

import pytest
from jsonschema import Draft202012Validator

from ferrule.agent._schemas import adapt

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}


def ref(pointer):
    return {"$ref": f"#/$defs/{pointer}"}


@pytest.mark.parametrize(
    ("argument", "definitions", "kept"),
    [
        (TEXT, {"a": ref("b"), "b": ref("a")}, []),
        (ref("a"), {"a": {"items": ref("b")}, "b": {"items": ref("a")}, "c": ref("a")}, ["a", "b"]),
        (ref("a~1b~01%20c"), {"a/b~1 c": TEXT, "a": TEXT}, ["a/b~1 c"]),
        (ref("a/anyOf/0"), {"a": {"anyOf": [TEXT, ref("b")]}, "b": TEXT, "c": TEXT}, ["a", "b"]),
        ({"dependentSchemas": {"k": ref("a")}}, {"a": TEXT, "b": TEXT}, ["a"]),
        ({"$dynamicRef": "#/$defs/a"}, {"a": TEXT, "b": TEXT}, ["a"]),
        ({"$ref": "#"}, {"a": TEXT}, []),
        ({"properties": {"$ref": TEXT, "$id": TEXT}}, {"a": TEXT}, []),
        # Where pointers cannot tell, all stay.
        ({"$dynamicRef": "#it"}, {"a": {"$dynamicAnchor": "it"}, "b": TEXT}, ["a", "b"]),
        ({"unevaluatedItems": {"$ref": "#it"}}, {"a": {"$anchor": "it"}, "b": TEXT}, ["a", "b"]),
        ({"unevaluatedItems": {"$ref": "urn:it"}}, {"a": {"$id": "urn:it"}, "b": TEXT}, ["a", "b"]),
        ({"$ref": "#/$defs"}, {"a": TEXT}, ["a"]),
    ],
)
def test_only_what_is_reached_is_kept(argument, definitions, kept):
    adapted = adapt({"properties": {"x": argument}, "$defs": definitions})
    assert list(adapted.get("$defs", ())) == kept
    assert ("$defs" in adapted) == bool(kept)


def test_a_definition_that_became_the_root_is_not_sent_twice():
    arguments = {"properties": {"x": {"$ref": "#/definitions/b"}}}
    adapted = adapt({"$ref": "#/definitions/a", "definitions": {"a": arguments, "b": TEXT}})
    assert adapted == {"type": "object", **arguments, "definitions": {"b": TEXT}}


def test_nested_definitions_go_too_but_not_an_argument_of_that_name():
    inner = {"$ref": "#/properties/x/$defs/a", "$defs": {"a": TEXT, "b": TEXT}}
    named = {"properties": {"a": TEXT}, "default": {"$defs": {"a": 1}}}
    adapted = adapt({"properties": {"x": inner, "definitions": named}})
    assert adapted["properties"] == {"x": inner | {"$defs": {"a": TEXT}}, "definitions": named}


def test_a_schema_with_its_own_id_keeps_its_own_definitions():
    inner = {"$id": "urn:inner", "items": ref("a"), "$defs": {"a": NUMBER}}
    is_valid = Draft202012Validator(adapt({"properties": {"x": inner}, "$defs": {"a": TEXT}})).is_valid
    assert is_valid({"x": [1]}) and not is_valid({"x": [""]})


NAMES = {"a": "a", "b/c": "b~1c", "d~": "d~0", "e f": "e%20f", "é": "%C3%A9", "items": "items"}


def random_schema(rng):
    """A schema, the keyword of its definitions, and the names of those that it needs."""
    group = rng.choice(["$defs", "definitions"])

    def part(uses):
        """Every reference lies below a step into the value, so that validation ends."""
        if rng.random() < 0.3:
            return rng.choice([TEXT, NUMBER])
        uses.add(name := rng.choice(list(NAMES)))
        pointer = f"#/{group}/{NAMES[name]}" + rng.choice(["", "/anyOf/0", "/anyOf/1"])
        target = {rng.choice(["$ref", "$dynamicRef"]): pointer}
        shapes = [{"items": target}, {"properties": {"x": target}}, {"unevaluatedProperties": target}]
        return rng.choice([*shapes, {"dependentSchemas": {"x": {"additionalProperties": target}}}]) | {
            "not": rng.choice([TEXT, NUMBER])
        }

    needed, uses = set(), {name: set() for name in NAMES}
    definitions = {name: {"anyOf": [part(uses[name]), part(uses[name])]} for name in NAMES}
    schema = {"type": "object", "properties": {"x": part(needed)}, group: definitions}
    for _ in NAMES:
        needed = needed.union(*(uses[name] for name in needed))
    return schema, group, needed


def random_value(rng, depth):
    if not depth or rng.random() < 0.15:
        return rng.choice(["", 1, None])
    return rng.choice([lambda value: [value], lambda value: {"x": value}])(random_value(rng, depth - 1))


def test_the_adapted_schema_accepts_exactly_what_the_original_does():
    rng, verdicts, sizes = random.Random(0), set(), set()
    for _ in range(150):
        schema, group, needed = random_schema(rng)
        adapted = adapt(schema)
        assert adapted.get(group, {}).keys() == needed
        sizes.add(len(needed))
        before, after = Draft202012Validator(schema), Draft202012Validator(adapted)
        for value in ({"x": random_value(rng, 4)} for _ in range(15)):
            verdicts.add(verdict := before.is_valid(value))
            assert after.is_valid(value) == verdict
    assert verdicts == {True, False} and len(sizes) > 4
