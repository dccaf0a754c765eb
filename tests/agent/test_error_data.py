"""A JSON-RPC error's `data` reaches the model and the user, once."""

import json

import pytest

import ferrule
from ferrule.agent._results import make_call
from support import backend, cli, config, puppet, write

SECRET = 'made-up-"9b2e7d4a1c6f3085'


def refusal(data, code=-32602):
    """The arguments with which the puppet's `raw` answers with an error."""
    error = json.dumps({"code": code, "message": "Invalid params", "data": data})
    return {"data": f'{{"jsonrpc":"2.0","id":@ID,"error":{error}}}\n'}


@pytest.fixture
async def model_is_told():
    async with ferrule.connect(config(p=puppet(env={"API_KEY": SECRET}))) as session:

        async def told(arguments):
            call = {"id": "1", "name": "p__raw", "arguments": arguments}
            return (await make_call(session.call, backend(session).registry, call, 50_000)).message["content"]

        yield told


@pytest.mark.parametrize(
    ("data", "added"),
    [
        ({"allowed": ["teal", "青"]}, '; data: {"allowed":["teal","青"]}'),
        ("colour is unknown", "; data: colour is unknown"),
        (0, "; data: 0"),
        ({"message": "Invalid params", "field": "a"}, '; data: {"field":"a"}'),
        ({"sent": SECRET}, '; data: {"sent":"[redacted]"}'),
        ("x" * 1990 + SECRET + "y" * 9000, "; data: " + "x" * 1990 + "[redacted]…"),
        ("Invalid params", ""),
        ({}, ""),
        (None, ""),
    ],
    ids=range(9),
)
async def test_the_model_is_told_what_the_data_adds(model_is_told, data, added):
    assert await model_is_told(refusal(data)) == "Invalid params (error -32602)" + added


async def test_a_page_to_visit_is_named_once(model_is_told):
    data = {"elicitations": [{"url": "https://a.test/pay", "message": "Pay first."}]}
    told = await model_is_told(refusal(data, -32042))
    assert told == "Invalid params (error -32042); first visit https://a.test/pay (Pay first.)"


def test_call_and_batch_show_it_once(tmp_path):
    source, arguments = write(tmp_path / "mcp.json", config(p=puppet())), refusal({"allowed": ["teal"]})
    done = cli("call", source, "p__raw", "--args", json.dumps(arguments))
    assert done.returncode and done.stderr.count("teal") == 1
    rows = write(tmp_path / "rows.jsonl", json.dumps({"tool": "p__raw", "arguments": arguments}))
    cli("batch", source, rows, "-o", tmp_path / "out.jsonl")
    assert json.loads((tmp_path / "out.jsonl").read_text())["error"]["message"].count("teal") == 1
