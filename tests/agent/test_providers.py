import json
import socket
import time
from email.utils import formatdate
from unittest.mock import patch

import pytest

import ferrule
from agent.model_server import KEY, PNG, Raw, Say, error, sse
from ferrule import DeclarationError, ModelError, UsageError
from ferrule.agent import BadKeyError, ContextFullError, ModelUnavailableError, RateLimitedError
from ferrule.agent._apis.failures import retry_after
from support import backend, config, governed, puppet, write

NO_SERVERS = config()
NOW = {"retry-after": "0"}
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


async def ask(model, source=NO_SERVERS, *, events=None, stream=False, history=(), **options):
    async with ferrule.connect(source, approve=ferrule.approve_all, **model.options | options) as session:
        watch = [].append if events is None else events.append
        return await session.run("go", watch=watch, stream=stream, history=history)


def with_model(folder, **model):
    return governed(folder, manifest={"model": model}, s=puppet())


def returning(*content):
    return ("s__result", {"value": {"content": list(content)}})


@both_ways
async def test_a_run_with_parallel_calls(model, stream, tmp_path):
    agent = governed(tmp_path, s=puppet())
    write(agent / "agent" / "SOUL.md", "Be brief.")
    model.script += [Say("Let me see.", [("s__echo", {"text": 'é "😀"'}), ("s__nope", {})]), Say("All done 😀")]
    events = []
    answer = await ask(model, agent, events=events, stream=stream)

    assert (answer.output, answer.steps, answer.usage.input_tokens, answer.usage.total_tokens) == (
        "All done 😀",
        2,
        22,
        36,
    )
    results = [(each["content"][:8], each.get("is_error")) for each in answer.messages if each["role"] == "tool"]
    assert results == [('é "😀"', None), ("no tool ", True)]
    assert "".join(event.text for event in events) == ("Let me see.All done 😀" if stream else "")
    assert [event.message for event in events if event.message] == answer.messages
    assert all("Be brief." in json.dumps(body) and bool(body.get("stream")) == stream for body in model.requests)


@both_ways
async def test_the_official_sdk_reads_the_same_reply_and_sends_the_same_head(model, stream):
    say = Say("Hello 😀", [("a", {"x": [1, "é"]}), ("b", {})], thinking="Hmm, well")
    model.script += [say, say, Say("end")]
    request = {"model": "m", "messages": [{"role": "user", "content": "go"}]}
    if model.api == "openai":
        import openai

        with openai.OpenAI(base_url=model.url, api_key=KEY) as client:
            if stream:
                with client.chat.completions.stream(**request) as events:
                    reply = events.get_final_completion()
            else:
                reply = client.chat.completions.create(**request)
        message = reply.choices[0].message
        text, calls = message.content, [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls]
    elif model.api == "openai-responses":
        import openai

        request = {
            "model": "m",
            "input": request["messages"],
            "store": False,
            "include": ["reasoning.encrypted_content"],
        }
        with openai.OpenAI(base_url=model.url, api_key=KEY) as client:
            if stream:
                with client.responses.stream(**request) as events:
                    reply = events.get_final_response()
            else:
                reply = client.responses.create(**request)
        text, calls = reply.output_text, [(item.name, json.loads(item.arguments)) for item in reply.output[2:]]
    else:
        import anthropic

        with anthropic.Anthropic(base_url=model.url, api_key=KEY) as client:
            if stream:
                with client.messages.stream(max_tokens=9, **request) as events:
                    reply = events.get_final_message()
            else:
                reply = client.messages.create(max_tokens=9, **request)
        text, calls = reply.content[1].text, [(block.name, block.input) for block in reply.content[2:]]

    ours = (await ask(model, stream=stream)).messages[1]
    assert (ours["content"], [(call["name"], call["arguments"]) for call in ours["tool_calls"]]) == (text, calls)
    if model.api == "anthropic":
        assert ours["native"]["anthropic"][0]["thinking"] == reply.content[0].thinking
    (their_path, theirs), (our_path, mine) = model.heads[:2]
    names = ("authorization", "anthropic-version", "content-type")
    assert mine.get("x-api-key") == (KEY if model.api == "anthropic" else None)
    assert (our_path, *map(mine.get, names)) == (their_path, *map(theirs.get, names))


