import asyncio
import json
import pickle
import socket
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from ferrule import ToolResult
from ferrule._mcp import output_schema
from ferrule._mcp.results import check_schema
from support import cli, config, write

POINT = {
    "type": "object",
    "properties": {"x": {"$ref": "#/$defs/n"}},
    "required": ["x"],
    "$defs": {"n": {"type": "integer"}},
}
TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#"}}}}
UNCHECKED = "could not be checked"


def result(schema, data, **more):
    return ToolResult({"structuredContent": data, **more}, schema)


def chain(length, link):
    definitions = {f"d{place}": link({"$ref": f"#/$defs/d{place + 1}"}) for place in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{length}": {"type": "string"}}}


@pytest.mark.parametrize(
    ("schema", "good", "bad", "place"),
    [
        (POINT, {"x": 1}, {"x": "1"}, "at /x"),
        (POINT, {"x": 1.0}, {}, "at its root"),
        ({"prefixItems": [{"type": "null"}]}, [None, 1], [1], "at /0"),
        ({"type": "null"}, None, 0, "at its root"),
        ({"format": "email", "pattern": "^\\d+$"}, "12", "١٢", "at its root"),
        ({"$schema": "http://json-schema.org/draft-07/schema#", "items": [{"const": 1}]}, [1], [2], "at /0"),
        (TREE, {"kids": [{"kids": []}]}, {"kids": [{"kids": 3}]}, "at /kids/0/kids"),
        ({"pattern": "^(?!x)"}, "a", "x", "at its root"),
        ({"properties": {"a": True}, "unevaluatedProperties": False}, {"a": 1}, {"b": 1}, "at its root"),
    ],
)
def test_a_violation_is_flagged_and_the_data_kept(schema, good, bad, place):
    assert result(schema, good).schema_error is None
    flagged = result(schema, bad)
    assert f"breaks the tool's output schema {place}" in flagged.schema_error
    assert (flagged.structured, flagged.is_error) == (bad, False)


def test_what_is_not_checked():
    assert result(POINT, "wrong", isError=True).schema_error is None
    assert result(None, "anything").schema_error is None
    assert ToolResult.of("text").schema_error is None
    assert "no structured content" in ToolResult({"content": []}, POINT).schema_error
    assert "at /x" in pickle.loads(pickle.dumps(result(POINT, {"x": None}))).schema_error


def test_no_reference_is_fetched(tmp_path):
    local = write(tmp_path / "schema.json", {"type": "integer"})
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        remote = f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"
        for schema in ({"$ref": remote}, {"$schema": remote}, {"$ref": local.as_uri()}):
            assert UNCHECKED in result(schema, 1).schema_error
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    ("schema", "data", "words"),
    [
        pytest.param({"type": 7}, 1, "unusable", id="malformed"),
        pytest.param({"pattern": "^(a+)+$"}, "a" * 100_000 + "!", "breaks", id="catastrophic"),
        pytest.param({"pattern": "^(?=a)(a+)+\\1$"}, "a" * 200 + "!", "output schema", id="backtracking"),
        pytest.param(chain(60, lambda ref: {"anyOf": [ref, ref]}), 1, "output schema", id="exploding"),
        pytest.param(chain(50_000, lambda ref: {"allOf": [ref]}), 1, "output schema", id="deep"),
        pytest.param({"allOf": [{"$ref": "#"}], "type": "string"}, 1, "output schema", id="endless"),
    ],
)
def test_a_costly_schema_ends_in_a_short_message(schema, data, words):
    message = result(schema, data).schema_error
    assert words in message
    assert len(message) < 2100


def test_a_path_object_on_the_import_path_hangs_no_check():
    code = """import pathlib, sys, ferrule
sys.path.append(pathlib.Path())
schema = {"type": "array", "items": {"$ref": "#"}}
print(ferrule.ToolResult({"structuredContent": [7]}, schema).schema_error)"""
    assert b"at /0" in subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=30).stdout


def test_a_usual_schema_starts_no_process(monkeypatch):
    monkeypatch.delattr(output_schema.schema_pool, "check")
    schema = {"items": {"$ref": "#/$defs/p"}, "$defs": {"p": {"required": ["x"]}}}
    assert result(schema, [{"x": 1}] * 200_000).schema_error is None


async def test_a_recursive_schema_shares_a_few_processes_and_leaves_the_loop_free(monkeypatch):
    started, popen = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *args, **options: started.append(1) or popen(*args, **options))
    tree = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#"}}}}
    results = [result(tree, {"kids": [{"kids": [] if number % 2 else 7}]}) for number in range(50)]
    checks = [asyncio.create_task(check_schema(each)) for each in results]
    await asyncio.sleep(0)
    assert not all(check.done() for check in checks)
    await asyncio.gather(*checks)
    assert [each.schema_error is None for each in results] == [False, True] * 25 and len(started) <= 2


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-3, 3) | st.text("ab", max_size=2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
)
SCHEMAS = st.recursive(
    st.sampled_from(
        [{"type": kind} for kind in ("null", "integer", "string", "array", "object")] + [{"pattern": "^a"}]
    ),
    lambda inner: st.one_of(
        st.fixed_dictionaries({"properties": st.dictionaries(st.sampled_from("ab"), inner)}),
        st.fixed_dictionaries({"oneOf": st.lists(inner, min_size=1, max_size=3)}),
        st.fixed_dictionaries({"items": inner}),
        st.fixed_dictionaries({"not": inner}),
    ),
    max_leaves=6,
)


@given(SCHEMAS, VALUES)
def test_it_agrees_with_another_validator(schema, data):
    assert (result(schema, data).schema_error is None) == Draft202012Validator(schema).is_valid(data)


def test_the_command_prints_the_data_and_warns(canned, tmp_path):
    replies = {
        "tools/list": {"tools": [{"name": "p", "outputSchema": POINT}]},
        "tools/call": {"structuredContent": {"x": "1"}},
    }
    done = cli("call", write(tmp_path / "mcp.json", config(s=canned(replies))), "s__p", "--json")
    printed = json.loads(done.stdout)
    assert (done.returncode, printed["structured"]) == (0, {"x": "1"})
    assert done.stderr == f"warning: {printed['schema_error']}\n"
    assert "at /x" in done.stderr
