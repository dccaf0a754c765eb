"""What a model is shown of results and schemas."""

import copy
import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.model_server import PNG, check_complete
from ferrule import ToolResult
from ferrule._core import dumps
from ferrule.agent._results import model_view
from ferrule.agent._schemas import adapt


def texts(*each):
    return [{"type": "text", "text": text} for text in each]


@pytest.mark.parametrize(
    ("content", "structured", "seen"),
    [
        ([], None, "{}"),
        ([], {"a": 1}, '{"a":1}'),
        (texts(""), {"result": []}, '{"result":[]}'),
        (texts("Found 1"), {"rows": [5]}, 'Found 1\n{"rows":[5]}'),
        (texts("done"), {}, "done\n{}"),
        (texts("3"), {"failed": 3}, '3\n{"failed":3}'),
        (texts('{\n "b": 2, "a": 1}'), {"a": 1, "b": 2}, '{\n "b": 2, "a": 1}'),
        (texts("42"), {"result": 42}, "42"),
        (texts("42"), {"result": "42"}, "42"),
        (texts("1", "2"), {"result": [1, 2]}, "1\n2"),
        ([], {"a": float("nan")}, '{"a": NaN}'),
        ([*texts("see"), {"type": "resource", "resource": {"uri": "a:b", "text": "inside"}}], None, "see\ninside"),
        ([{"type": "resource_link", "uri": "file:///a"}], None, "[resource_link file:///a]"),
        ([{"type": "audio", "mimeType": "audio/wav", "data": PNG}], None, "[audio audio/wav]"),
        ([{"type": "image", "mimeType": "image/png", "data": "é!"}], None, "[image image/png]"),
        ([{"type": "image", "mimeType": "image/png", "data": PNG[:-4] + "A" * (6 << 20)}], None, "[image image/png]"),
    ],
    ids=range(16),
)
def test_results(content, structured, seen):
    assert model_view(ToolResult({"content": content, "structuredContent": structured})) == (seen, [])


def test_data_that_breaks_the_output_schema_is_kept_and_flagged():
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    text, _ = model_view(ToolResult({"structuredContent": {"n": "five"}}, schema))
    assert text.startswith('{"n":"five"}\n[warning: ')


def test_a_root_union_becomes_one_object_that_takes_every_branch():
    def branch(kind, name):
        return {"properties": {"kind": {"const": kind}, name: {"type": "string"}}, "required": ["kind", name]}

    losses = []
    adapted = adapt({"oneOf": [branch("a", "x"), {"$ref": "#/$defs/b"}], "$defs": {"b": branch("b", "y")}}, losses)
    is_valid = jsonschema.Draft202012Validator(adapted).is_valid
    assert is_valid({"kind": "a", "x": ""}) and is_valid({"kind": "b", "y": ""})
    assert not is_valid({"kind": "c"}) and not is_valid({"x": ""})
    assert len(losses) == 1


def test_a_good_schema_is_unchanged_even_where_names_look_like_keywords():
    properties = {"items": {"type": "string", "default": None}, "$schema": {"enum": [{"type": "array"}]}}
    schema = {"type": "object", "properties": properties, "required": ["items"], "additionalProperties": False}
    assert adapt(schema) == schema


def test_plain_schemas_expand_references_within_a_budget():
    def level(target):
        return {"type": "object", "properties": {str(n): {"$ref": target} for n in range(10)}}

    levels = {str(n): level(f"#/$defs/{(n + 1) % 30}") for n in range(30)}
    losses = []
    text = json.dumps(adapt({"$ref": "#/$defs/0", "$defs": levels}, losses, plain=True))
    assert "$ref" not in text and len(text) < 200_000 and "recursive" in losses[0]


LEAVES = (
    st.none() | st.booleans() | st.floats() | st.sampled_from(["object", "array", "a", "#", "#/$defs/a", "#/anyOf/0"])
)
KEYS = "type properties items required $ref $defs anyOf allOf oneOf const default a additionalProperties"
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS.split()), inner)
)


@given(st.dictionaries(st.sampled_from(KEYS.split()), VALUES), st.booleans())
def test_any_schema_becomes_sendable_and_the_original_is_kept(schema, plain):
    original = copy.deepcopy(schema)
    adapted = json.loads(dumps(adapt(schema, plain=plain)))
    assert adapted["type"] == "object" and isinstance(adapted["properties"], dict)
    assert not adapted.keys() & {"anyOf", "allOf", "oneOf", "$ref"}
    assert repr(schema) == repr(original)


def test_objects_and_arrays_are_completed_at_every_depth():
    inner = {"anyOf": [{"type": "array"}, {"type": "array", "items": {"type": "object"}}]}
    adapted = adapt({"properties": {"a": inner, "n": {"maximum": float("inf")}}, "$defs": {"b": inner}})
    check_complete(adapted)
    assert adapted["properties"]["n"] == {}