async def test_the_strict_server_refuses_what_the_sdk_types_forbid(model, tmp_path):
    with pytest.raises(ModelError, match="repeat_penalty"):
        await ask(model, with_model(tmp_path, model_options={"repeat_penalty": 1}))


async def test_awkward_schemas_are_accepted(model, tmp_path):
    schemas = [
        {},
        {"properties": {"$filter": {"type": "string"}}, "required": ["$filter"], "additionalProperties": False},
        {"type": "object", "properties": {"list": {"type": "array"}, "map": {"type": "object"}}, "required": None},
        {"anyOf": [{"properties": {"a": {"type": "string"}}}, {"properties": {"b": {"type": "number"}}}]},
        {
            "$ref": "#/$defs/node",
            "$defs": {"node": {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}}},
        },
        {"properties": {"pair": {"type": "array", "items": [{"type": "string"}], "description": "half \ud83d"}}},
        {"properties": {"n": {"type": "number", "required": True, "minimum": 0, "exclusiveMinimum": True}}},
    ]
    tools = write(tmp_path / "tools.json", [{"name": f"t.{n}", "inputSchema": each} for n, each in enumerate(schemas)])
    model.script.append(Say("fine"))
    events = []
    assert (await ask(model, config(s=puppet(f"--tools={tools}")), events=events)).output == "fine"
    assert len(model.requests[0]["tools"]) == len(schemas)
    assert "$filter" in json.dumps(model.requests[0]["tools"])
    assert ["`anyOf` at the root" in event.text for event in events if event.kind == "notice"] == [True]


async def test_images_go_by_their_bytes_and_never_as_text(model):
    mislabelled = {"type": "image", "mimeType": "image/jpeg", "data": PNG}
    svg = {"type": "image", "mimeType": "image/svg+xml", "data": "PHN2Zy8+"}
    model.script += [Say(calls=[returning(mislabelled, svg), ("s__echo", {"text": " "})]), Say("seen")]
    answer = await ask(model, config(s=puppet()))
    assert answer.messages[2]["content"].startswith("[image image/png]\n[image image/svg+xml")
    sent = json.dumps(model.sent(1)[2:])
    assert (sent.count(PNG), sent.count("PHN2Zy8+")) == (1, 0)


async def test_a_model_without_eyes_gets_a_placeholder(model):
    image = {"type": "image", "mimeType": "image/png", "data": PNG}
    model.script += [Say(calls=[returning(image)]), error(500, "image input is not supported"), Say("blind")]
    assert (await ask(model, config(s=puppet()))).output == "blind"
    sent = json.dumps(model.sent(2)[2:])
    assert PNG not in sent and "left out" in sent


@both_ways
@pytest.mark.parametrize("model", ["anthropic"], indirect=True)
async def test_signed_thinking_goes_back(model, stream, tmp_path):
    agent = with_model(tmp_path, model_options={"thinking": {"type": "enabled", "budget_tokens": 1024}})
    model.script += [Say(calls=[("s__echo", {"text": "x"})], thinking="I should echo"), Say("ok")]
    assert (await ask(model, agent, stream=stream)).output == "ok"
    assert model.requests[1]["messages"][1]["content"][0]["thinking"] == "I should echo"


@pytest.mark.parametrize("model", ["anthropic"], indirect=True)
async def test_a_call_cut_at_the_token_limit_does_not_run(model):
    model.script += [Say(calls=[("s__echo", {"text": "half"})], cut=True), Say("more", cut=True)]
    answer = await ask(model, config(s=puppet()))
    assert "was not called" in answer.messages[2]["content"]
    assert answer.finish == "length"


