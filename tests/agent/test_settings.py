"""Which API is spoken, and how each setting reaches it."""

import json

import pytest

import ferrule
from agent.model_server import KEY, Raw, Say, error
from ferrule.adapters import openai_responses
from ferrule.agent._apis.responses import ResponsesProvider
from support import backend, cli, config, governed, puppet, write

ECHO = ("s__echo", {"text": "x"})
FORMAT = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "object"}}}
CHOICE = {"type": "function", "function": {"name": "s__echo"}}
anthropic = pytest.mark.parametrize("model", ["anthropic"], indirect=True)


async def run(model, *script, host=None, **options):
    model.script += script
    async with ferrule.connect(config(s=puppet()), **model.options | (host or {})) as session:
        return await session.run("go", **options)


@pytest.mark.parametrize(
    ("options", "settings", "path"),
    [
        ({"provider": "openai"}, {}, "/responses"),
        ({"provider": "openai", "base_url": "https://eu.api.openai.com/v1/"}, {}, "/responses"),
        ({"provider": "openai"}, {"seed": 1}, "/chat/completions"),
        ({"provider": "openai-chat"}, {}, "/chat/completions"),
        ({"base_url": "https://notapi.openai.com/v1"}, {}, "/chat/completions"),
        ({"provider": "openai-responses", "base_url": "http://localhost/v1"}, {}, "/responses"),
        ({"provider": "a", "providers": {"a": {"api": "openai-responses", "base_url": "http://a"}}}, {}, "/responses"),
    ],
)
async def test_the_api_that_is_chosen(tmp_path, options, settings, path):
    """Nothing is sent."""
    agent = governed(tmp_path, manifest={"model": {"model_options": settings}})
    async with ferrule.connect(agent, model="m", api_key=KEY, **options) as session:
        assert backend(session).agent.provider.path == path


async def test_one_set_of_options_serves_every_api(model):
    options = {"max_completion_tokens": 50, "reasoning_effort": "low", "temperature": 0, "parallel_tool_calls": False}
    await run(model, Say("{}"), model_options=options | {"response_format": FORMAT, "tool_choice": CHOICE})
    expected = {
        "openai": {"max_completion_tokens": 50, "reasoning_effort": "low", "tool_choice": CHOICE},
        "openai-responses": {
            "max_output_tokens": 50,
            "reasoning": {"effort": "low"},
            "text": {"format": {"type": "json_schema", "name": "n", "schema": {"type": "object"}}},
        },
        "anthropic": {
            "max_tokens": 50,
            "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": {"type": "object"}}},
            "tool_choice": {"type": "tool", "name": "s__echo", "disable_parallel_tool_use": True},
        },
    }
    assert model.requests[0].items() >= (expected[model.api] | {"temperature": 0}).items()


async def test_a_forced_call_is_forced_once(model):
    await run(model, Say(calls=[ECHO]), Say("ok"), model_options={"tool_choice": "required"})
    assert ["tool_choice" in body for body in model.requests] == [True, False]


@pytest.mark.parametrize("model", ["openai"], indirect=True)
async def test_the_tools_that_a_choice_allows_stay_the_only_ones(model):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [CHOICE]}}
    await run(model, Say(calls=[ECHO]), Say("ok"), model_options={"tool_choice": choice})
    assert model.requests[1]["tool_choice"]["allowed_tools"] == {"mode": "auto", "tools": [CHOICE]}


async def test_a_runs_options_replace_the_manifests_for_that_run_alone(local_model, tmp_path):
    agent = governed(tmp_path, manifest={"model": {"model_options": {"max_completion_tokens": 9, "seed": 1}}})
    local_model.script += [Say("ok")] * 2
    async with ferrule.connect(agent, **local_model.options) as session:
        await session.run("a", model_options={"max_tokens": 5})
        await session.run("b")
        with pytest.raises(ferrule.UsageError, match="cannot set 'api_base'"):
            await session.run("c", model_options={"api_base": "http://elsewhere"})
    sent = [{key: body[key] for key in body.keys() - {"model", "messages"}} for body in local_model.requests]
    assert sent == [{"max_tokens": 5, "seed": 1}, {"max_completion_tokens": 9, "seed": 1}]


