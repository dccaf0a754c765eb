"""What a model is shown of results and schemas."""

import copy
import json
import sys
from base64 import b64decode, b64encode
from itertools import count

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ferrule
from agent.model_server import PNG, check_complete
from ferrule import ToolResult
from ferrule._core import add_secret, dumps
from ferrule.agent._results import model_view
from ferrule.agent._schemas import adapt
from support import TOOLS, backend, config, write

LONG = "A text that is too long to match by chance."
IMAGE = {"type": "image", "mimeType": "image/png", "data": PNG}
LINK = {"type": "resource_link", "uri": "a:b", "name": "b", "title": "B", "description": "Two\nlines", "size": 0}
LINK_LINE = '[resource_link a:b name="b" title="B" description="Two\\nlines" size=0]'


def embedded(**members):
    return {"type": "resource", "resource": {"uri": "a:b", **members}}


def view(content, structured=None):
    return model_view(ToolResult({"content": content, "structuredContent": structured}))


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
        (texts("hello"), {"markdown": "hello"}, "hello"),
        (texts("a", "b"), {"lines": ["a", "b"]}, "a\nb"),
        (texts("[1, 2]"), {"result": {"rows": [1, 2]}}, "[1, 2]"),
        (texts("admin"), {"roles": {"ann": "admin"}}, 'admin\n{"roles":{"ann":"admin"}}'),
        (texts("hello"), {"content": texts("hello")}, "hello"),
        (texts('Found:\n```json\n{"a": 1}\n```'), {"a": 1}, 'Found:\n```json\n{"a": 1}\n```'),
        (texts(f"a.txt:\n{LONG}"), {"body": LONG}, f"a.txt:\n{LONG}"),
        (texts(LONG), {"body": LONG, "lines": 1}, LONG + '\n{"body":"[the text above]","lines":1}'),
        (texts("ok"), {"status": "ok", "lines": 1}, 'ok\n{"status":"ok","lines":1}'),
        (texts(json.dumps([LONG])), {"rows": [LONG], "n": 1}, f'["{LONG}"]\n{{"rows":"[the text above]","n":1}}'),
        ([*texts("see"), embedded(text="inside")], None, "see\n[resource a:b]\ninside"),
        ([embedded(text="inside")], {"body": "inside"}, "[resource a:b]\ninside"),
        ([embedded(mimeType="text/csv", blob="YSxi")], None, "[resource text/csv a:b]\na,b"),
        ([LINK], {"links": [LINK]}, LINK_LINE),
        ([LINK], {"links": [LINK], "n": 1}, LINK_LINE + '\n{"links":["[the link above to a:b]"],"n":1}'),
        ([{"type": "video", "url": "a:b", "data": [1], "_meta": {"a": 1}}], None, '[video url="a:b" data=[1]]'),
    ],
    ids=count(),
)
def test_results(content, structured, seen):
    assert view(content, structured) == (seen, [])


@pytest.mark.parametrize(
    ("data", "reason"),
    [("é!", "not valid Base64"), ("AAAA", "only PNG, JPEG"), (PNG[:-4] + "A" * (6 << 20), "over 5 MiB")],
    ids=count(),
)
def test_an_image_that_is_left_out_says_why(data, reason):
    text, images = view([IMAGE | {"data": data}])
    assert text.startswith("[image image/png; left out: ") and reason in text and not images


def test_images_past_the_limit_are_named_and_a_repeated_one_is_sent_once():
    blocks = [IMAGE | {"data": b64encode(b64decode(PNG) + bytes([n])).decode()} for n in range(21)]
    text, images = view([*blocks, embedded(blob=blocks[1]["data"])])
    assert len(images) == 20 and text.splitlines()[20:] == [
        "[image image/png; left out: only the first 20 images of a result are sent]",
        "[image image/png a:b; the same as image 2]",
    ]