@pytest.mark.parametrize("model", ["anthropic"], indirect=True)
async def test_the_calls_of_a_refused_or_discarded_reply_do_not_run(model):
    content = [{"type": "tool_use", "id": "a", "name": "s__echo", "input": {}}]
    reasons = ("refusal", "schema_enforcement_failed")
    model.script += [Raw(200, {"content": content, "stop_reason": reason}) for reason in reasons]
    answer = await ask(model)
    assert (answer.finish, len(answer.messages)) == ("refusal", 2)
    with pytest.raises(ModelError, match="did not match"):
        await ask(model)


async def test_an_untidy_history_is_accepted(model):
    calls = [{"id": "functions.a:0", "name": "a", "arguments": "{broken"}, {"id": "b", "name": "b", "arguments": {}}]
    history = [
        {"role": "user", "content": "one"},
        {"role": "assistant", "content": ""},
        {"role": "user", "content": "two \ud83d"},
        {"role": "assistant", "content": "\n", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "b", "name": "b", "content": ""},
        {"role": "user", "content": "stopped"},
        {"role": "assistant", "content": "", "tool_calls": [calls[1]]},
    ]
    model.script.append(Say("ok"))
    answer = await ask(model, history=history)
    assert sum("interrupted" in message["content"] for message in answer.messages) == 2


@both_ways
@pytest.mark.parametrize(
    ("reply", "kind", "words"),
    [
        (error(400, "This model's maximum context length is 8192 tokens"), ContextFullError, "context is full"),
        (error(400, "prompt is too long: 300000 tokens > 200000 maximum"), ContextFullError, "context is full"),
        (error(429, "You exceeded your quota", code="insufficient_quota"), BadKeyError, "no credit"),
        (error(429, "slow down", {"retry-after": "3600"}), RateLimitedError, "slow down"),
        (error(404, "no such model"), ModelError, "model's name"),
        (Raw(307, "", {"location": "/elsewhere"}), ModelError, "base URL"),
        (Raw(200, "<html>hello</html>"), ModelError, "base URL"),
        (Raw(200, {"choices": [None], "content": 3}), ModelError, "base URL"),
    ],
)
async def test_failures_are_named_and_not_retried(model, stream, reply, kind, words):
    model.script.append(reply)
    with pytest.raises(ModelError, match=words) as caught:
        await ask(model, stream=stream)
    assert (type(caught.value), len(model.requests)) == (kind, 1)


async def test_a_bad_key_is_named_and_never_quoted(model, monkeypatch):
    monkeypatch.setenv(f"{model.vendor}_API_KEY", f"sk-wrong-{model.api}\n")
    with pytest.raises(BadKeyError, match=f"{model.vendor}_API_KEY") as caught:
        await ask(model, api_key=None)
    assert "[redacted]" in str(caught.value) and "sk-wrong" not in str(caught.value)


@both_ways
async def test_retries_wait_as_told_and_then_give_up(model, stream):
    model.script += [error(429, "slow", {"retry-after": "0.1"}), error(529, "busy", NOW), Say("at last")]
    events = []
    assert (await ask(model, events=events, stream=stream)).output == "at last"
    assert [event.text[-5:] for event in events if event.kind == "notice"] == ["0.1 s", "0.0 s"]

    model.script += [error(503, "down", NOW)] * 4
    with pytest.raises(ModelUnavailableError, match="down"):
        await ask(model, stream=stream)
    assert not model.script


def test_retry_after_in_every_form():
    assert retry_after({"retry-after": "2", "retry-after-ms": "250"}) == 0.25
    assert 900 < retry_after({"retry-after": formatdate(time.time() + 1000, usegmt=True)}) <= 1000
    assert [retry_after({"retry-after": each}) for each in ("soon", "-1", "nan", "")] == [None] * 4


async def once(model, **options):
    async with ferrule.connect(NO_SERVERS, **model.options | options) as session:
        with patch("ferrule.agent._recovery._RETRIES", 0):
            return await session.run("go", watch=[].append)


