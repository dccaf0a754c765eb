"""Mending a model's arguments."""

import copy
import json
from typing import Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ferrule.agent._arguments import mend

OBJECT, ARRAY, STRING, NULL = ({"type": kind} for kind in ("object", "array", "string", "null"))


def taking(a, **keywords):
    return {"type": "object", "properties": {"a": a}, **keywords}


@pytest.mark.parametrize(
    ("schema", "sent", "mended"),
    [
        (taking(OBJECT), '{"year": 2020}', {"a": {"year": 2020}}),
        (taking(ARRAY), "\n [1]", {"a": [1]}),
        (taking({"anyOf": [ARRAY, NULL]}), "[]", {"a": []}),
        (taking({"type": ["object", "integer"]}), "{}", {"a": {}}),
        (taking({"allOf": [{"$ref": "#/$defs/a~1b"}]}, **{"$defs": {"a/b": OBJECT}}), "{}", {"a": {}}),
        (taking({"type": "array", "items": OBJECT}), ["{}", {}], {"a": [{}, {}]}),
        (taking({"prefixItems": [STRING], "items": ARRAY}), ["[]", "[]"], {"a": ["[]", []]}),
        (taking({"additionalProperties": ARRAY}), {"b": "[]"}, {"a": {"b": []}}),
        (taking(STRING), None, {}),
        (taking({"enum": ["x", "y"]}), None, {}),
        (taking(taking(STRING)), '{"a": null}', {"a": {}}),
        (taking({"$ref": "#"}), {"a": {"a": None}}, {"a": {"a": {}}}),
    ],
)
def test_what_has_one_reading_is_mended(schema, sent, mended):
    arguments, notes = mend({"a": sent}, schema)
    assert arguments == mended and notes and all(note.startswith("`a") for note in notes)


@pytest.mark.parametrize(
    ("schema", "sent"),
    [
        (taking(STRING), "{}"),
        (taking({}), "{}"),
        (taking({"anyOf": [OBJECT, STRING]}), "{}"),
        (taking({"$ref": "other.json"}), "{}"),
        (taking(OBJECT), "[]"),
        (taking(OBJECT), "{'a': 1}"),
        (taking(OBJECT), '{"a": 1, "a": 2}'),
        (taking(ARRAY), "[NaN]"),
        (taking(ARRAY), "[1e999]"),
        (taking(ARRAY), "[" * 100_000),
        (taking({"type": "integer"}), " 1"),
        (taking(STRING, required=["a"]), None),
        (taking({"type": ["string", "null"]}), None),
        (taking({"type": "string", "nullable": True}), None),
        (taking({"type": "array", "items": STRING}), [None]),
        (taking({"additionalProperties": STRING}), {"key": None}),
        (taking({"patternProperties": {"^b": STRING}, "additionalProperties": OBJECT}), {"b": "{}"}),
        (taking({"$ref": "#/properties/a"}), None),
    ],
    ids=range(18),
)
def test_anything_else_is_left_alone(schema, sent):
    arguments = {"a": sent}
    mended, notes = mend(arguments, schema)
    assert mended is arguments and notes == []


class Note(pydantic.BaseModel):
    kind: Literal["note"]
    body: str


class Table(pydantic.BaseModel):
    kind: Literal["table"]
    body: list[int]
    caption: str = ""


class Page(pydantic.BaseModel):
    blocks: list[Note | Table] | None = None


def test_a_tag_tells_the_branch_of_a_union_and_each_note_names_its_argument():
    blocks = [{"kind": "note", "body": "[1]"}, {"kind": "table", "body": "[1]", "caption": None}]
    mended, notes = mend({"blocks": json.dumps(blocks)}, Page.model_json_schema())
    assert Page(**mended).blocks == [Note(kind="note", body="[1]"), Table(kind="table", body=[1])]
    assert notes == [
        "`blocks` came as JSON text, and was read as an array.",
        "`blocks[1].body` came as JSON text, and was read as an array.",
        "`blocks[1].caption` is optional and cannot be null, so it was left out.",
    ]


def test_of_two_arguments_that_stand_in_for_each_other_the_null_one_goes():
    schema = {"properties": {"id": STRING, "url": STRING}, "oneOf": [{"required": ["id"]}, {"required": ["url"]}]}
    assert mend({"id": "7", "url": None}, schema)[0] == {"id": "7"}


def test_references_that_multiply_each_other_do_not_hang():
    levels = {
        str(n): {key: [{"$ref": f"#/$defs/{n + 1}"}] * 9 for key in ("anyOf", "allOf", "oneOf")} for n in range(60)
    }
    assert mend({"a": None}, taking({"$ref": "#/$defs/0"}, **{"$defs": levels})) == ({"a": None}, [])


NAMES = st.sampled_from("ab")
KINDS = st.sampled_from(["object", "array", "string", "null", "integer"])
SCALARS = st.sampled_from([None, 1, "x", "y", "{}", "[]", '{"a": null}', '["[]"]'])
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner), max_leaves=4)
LEAF_SCHEMAS = (
    st.booleans()
    | st.fixed_dictionaries({"type": KINDS | st.lists(KINDS, min_size=1, unique=True)})
    | st.fixed_dictionaries({"const": SCALARS})
    | st.fixed_dictionaries({"enum": st.lists(SCALARS, min_size=1, max_size=3)})
)


def around(inner):
    several = st.lists(inner, min_size=1, max_size=3)
    keywords = {
        **dict.fromkeys(("anyOf", "oneOf", "allOf", "prefixItems"), several),
        **dict.fromkeys(("items", "additionalProperties", "not"), inner),
        "properties": st.dictionaries(NAMES, inner),
        "patternProperties": st.dictionaries(NAMES, inner),
        "required": st.lists(NAMES, unique=True),
    }
    members = st.one_of([st.tuples(st.just(key), value) for key, value in keywords.items()])
    return st.lists(members, min_size=1, max_size=3).map(dict)


PLAIN = st.recursive(LEAF_SCHEMAS, around, max_leaves=4)
SCHEMAS = st.recursive(LEAF_SCHEMAS | st.just({"$ref": "#/$defs/shared"}), around, max_leaves=5)


@settings(max_examples=200)
@given(SCHEMAS, PLAIN, st.lists(VALUES, min_size=5, max_size=5))
def test_what_the_schema_accepts_is_never_changed_and_the_input_is_kept(member, shared, values):
    schema = taking(member, **{"$defs": {"shared": shared}})
    is_valid = jsonschema.Draft202012Validator(schema).is_valid
    for value in (*values, None, "{}", "[]", {"a": None, "b": "[]"}, ["{}", "{}"]):
        arguments = {"a": value}
        before = copy.deepcopy((arguments, schema))
        mended, notes = mend(arguments, schema)
        assert (arguments, schema) == before
        assert (mended != arguments) if notes else (mended is arguments)
        assert not (notes and is_valid(arguments))
