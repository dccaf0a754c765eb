"""Pydantic AI's own models, against endpoints that check each request."""

import json
import subprocess
import sys

import pytest
from pydantic_ai.models.test import TestModel as AnyModel

import ferrule
from agent.model_server import KEY, PNG, Say, error, sse
from ferrule.agent import BadKeyError, ContextFullError
from support import ROOT, cli, config, governed, puppet

NAMES = {
    "openai": "openai-chat:gpt-4o",
    "openai-responses": "openai-responses:gpt-6.1-sol",
    "anthropic": "anthropic:claude-x",
}
SHOT = ("s__result", {"value": {"content": [{"type": "image", "mimeType": "image/png", "data": PNG}]}})


@pytest.fixture
def options(model):
    # The rules for a strict endpoint are for what ferrule writes. Here Pydantic AI writes it.
    model.strict = False
    return model.options | {"provider": "pydantic-ai", "model": NAMES[model.api]}


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
async def test_a_conversation(model, options, stream):
    model.script += [Say("Looking", [SHOT, ("s__echo", {"text": "é"})], thinking="hm"), Say("Seen"), Say("Again")]
    events = []
    async with ferrule.connect(config(s=puppet()), extra_headers={"x-team": "a"}, **options) as session:
        first = await session.run("go", system="Be brief.", watch=events.append, stream=stream)
        history = json.loads(json.dumps(first.messages))
        await session.run("more", messages=history, model_options={"max_completion_tokens": 77})
    assert [each["content"] for each in first.messages] == ["go", "Looking", "[image image/png]", "é", "Seen"]
    assert ("".join(event.text for event in events), first.usage.total_tokens) == ("LookingSeen" * stream, 36)
    assert "Be brief." in json.dumps(model.requests[0]) and 77 in model.requests[2].values()
    kept = {"openai": "Looking", "openai-responses": "aG0=", "anthropic": '"thinking": "hm"'}[model.api]
    # Once in the call's arguments, and once as an image.
    assert kept in json.dumps(model.sent()) and json.dumps(model.sent()).count(PNG) == 2
    assert model.heads[0][1]["x-team"] == "a"


async def test_errors_are_ferrules_own_and_retried_once_over(model, options):
    model.script += [error(503, "down"), Say("ok"), error(400, "prompt is too long")]
    async with ferrule.connect(config(), **options) as session:
        assert (await session.run("go")).output == "ok"
        with pytest.raises(ContextFullError):
            await session.run("go")
    async with ferrule.connect(config(), **options | {"api_key": "sk-wrong-0123456789"}) as session:
        with pytest.raises(BadKeyError, match=r"\[redacted\]"):
            await session.run("go")
    assert len(model.requests) == 4


async def test_a_model_object():
    async with ferrule.connect(ROOT / "examples/calc", provider=AnyModel(call_tools=["add"])) as session:
        assert json.loads((await session.run("go")).output) == {"add": "0"}


@pytest.mark.parametrize(
    ("model_name", "run", "words"),
    [
        (None, {}, "PROVIDER:NAME"),
        ("gemini", {}, "PROVIDER:NAME"),
        ("openai-chat:m", {"model_options": {"min_p": 0.1}}, "would ignore the setting min_p"),
        ("openai-chat:m", {"images": ["https://example.com/a.png"]}, "not a URL"),
    ],
)
async def test_what_cannot_be_obeyed_is_refused(local_model, model_name, run, words):
    options = {"provider": "pydantic-ai", "model": model_name, "base_url": local_model.url, "api_key": KEY}
    async with ferrule.connect(config(), **options) as session:
        with pytest.raises(ferrule.UsageError, match=words):
            await session.run("go", **run)


def test_the_command_and_what_the_native_path_imports(local_model):
    local_model.script += [Say("bridged"), Say("native")]
    flags = "--provider", "pydantic-ai", "--model", "ollama:m", "--base-url", local_model.url
    ran = cli("run", ROOT / "examples/calc", "go", *flags)
    assert (ran.stdout, ran.stderr) == ("bridged\n", "")
    command = [sys.executable, "-X", "importtime", "-m", "ferrule", "run", ROOT / "examples/calc", "go", *flags[-2:]]
    native = subprocess.run(command, capture_output=True, text=True)
    assert native.stdout == "native\n" and "pydantic" not in native.stderr and "tantivy" not in native.stderr


@pytest.mark.parametrize("model", ["openai"], indirect=True)
async def test_a_stream_that_breaks_off_makes_no_call(model, options):
    call = {"index": 0, "id": "a", "type": "function", "function": {"name": "s__echo", "arguments": ""}}
    head = {"id": "1", "created": 1, "model": "m", "object": "chat.completion.chunk"}
    model.script += [sse(head | {"choices": [{"index": 0, "delta": {"tool_calls": [call]}}]}), Say("ok")]
    async with ferrule.connect(config(s=puppet()), **options) as session:
        assert len((await session.run("go", watch=[].append)).messages) == 2


@pytest.mark.parametrize(("name", "options"), [("claude-agent:a", {}), ("test", {}), ("mistral:a", {"api_key": KEY})])
async def test_what_a_manifest_cannot_choose(tmp_path, name, options):
    agent = governed(tmp_path, manifest={"model": {"provider": "pydantic-ai", "model_name": name}})
    async with ferrule.connect(agent, **options) as session:
        with pytest.raises(ferrule.UsageError, match="name it with --model"):
            await session.run("go")