@anthropic
async def test_caching_is_on_unless_it_is_turned_off_or_refused(model, tmp_path):
    answer = await run(model, Say("ok"), system="long " * 300)
    assert (json.dumps(model.requests[0]).count("cache_control"), answer.usage.cached_tokens) == (3, 6)
    await run(model, Say("ok"), model_options={"cache_control": None})
    await run(model, error(400, "cache_control: Extra inputs are not permitted"), Say("ok"))
    write(tmp_path / "agent.yaml", "model: {model_options: {cache_control: null}}")
    model.script.append(Say("ok"))
    async with ferrule.connect(tmp_path, **model.options) as session:
        await session.run("go")
    assert ["cache_control" in json.dumps(body) for body in model.requests[1:]] == [False, True, False, False]


@anthropic
async def test_a_long_reply_is_streamed_although_nobody_watches(model):
    assert (await run(model, Say("long"), model_options={"max_tokens": 64_000})).output == "long"
    assert model.requests[0]["stream"]


async def test_finer_counts_and_logprobs_are_kept(local_model):
    tokens = [{"token": "ok", "logprob": -0.5}]
    usage = {"prompt_tokens": 9, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 4}}
    usage["completion_tokens_details"] = {"reasoning_tokens": 3}
    reply = Raw(200, {"choices": [{"message": {"content": "ok"}, "logprobs": {"content": tokens}}], "usage": usage})
    answer = await run(local_model, reply, model_options={"logprobs": True})
    assert answer.usage.as_dict() == {"input_tokens": 9, "output_tokens": 5, "cached_tokens": 4, "reasoning_tokens": 3}
    assert answer.messages[1]["logprobs"] == tokens


async def test_logprobs_cannot_spell_out_a_secret(local_model):
    tokens = [{"token": KEY[:9]}, {"token": KEY[9:]}]
    reply = Raw(200, {"choices": [{"message": {"content": "ok"}, "logprobs": {"content": tokens}}]})
    answer = await run(local_model, reply, host={"extra_body": {"gateway": {"api_key": KEY}}})
    assert answer.messages[1] == {"role": "assistant", "content": "ok"}


def test_the_operator_adds_fields_and_headers(local_model, tmp_path, home):
    lab = {"base_url": local_model.url, "extra_body": {"top_k": 1, "min_tokens": 2}, "extra_headers": {"X-Team": "a"}}
    write(home / "config.yaml", {"providers": {"lab": lab}})
    local_model.script.append(Say("the key is gateway-0123456789"))
    flags = "--extra-body", '{"top_k": 3}', "--extra-header", "X-Api-Key: gateway-0123456789"
    ran = cli("run", governed(tmp_path), "go", "--provider", "lab", *flags)
    assert ran.stdout == "the key is [redacted]\n", ran.stderr
    assert local_model.requests[0].items() >= {"top_k": 3, "min_tokens": 2}.items()
    assert local_model.heads[0][1].items() >= {"x-team": "a", "x-api-key": "gateway-0123456789"}.items()
    with pytest.raises(ferrule.UsageError, match="sets itself"):
        ferrule.Host(extra_body={"tools": []})


async def test_reasoning_that_is_only_in_the_total_is_counted(local_model):
    usage = {"prompt_tokens": 35, "completion_tokens": 12, "total_tokens": 109}
    answer = await run(local_model, Raw(200, {"choices": [{"message": {"content": "ok"}}], "usage": usage}))
    assert (answer.usage.total_tokens, answer.usage.reasoning_tokens) == (109, 62)


async def test_a_responses_logprobs_are_kept_once_and_the_callers_reply_is_left_alone():
    tokens = [{"token": "ok", "logprob": -0.5}]
    reply = {"output": [{"type": "message", "content": [{"type": "output_text", "text": "ok", "logprobs": tokens}]}]}
    async with ferrule.connect(config()) as session:
        assert await openai_responses.results(session, reply) == []
    assert reply["output"][0]["content"][0]["logprobs"] == tokens
    message = ResponsesProvider.parse(reply).message
    assert (message["logprobs"], json.dumps(message).count("-0.5")) == (tokens, 1)
