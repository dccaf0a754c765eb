"""An answer that is not whole never passes for one."""

import json

import pytest

import ferrule
from agent.model_server import Raw, Say, sse
from ferrule.agent import ModelUnavailableError
from support import config


def says(content, reason, tokens=0, **more):
    choice = {"message": {"role": "assistant", "content": content}, "finish_reason": reason, **more}
    return Raw(200, {"choices": [choice], "usage": {"prompt_tokens": tokens}})


async def run(model, *script, limits=None, **options):
    model.script += script
    async with ferrule.connect(config(), limits=limits, **model.options) as session:
        return await session.run("go", **options)


FAILED = [
    says("The total is", "error", 9, error={"code": 502, "message": "upstream went away"}),
    says("The total is", "network_error", 9),
    says(None, "stop"),
    sse({"choices": [{"delta": {"content": "The total is"}}]}, {"choices": [{"delta": {}, "finish_reason": "error"}]}),
]


@pytest.mark.parametrize("reply", FAILED)
async def test_a_failed_generation_is_tried_again_and_then_an_error(local_model, reply):
    assert (await run(local_model, reply, Say("42"), watch=lambda event: None)).output == "42"
    with pytest.raises(ModelUnavailableError, match="failed in the middle"):
        await run(local_model, *[reply] * 4, watch=lambda event: None)


@pytest.mark.parametrize(
    ("reply", "finish"), [(says("", "stop", 9), "empty"), (says("a a a", "repetition"), "repetition")]
)
async def test_any_other_ending_keeps_its_name(local_model, reply, finish):
    assert (await run(local_model, reply)).finish == finish


@pytest.mark.parametrize("model", ["anthropic"], indirect=True)
async def test_a_refusal_keeps_its_explanation(model):
    from anthropic.types import Message

    reply = {"id": "m", "type": "message", "role": "assistant", "model": "m", "content": [], "stop_reason": "refusal"}
    reply |= {"stop_details": {"type": "refusal", "explanation": "Not that."}}
    reply |= {"usage": {"input_tokens": 1, "output_tokens": 0}}
    assert Message.model_validate_json(json.dumps(reply)).stop_details.explanation == "Not that."
    answer = await run(model, Raw(200, reply))
    assert (answer.finish, answer.output) == ("refusal", "Not that.")


async def test_a_streamed_reply_has_a_limit(local_model):
    endless = sse(*[{"choices": [{"delta": {"content": "x" * 100}}]}] * 100)
    with pytest.raises(ferrule.ModelError, match="max_message_bytes"):
        await run(local_model, endless, limits={"max_message_bytes": 5000}, watch=lambda event: None)