@pytest.mark.parametrize(
    ("more", "structured", "added"),
    [
        ([], {"content": [IMAGE]}, ""),
        ([], {"screenshot": PNG}, ""),
        ([], {"png": PNG, "width": 1}, '\n{"png":"[binary part 1]","width":1}'),
        ([], {"url": f"data:image/png;base64,{PNG}"}, '\n{"url":"data:image/png;base64,[binary part 1]"}'),
        (texts(json.dumps({"png": PNG})), {"png": PNG}, '\n{"png": "[binary part 1]"}'),
    ],
    ids=count(),
)
def test_an_image_is_not_spelt_out_as_well(more, structured, added):
    assert view([IMAGE, *more], structured) == ("[image image/png]" + added, [{"media_type": "image/png", "data": PNG}])
    assert more or PNG not in ToolResult({"content": [IMAGE], "structuredContent": structured}).full_text


def test_a_document_that_is_also_a_text_block_is_sent_once():
    text, _ = view([embedded(text=LONG), *texts(LONG)])
    assert text.count(LONG) == 1 and "a:b" in text


def test_a_mark_says_which_text_it_stands_for_and_shows_no_half_of_a_secret():
    _known = add_secret(secret := "made-up-7f3a9c1e5b2d8046aa")
    other = f"Key: {secret} and so on"
    text, _ = view(texts(LONG, other), {"a": other, "b": LONG})
    assert json.loads(text.splitlines()[-1]) == {
        "a": "[the text above that starts: Key: [redacted] and …]",
        "b": "[the text above that starts: A text that is too l…]",
    }


WORDS = st.sampled_from(["x", LONG, LONG.upper(), PNG])
KEYED = st.dictionaries(st.sampled_from(["result", "content", "a", "b"]), st.deferred(lambda: DATA), max_size=3)
DATA = WORDS | st.integers(100, 102) | st.lists(st.deferred(lambda: DATA), max_size=2) | KEYED


@given(st.lists(WORDS, max_size=2, unique=True), st.booleans(), DATA)
def test_no_value_is_lost_and_no_long_one_comes_again(said, has_image, structured):
    result = ToolResult({"content": texts(*said) + [IMAGE] * has_image, "structuredContent": structured})
    before, (text, _) = copy.deepcopy(result.raw), model_view(result)
    assert result.raw == before
    for value in ("x", LONG, LONG.upper(), PNG, "100", "101", "102"):
        if value == PNG and has_image:
            assert value not in text
        elif value in said and value != "x":
            assert text.count(value) == 1
        elif value in json.dumps([said, structured]):
            assert value in text


SDK_SERVER = """
from mcp.server.mcpserver import MCPServer

server = MCPServer("sdk", instructions="Call `rows` first.")


@server.tool()
def rows() -> list[dict[str, int]]:
    return [{"a": 1}, {"a": 2}]


server.run()
"""


async def test_real_servers_say_each_thing_once(tmp_path):
    def official(name, *args):
        script = TOOLS / "npm" / "node_modules" / "@modelcontextprotocol" / f"server-{name}" / "dist" / "index.js"
        return {"command": "node", "args": [str(script), *args]}

    (tmp_path / "a.png").write_bytes(b64decode(PNG))
    sdk = {"command": sys.executable, "args": [str(write(tmp_path / "sdk.py", SDK_SERVER))]}
    source = config(files=official("filesystem", str(tmp_path)), every=official("everything"), sdk=sdk)
    async with ferrule.connect(source) as session:
        image = await session.call("files__read_media_file", {"path": str(tmp_path / "a.png")})
        assert model_view(image) == ("[image image/png]", [{"media_type": "image/png", "data": PNG}])
        assert image.full_text == "[image image/png]"
        code = await session.call("files__read_text_file", {"path": str(tmp_path / "sdk.py")})
        assert model_view(code)[0] == SDK_SERVER
        assert model_view(await session.call("sdk__rows"))[0].count('"a"') == 2
        links = await session.call("every__get-resource-links", {"count": 1})
        assert model_view(links)[0] == links.full_text and links.content[1]["description"] in links.full_text
        blob = await session.call("every__get-resource-reference", {"resourceType": "Blob"})
        assert b64decode(blob.content[1]["resource"]["blob"]).decode() in model_view(blob)[0]
        instructions = backend(session).registry.routes.instructions
        assert instructions.keys() == {"every", "sdk"} and instructions["sdk"] == "Call `rows` first."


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
