"""An error's real cause is found, and classed rightly, in each provider's shape and wording."""

import json

import pytest

import ferrule
from agent.model_server import Raw, Say, error, sse
from ferrule import ModelError
from ferrule.agent import (
    BadKeyError,
    ContextFullError,
    ImageRefusedError,
    ModelUnavailableError,
    RateLimitedError,
    ReasoningRefusedError,
    Request,
    TooManyToolsError,
)
from ferrule.agent._apis.failures import Failure, RequestRefusedError, error_for
from ferrule.agent._tool_search import PAIR
from support import config

WITH_ALL = [{"role": "user", "content": "a", "images": [{"url": "https://a"}], "native": {"a": 1}}]


def said(message, **more):
    return {"error": {"message": message, **more}}


def classed(status, body, messages=WITH_ALL):
    body = body.encode() if isinstance(body, str) else json.dumps(body).encode()
    return error_for(Failure(body, status), Request("", messages, PAIR), "there", "KEY")


UPSTREAM = json.dumps(said("prompt is too long: 210000 tokens > 200000 maximum"))
CASES = {
    ContextFullError: [
        (400, said("Provider returned error", metadata={"raw": UPSTREAM})),
        (400, [said("The input token count (1200000) exceeds the maximum number of tokens allowed (1048576).")]),
        (400, {"message": "Input is too long for requested model."}),
        (400, said("This model's maximum prompt length is 131072 but the request contains 140000 tokens.")),
        (400, said("request (3000 tokens) exceeds the available context size (2048 tokens), try increasing it")),
        (429, said("Request too large for gpt-4o on tokens per min (TPM): Limit 30000", code="rate_limit_exceeded")),
        (400, {"error": "Cannot truncate prompt with n_keep (15028) >= n_ctx (7424)"}),
        (400, {"object": "error", "message": "Input prompt (2716 tokens) is too long and exceeds limit of 2048"}),
        (413, "<html><head><title>413 Request Entity Too Large</title></head></html>"),
        (None, said(f"predict request returned 400: {UPSTREAM}")),
    ],
    BadKeyError: [
        (429, said("You have reached your API usage limits", details={"error_code": "enforced_spend_limit_reached"})),
        (400, said("You have reached your specified API usage limits. You will regain access on 2027-02-01.")),
        (400, [said("API key not valid. Please pass a valid API key.", status="INVALID_ARGUMENT")]),
        (429, said("余额不足或无可用资源包,请充值。", code="1113")),
        (None, {"base_resp": {"status_code": 1008, "status_msg": "insufficient balance"}}),
        (403, said("Country, region, or territory not supported")),
    ],
    RateLimitedError: [
        (429, [said("You exceeded your current quota, please check your plan and billing details.", code=429)]),
        (429, said("Allocated quota exceeded, please increase your quota limit.", code="insufficient_quota")),
        (429, {"message": "Too many tokens, please wait before trying again."}),
        (None, {"type": "error", "code": "rate_limit_exceeded", "message": "Slow down"}),
    ],
    TooManyToolsError: [
        (400, said("Invalid 'tools': array too long. Expected an array with maximum length 128")),
        (400, said("'tools' : maximum number of items is 128")),
        (400, said("At most 512 function declarations can be specified.")),
    ],
    ReasoningRefusedError: [
        (400, said("messages.1.content.0: Invalid `signature` in `thinking` block")),
        (400, said("The encrypted content gAAA could not be verified.", code="invalid_encrypted_content")),
    ],
    ImageRefusedError: [(404, said("No endpoints found that support image input"))],
    ModelUnavailableError: [
        (None, {"type": "error", "error": {"type": "timeout_error", "message": "Request timed out"}}),
        (500, said("could not pull the image")),
        (None, said("Upstream went away")),
        (400, said("Tool call validation failed", code="tool_use_failed", failed_generation="context window")),
        (502, "<html><style>p {color: red}</style><p>Bad gateway</p></html>"),
    ],
    RequestRefusedError: [
        (400, said("Invalid 'tools[3].function.description': string too long. Expected maximum length 1024")),
        (422, {"detail": [{"loc": ["body", "seed"], "msg": "Extra inputs", "input": "an image of a context window"}]}),
        (400, said("Invalid schema for function 'fs__read_image'")),
        (403, said("This model requires moderation, and your input was flagged")),
        (400, said("Expected `thinking` or `redacted_thinking`, but found `text`. Start with a thinking block.")),
        (None, said("No such tool_choice", type="invalid_request_error")),
    ],
}


@pytest.mark.parametrize(("kind", "status", "body"), [(kind, *case) for kind in CASES for case in CASES[kind]])
def test_the_class(kind, status, body):
    assert type(classed(status, body)) is kind


def test_the_cause_is_shown_without_its_wrapping():
    assert str(classed(*CASES[ContextFullError][0])).endswith(
        "error: prompt is too long: 210000 tokens > 200000 maximum"
    )
    assert str(classed(*CASES[ModelUnavailableError][-1])) == "there answered 502: Bad gateway"
    assert str(classed(*CASES[RequestRefusedError][1])) == "there answered 422: body.seed: Extra inputs"
    assert classed(429, said("Quota exceeded. Please retry in 12.5s.")).retry_after == 12.5


def test_what_was_not_sent_is_not_blamed():
    assert type(classed(500, said("image input is not supported"), messages=[])) is ModelUnavailableError


async def run(model, *script):
    model.script += script
    async with ferrule.connect(config(), **model.options) as session:
        return await session.run("go", watch=[].append)


async def test_the_endpoint_says_whether_to_retry(model):
    assert (await run(model, error(400, "a blip", {"x-should-retry": "true"}), Say("ok"))).output == "ok"
    for status in (429, 500):
        with pytest.raises(ModelUnavailableError, match="for good"):
            await run(model, error(status, "for good", {"x-should-retry": "false"}))
    assert len(model.requests) == 4


async def test_a_timeout_in_a_stream_is_retried_and_a_refusal_is_not(model):
    timeout = sse({"type": "error", "error": {"type": "timeout_error", "message": "timed out"}})
    assert (await run(model, timeout, Say("ok"))).output == "ok"
    with pytest.raises(ModelError, match="no good") as caught:
        await run(model, sse({"type": "error", "code": "invalid_prompt", "message": "no good"}))
    assert type(caught.value) is ModelError


@pytest.mark.parametrize("model", ["openai-responses"], indirect=True)
async def test_the_endings_of_a_response(model):
    failed = {"status": "failed", "output": [], "error": {"code": "server_error", "message": "oops"}}
    refusal = {"output": [{"type": "message", "content": [{"type": "refusal", "refusal": "Not that."}]}]}
    answer = await run(model, sse({"type": "response.failed", "response": failed}), Raw(200, failed), Raw(200, refusal))
    assert (answer.finish, answer.output) == ("refusal", "Not that.")
    stopped = {"status": "incomplete", "incomplete_details": {"reason": "max_messages"}, "output": []}
    assert (await run(model, Raw(200, stopped))).finish == "max_messages"