@pytest.mark.parametrize(
    "reply",
    [sse({"choices": [{"delta": {"content": "ha"}}]}), sse({"type": "error", "error": {"type": "overloaded_error"}})],
)
async def test_a_stream_that_breaks_off_is_no_answer(model, reply):
    model.script.append(reply)
    with pytest.raises(ModelUnavailableError):
        await once(model)


async def test_an_unreachable_endpoint_is_named_without_its_path(local_model):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        origin = f"http://127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(ModelUnavailableError, match=origin) as caught:
            await once(local_model, base_url=f"{origin}/private/v1")
    assert "private" not in str(caught.value)


async def test_the_habits_of_other_servers(local_model):
    """One index for every call, arguments as an object, a signature, reasoning, and JSON for a stream request."""
    calls = [
        {
            "index": 0,
            "id": "a",
            "function": {"name": "s__echo", "arguments": '{"text":"1"}'},
            "extra_content": {"s": 1},
        },
        {"index": 0, "id": "b", "function": {"name": "s__echo", "arguments": {"text": "2"}}},
    ]
    deltas = [{"reasoning_content": "hm"}, *({"tool_calls": [call]} for call in calls)]
    local_model.script += [
        sse(*({"choices": [{"delta": delta}]} for delta in deltas), {"choices": [{"finish_reason": "stop"}]}),
        Raw(200, {"choices": [{"message": {"content": [{"type": "text", "text": "ok"}]}}], "usage": None}),
    ]
    answer = await ask(local_model, config(s=puppet()), stream=True)
    assert [message["content"] for message in answer.messages] == ["go", "", "1", "2", "ok"]
    sent = local_model.requests[1]["messages"][1]
    assert (sent["reasoning_content"], sent["tool_calls"][0]["extra_content"]) == ("hm", {"s": 1})
    assert "authorization" not in local_model.heads[0][1]


@pytest.mark.parametrize("key", ["base_url", "api_base", "api_key", "extra_headers", "mcp_servers", "tools", "model"])
async def test_an_agent_folder_sets_no_endpoint_key_or_tool(local_model, tmp_path, key):
    with pytest.raises(DeclarationError, match=f"cannot set '{key}'"):
        await ask(local_model, with_model(tmp_path, model_options={key: local_model.url}))
    assert not local_model.requests


async def test_a_named_endpoint_gets_only_its_own_key(local_model, tmp_path, home, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-meant-for-openai")
    write(home / "config.yaml", {"api_key": "sk-also-not-for-it", "providers": {"lab": {"base_url": local_model.url}}})
    local_model.script.append(Say("ok"))
    async with ferrule.connect(with_model(tmp_path, provider="lab", name="small", options={"seed": 7})) as session:
        await session.run("go")
    assert "authorization" not in local_model.heads[0][1]
    assert (local_model.requests[0]["model"], local_model.requests[0]["seed"]) == ("small", 7)


@pytest.mark.parametrize("model", ["openai", "anthropic"], indirect=True)
async def test_the_usual_variables_are_enough(model, monkeypatch):
    monkeypatch.setenv(f"{model.vendor}_BASE_URL", model.url + "/")
    monkeypatch.setenv(f"{model.vendor}_API_KEY", KEY)
    model.script.append(Say("ok"))
    async with ferrule.connect(NO_SERVERS, model="claude-x" if model.api == "anthropic" else "x") as session:
        answer = await session.run(f"my key is {KEY}")
    assert [message["content"] for message in answer.messages] == ["my key is [redacted]", "ok"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "no model provider is chosen"),
        ({"provider": "opena"}, "no provider is named"),
        ({"provider": "anthropic", "model": "m"}, "set ANTHROPIC_API_KEY"),
        ({"provider": "openai", "api_key": KEY}, "needs a model"),
        ({"provider": "lab", "providers": {"lab": {"api_key_env": "UNSET_KEY"}}}, "set UNSET_KEY"),
    ],
)
async def test_what_is_missing_is_named_before_any_request(options, words):
    async with ferrule.connect(NO_SERVERS, **options) as session:
        with pytest.raises(UsageError, match=words):
            _ = backend(session).agent.provider
