"""However a server cuts its calls up, no tool runs with arguments that the model did not mean."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ferrule
from agent.model_server import Say, sse
from ferrule.agent import ModelUnavailableError
from ferrule.agent._apis.chat_stream import StreamedCalls
from support import config

A, B = '{"a": 1}', '{"b": 2}'


def assembled(*fragments, cut=False):
    """A fragment is its index, id, name and arguments."""
    calls = StreamedCalls()
    for index, call_id, name, arguments in fragments:
        calls.add({"index": index, "id": call_id, "function": {"name": name, "arguments": arguments}})
    return [(call["function"]["name"], call["function"]["arguments"]) for call in calls.whole(cut=cut)]


ONE_CALL = {
    "under a later index": [(0, "c", "f", ""), (1, None, None, A)],
    "each piece under a new index": [(0, "c", "f", ""), (1, None, None, A[:3]), (2, None, None, A[3:])],
    "a new index with the id": [(0, "c", "f", ""), (1, "c", None, A)],
    "a new index with the id and the name": [(0, "c", "f", ""), (1, "c", "f", A)],
    "a new id for each piece": [(0, "c", "f", ""), (0, "d", None, A[:3]), (0, "e", "", A[3:])],
    "cumulative": [(0, "c", "f", A[:3]), (0, None, None, A[:6]), (0, None, None, A)],
    "repeated whole at the end": [(0, "c", "f", A[:3]), (0, None, None, A[3:]), (0, "c", "f", A)],
    "sent twice": [(0, "c", "f", A), (1, "c", "f", A)],
    "a placeholder first": [(0, "c", "f", "{}"), (0, None, None, A)],
    "a placeholder last": [(0, "c", "f", A), (0, None, None, "{}")],
    "an empty fragment after it": [(0, "c", "f", A), (1, None, None, ""), (2, "d", "", "")],
    "the name last": [(0, "c", None, A), (0, None, "f", None)],
    "counted from 1": [(1, "c", "f", ""), (0, None, None, A)],
}
TWO_CALLS = {
    "interleaved": [(0, "c", "f", ""), (1, "d", "g", ""), (1, None, None, B), (0, None, None, A)],
    "one index": [(0, "c", "f", A), (0, "d", "g", ""), (0, None, None, B)],
    "one id": [(0, "c", "f", A), (1, "c", "g", B)],
    "no index and no id": [(None, "", "f", A), (None, "", "g", B)],
    "each under a later index": [(0, "c", "f", ""), (1, None, None, A), (2, "d", "g", ""), (3, None, None, B)],
}


@pytest.mark.parametrize("fragments", ONE_CALL.values(), ids=ONE_CALL)
def test_one_call(fragments):
    assert assembled(*fragments) == [("f", A)]


@pytest.mark.parametrize("fragments", TWO_CALLS.values(), ids=TWO_CALLS)
def test_two_calls(fragments):
    assert assembled(*fragments) == [("f", A), ("g", B)]


def test_two_calls_of_one_tool_with_nothing_to_tell_them_apart():
    assert assembled((0, "", "f", A), (0, "", "f", B)) == [("f", A), ("f", B)]


def test_two_calls_of_one_tool_under_one_id():
    fragments = (0, "c", "f", ""), (1, "c", "f", ""), (0, None, None, A), (1, None, None, B)
    assert assembled(*fragments) == [("f", A), ("f", B)]


USE = {"type": "content_block_start", "index": 0, "content_block": {"type": "tool_use", "id": "c", "name": "f"}}
ITEM = {"output_index": 0, "item": {"type": "function_call", "id": "fc", "call_id": "c", "name": "f", "arguments": ""}}
REPEATS = {
    "anthropic": [USE, USE, {"index": 0, "delta": {"partial_json": A}}, {"delta": {"stop_reason": "tool_use"}}],
    "openai-responses": [
        {"type": "response.function_call_arguments.delta", "item_id": "fc", "delta": A},
        *[ITEM | {"type": "response.output_item.done"}] * 2,
        {"type": "response.completed", "response": {"output": []}},
    ],
}


async def calls_made(model, reply):
    made = []

    def f(a: int = 0) -> None:
        made.append(a)

    model.script += [reply, Say("ok")]
    async with ferrule.connect(config(), tools=[f], **model.options) as session:
        await session.run("go", watch=[].append)
    return made


@pytest.mark.parametrize("model", REPEATS, indirect=True)
async def test_an_event_that_is_repeated_makes_no_further_call(model):
    model.strict = False
    assert await calls_made(model, sse(*REPEATS[model.api])) == [1]


async def test_the_last_call_of_a_reply_that_was_cut_off_does_not_run(model):
    assert await calls_made(model, Say(calls=[("f", {"a": 1}), ("f", {})], cut=True)) == [1]


async def test_a_stream_that_ends_after_a_name_makes_no_call(local_model):
    reply = sse({"choices": [{"delta": {"tool_calls": [{"index": 0, "id": "c", "function": {"name": "f"}}]}}]})
    reply.body += "data: [DONE]\n\n"
    assert await calls_made(local_model, reply) == []


def test_a_name_in_pieces_is_not_taken_for_its_start():
    assert assembled((0, "c", "delete", ""), (0, None, "_draft", ""), (0, None, None, A)) == [("delete_draft", A)]


def test_arguments_that_could_be_either_calls_fail_the_reply():
    with pytest.raises(ModelUnavailableError, match="no one call"):
        assembled((0, "c", "f", ""), (1, "d", "g", ""), (2, None, None, A))


def test_nested_arguments_that_were_cut_off_are_not_read_as_cumulative():
    assert assembled((0, "c", "f", '{"a":'), (0, None, None, '{"a":1}'), cut=True) == [("f", '{"a":{"a":1}')]


KEYS = st.sampled_from(["a", "{}", "}"])
OBJECTS = st.dictionaries(KEYS, st.recursive(KEYS, lambda inner: st.dictionaries(KEYS, inner), max_leaves=4))


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.lists(OBJECTS, min_size=1, max_size=3), st.data(), st.booleans(), st.booleans())
def test_any_cut_gives_the_same_calls(calls, data, repeats_name, is_cumulative):
    fragments = []
    for index, text in enumerate(map(json.dumps, calls)):
        ends = sorted({*data.draw(st.lists(st.integers(0, len(text)), max_size=5)), len(text)})
        for start, end in zip([None, *ends], ends, strict=False):
            head = (f"c{index}", "f") if repeats_name or start is None else (None, None)
            fragments.append((index, *head, text[None if is_cumulative else start : end]))
    assert [json.loads(arguments) for _, arguments in assembled(*fragments)] == calls
