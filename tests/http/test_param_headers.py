import pytest

from ferrule._mcp.param_headers import param_headers


def marked(name, kind="string"):
    return {"type": kind, "x-mcp-header": name}


def test_each_header_points_at_its_argument():
    nested = {"properties": {"a/~b": marked("N", "integer")}}
    schema = {"properties": {"b": marked("B", ["boolean", "null"]), "in": nested}}
    assert param_headers(schema) == [("Mcp-Param-B", "/b"), ("Mcp-Param-N", "/in/a~1~0b")]


def test_the_keyword_as_a_name_or_as_data_is_no_annotation():
    assert param_headers({"properties": {"x-mcp-header": {"type": "object", "default": marked("A")}}}) == []


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"properties": {"a": marked("")}}, "valid header name"),
        ({"properties": {"a": marked("A\n")}}, "valid header name"),
        ({"properties": {"a": marked("Région")}}, "valid header name"),
        ({"properties": {"a": marked(1)}}, "valid header name"),
        ({"properties": {"a": marked("A", "number")}}, "not on a string"),
        ({"properties": {"a": marked("A", "null")}}, "not on a string"),
        ({"properties": {"a": marked("A"), "b": marked("a")}}, "repeats"),
        ({"properties": {"a": {"items": marked("A")}}}, "`properties` alone"),
        ({"anyOf": [{"properties": {"a": marked("A")}}]}, "`properties` alone"),
        ({"$defs": {"a": marked("A")}}, "`properties` alone"),
        (marked("A"), "`properties` alone"),
    ],
)
def test_a_bad_annotation_gives_its_reason(schema, reason):
    with pytest.raises(ValueError, match=reason):
        param_headers(schema)
