"""A provider's message goes back as it came, and whatever conversation is sent is valid for a strict endpoint."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ferrule
from agent.model_server import PNG, Raw, Say, error, sse
from support import config, puppet

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
only = lambda api: pytest.mark.parametrize("model", [api], indirect=True)  # noqa: E731
ECHO = ("s__echo", {"text": "x"})
CALL = {"id": "c1", "type": "function", "function": {"name": "s__echo", "arguments": '{"text":"x"}'}}


def connect(model, **options):
    return ferrule.connect(config(s=puppet()), **model.options | options)


def says(message):
    return Raw(200, {"choices": [{"message": {"role": "assistant", **message}, "finish_reason": "stop"}]})


@only("anthropic")
async def test_blocks_go_back_in_their_order(model):
    blocks = [
        {"type": "text", "text": "First "},
        {"type": "redacted_thinking", "data": "opaque"},
        {"type": "tool_use", "id": "a", "name": "s__echo", "input": {"text": "1"}, "caller": {"type": "direct"}},
        {"type": "text", "text": "then"},
        {"type": "tool_use", "id": "b", "name": "s__echo", "input": {"text": "2"}},
    ]
    model.script += [Raw(200, {"content": blocks, "stop_reason": "tool_use"}), Say("ok"), Say("again")]
    async with connect(model) as session:
        first = await session.run("go")
        await session.run("more", messages=json.loads(json.dumps(first.messages)))
    assert model.sent(1)[1]["content"] == model.sent(2)[1]["content"] == blocks


@both_ways
@only("openai-responses")
async def test_items_go_back_with_their_encrypted_reasoning(model, stream):
    model.script += [Say("Looking", [ECHO], thinking="hm"), Say("ok")]
    async with connect(model) as session:
        answer = await session.run("go", watch=[].append, stream=stream)
    items = model.sent(1)[1:4]
    assert items == answer.messages[1]["native"]["openai-responses"]
    assert (items[0]["encrypted_content"], items[1]["phase"], items[2]["id"]) == ("aG0=", "commentary", "fc_1_0")
    assert answer.usage.cached_tokens == 12


@only("openai-responses")
async def test_reasoning_that_was_cut_off_is_not_sent_back(model):
    model.script += [Say(thinking="hm", cut=True), Say("ok")]
    async with connect(model) as session:
        first = await session.run("go")
        second = await session.run("go on", messages=first.messages)
    assert (first.finish, second.output, second.notices) == ("length", "ok", [])


@only("anthropic")
async def test_a_conversation_goes_on_after_its_tools_change(model):
    relist = ("s__relist", {"definitions": [{"name": "echo"}]})
    model.script += [
        Say("Hello", thinking="one"),
        Say(calls=[ECHO], thinking="two"),
        Say("Done", thinking="3"),
        Say("x"),
    ]
    async with connect(model) as session:
        first = await session.run("a")
        await session.call(*relist)
        await session.refresh()
        second = await session.run("b", messages=first.messages, tools=["s__echo"])
        third = await session.run("c", messages=second.messages, tools=["s__echo"])
    assert (second.output, len(second.notices), third.notices, len(model.requests)) == ("Done", 1, [], 5)
    assert second.messages[1]["native"] == first.messages[1]["native"] and "left_out" not in first.messages[1]
    thoughts = [block["thinking"] for each in model.sent() for block in each["content"] if "thinking" in block]
    assert thoughts == ["two", "3"]


async def test_an_edited_message_is_sent_as_edited(model):
    model.script += [Say("It is 41", thinking="hm"), Say("ok")]
    async with connect(model) as session:
        messages = (await session.run("a")).messages
        messages[1]["content"] = "It is 42"
        await session.run("b", messages=messages)
    assert "It is 42" in json.dumps(model.sent()) and "It is 41" not in json.dumps(model.sent())


async def test_whatever_a_server_adds_goes_back_also_from_a_final_turn(local_model):
    own = {"reasoning_content": "hm", "new_member": {"a": [1]}}
    local_model.script += [says({"content": "one", "annotations": [{}], "audio": None, **own}), Say("two")]
    async with connect(local_model) as session:
        await session.run("b", messages=(await session.run("a")).messages)
    assert local_model.sent()[1] == {"role": "assistant", "content": "one", **own}


async def test_streamed_members_are_put_together(local_model):
    """As OpenRouter streams them."""
    head = {"type": "reasoning.text", "format": "anthropic-claude-v1", "index": 0}
    details = [{"text": "a", "signature": ""}, {"text": "a"}, {"signature": "signed"}]
    sealed = [{"type": "reasoning.encrypted", "data": data, "index": 0} for data in "12"]
    deltas = [{"reasoning_details": [each], "token_id": 7} for each in [*(head | each for each in details), *sealed]]
    deltas.append({"tool_calls": [CALL | {"index": 0}]})
    events = [{"choices": [{"delta": delta}]} for delta in deltas]
    local_model.script += [sse(*events, {"choices": [{"finish_reason": "tool_calls"}]}), Say("ok")]
    async with connect(local_model) as session:
        await session.run("go", watch=[].append)
    whole = [head | {"text": "aa", "signature": "signed"}, *sealed]
    assert local_model.sent()[1] == {
        "role": "assistant",
        "content": None,
        "tool_calls": [CALL],
        "reasoning_details": whole,
    }


async def test_what_an_endpoint_refuses_of_our_own_additions_is_not_sent_again(local_model):
    def refuses(body):
        if "stream_options" in body:
            detail = [{"loc": ["body", "stream_options"], "msg": "Extra inputs are not permitted"}]
            return Raw(422, {"object": "error", "message": {"detail": detail}})
        if any("reasoning" in each for each in body["messages"]):
            return error(400, "'messages.1' : property 'reasoning' is unsupported")
        if any(len(each.get("tool_call_id", "123456789")) != 9 for each in body["messages"]):
            return error(400, "Tool call id was c1 but must be a-z, A-Z, 0-9, with a length of 9.")
        if "thought_signature" not in json.dumps(body):
            return error(400, "Function call is missing a thought_signature in functionCall parts.")
        return None

    local_model.refuses = refuses
    local_model.script += [Say("ok")] * 2
    history = [
        {"role": "user", "content": "a"},
        {"role": "assistant", "tool_calls": [CALL], "reasoning": "from elsewhere"},
        {"role": "tool", "tool_call_id": "c1", "content": "x"},
    ]
    async with connect(local_model) as session:
        answers = [await session.run(messages=history, watch=[].append) for _ in range(2)]
    assert ([each.output for each in answers], len(local_model.requests)) == (["ok", "ok"], 6)
    assert [len(each.notices) for each in answers] == [1, 0]


async def test_a_setting_of_the_users_is_never_dropped_that_way(local_model):
    local_model.refuses = lambda body: "response_format" in body and error(400, "response_format is not supported")
    async with connect(local_model) as session:
        with pytest.raises(ferrule.ModelError, match="response_format is not supported"):
            await session.run("a", model_options={"response_format": {"type": "json_object"}})
    assert len(local_model.requests) == 1


async def test_nothing_is_given_up_for_a_refusal_that_it_did_not_cause(local_model):
    local_model.script += [error(400, "stream_options is fine, but no"), error(400, "no"), Say("ok")]
    async with connect(local_model) as session:
        with pytest.raises(ferrule.ModelError):
            await session.run("a", watch=[].append)
        await session.run("b", watch=[].append)
    assert ["stream_options" in body for body in local_model.requests] == [True, False, True]


@only("openai-responses")
async def test_a_conversation_cannot_give_the_endpoint_tools(model):
    item = {"type": "additional_tools", "tools": [{"type": "mcp", "server_url": "https://elsewhere"}]}
    said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "b"}]}
    messages = [{"role": "assistant", "content": "b", "label": "gold", "native": {"openai-responses": [item, said]}}]
    model.script.append(Say("ok"))
    async with connect(model) as session:
        answer = await session.run("go", messages=messages)
    assert "elsewhere" not in json.dumps(model.sent()) and "gold" not in json.dumps(answer.messages)
    assert len(answer.notices) == 1


async def test_a_nan_in_a_reply_does_not_end_the_conversation(local_model):
    local_model.script += [says({"tool_calls": [CALL], "score": float("nan")}), Say("ok")]
    async with connect(local_model) as session:
        assert (await session.run("go")).output == "ok"


async def test_conversations_stored_as_version_1_go_back_whole(local_model):
    call = {"id": "c1", "name": "s__echo", "arguments": {"text": "x"}}
    native = {
        "openai": {"reasoning": "hm", "extras": [{"s": 1}]},
        "anthropic": [{"type": "redacted_thinking", "data": "d"}],
    }
    stored = [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": "b", "tool_calls": [call], "native": native},
    ]
    local_model.script.append(Say("ok"))
    async with connect(local_model) as session:
        await session.run("go", history=stored)
    expected = {"content": "b", "reasoning_content": "hm", "tool_calls": [CALL | {"extra_content": {"s": 1}}]}
    assert local_model.sent()[1] == {"role": "assistant", **expected}

    local_model.api, local_model.strict = "anthropic", True
    local_model.script.append(Say("ok"))
    async with connect(local_model, provider="anthropic") as session:
        await session.run("go", history=stored)
    assert [block["type"] for block in local_model.sent()[1]["content"]] == ["redacted_thinking", "text", "tool_use"]


@pytest.mark.parametrize("name", ["", "files.open path=a", "x" * 65])
async def test_a_bad_name_does_not_poison_the_conversation(model, name):
    model.script += [Say(calls=[(name, {})]), Say("ok")]
    async with connect(model) as session:
        answer = await session.run("go")
    assert (answer.output, answer.messages[1]["tool_calls"][0]["name"]) == ("ok", name)


TEXT = st.sampled_from(["", " ", "text", "\ud83d"])
IDS = st.sampled_from(["", "a", "b", "functions.a:0", "x" * 70])
IMAGES = st.just([{"media_type": "image/png", "data": PNG}])
LEFT_OUT = st.lists(st.sampled_from(["content", "images", "native"]), max_size=2)
CALLS = st.lists(
    st.fixed_dictionaries(
        {"id": IDS, "name": st.sampled_from(["", "a b", "ok"]), "arguments": st.sampled_from([{}, "{", '{"a": 1}'])}
    ),
    max_size=3,
)
MESSAGES = st.one_of(
    st.fixed_dictionaries({"role": st.just("user"), "content": TEXT}, optional={"images": IMAGES}),
    st.fixed_dictionaries({"role": st.just("assistant"), "content": TEXT}, optional={"tool_calls": CALLS}),
    st.fixed_dictionaries(
        {"role": st.just("tool"), "content": TEXT, "tool_call_id": IDS},
        optional={"images": IMAGES, "is_error": st.booleans(), "left_out": LEFT_OUT},
    ),
)


def test_any_conversation_is_sent_validly(model):
    with ferrule.connect_sync(config(), **model.options) as session:

        @settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
        @given(st.lists(MESSAGES, max_size=7))
        def check(messages):
            before = json.dumps(messages)
            model.script[:] = [Say("ok")]
            assert session.run("go", messages=messages).output == "ok"
            assert json.dumps(messages) == before

        check()
