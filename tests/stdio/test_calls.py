"""Arguments, deadlines, cancellation and turns."""

import asyncio
import enum
import random
from collections import OrderedDict
from types import MappingProxyType

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ferrule
from support import config, puppet

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=12,
)


def cancelled_ids(seen):
    return [m["params"]["requestId"] for m in seen["received"] if m.get("method") == "notifications/cancelled"]


def id_of(seen, tool):
    return next(m["id"] for m in seen["received"] if m.get("params", {}).get("name") == tool)


def test_any_json_value_survives_the_round_trip():
    with ferrule.connect_sync(config(p=puppet())) as session:

        @given(JSON)
        def round_trip(value):
            assert session.call("p__arguments", {"value": value}).structured == {"value": value}

        round_trip()


@pytest.mark.parametrize("arguments", [None, {}])
async def test_absent_arguments_are_sent_as_an_empty_object(session, arguments):
    assert (await session.call("p__arguments", arguments)).structured == {}


async def test_near_json_values_are_sent_as_json(session):
    level = enum.IntEnum("Level", "LOW")
    given = MappingProxyType({"a": (1, 2), "b": OrderedDict({3: level.LOW}), "c": 10**30, "d": "half \ud83d"})
    sent = {"a": [1, 2], "b": {"3": 1}, "c": 10**30, "d": "half \ufffd"}
    assert (await session.call("p__arguments", given)).structured == sent


async def test_what_cannot_be_sent_is_refused_with_the_cause(start):
    session = await start(limits={"max_message_bytes": 10_000})
    loop = {}
    loop["a"] = loop
    cases = [({"a": b""}, "bytes"), ({"a": float("nan")}, "nan"), (loop, "itself"), ([1], "mapping")]
    for arguments, cause in [*cases, ({"a": "x" * 10_000}, "max_message_bytes")]:
        with pytest.raises(ferrule.UsageError, match=cause):
            await session.call("p__arguments", arguments)
    for timeout in (0, -1, float("nan"), "5"):
        with pytest.raises(ferrule.UsageError):
            await session.call("p__echo", timeout=timeout)


async def test_an_unknown_tool_suggests_the_nearest(session):
    with pytest.raises(ferrule.UnknownToolError, match="did you mean p__echo"):
        await session.call("echo")


async def test_replies_out_of_order_reach_their_own_callers(session):
    delays = random.Random(1).choices([0, 0.01, 0.03], k=200)
    calls = [session.call("p__echo", {"text": str(n), "seconds": delay}) for n, delay in enumerate(delays)]
    assert [result.text for result in await asyncio.gather(*calls)] == [str(n) for n in range(200)]


async def test_a_timeout_names_the_setting_and_the_last_progress_and_cancels_upstream(start, about):
    session = await start(keys={"timeout_seconds": 1})
    with pytest.raises(ferrule.CallTimeoutError, match=r"timeout_seconds.*last progress: 3/10 indexing"):
        await session.call("p__hang", {"progress": {"progress": 3, "total": 10, "message": "indexing"}})
    seen = await about(session)
    assert cancelled_ids(seen) == [id_of(seen, "hang")]
    assert (await session.call("p__echo", {"text": "slow", "seconds": 1.1}, timeout=20)).text == "slow"


async def test_a_short_deadline_is_not_held_up_by_a_longer_one(session):
    longer = asyncio.create_task(session.call("p__hang", timeout=1000))
    await asyncio.sleep(0)
    with pytest.raises(ferrule.CallTimeoutError, match="this call's timeout"):
        await session.call("p__hang", timeout=0.05)
    assert longer.cancel()


async def test_an_abandoned_call_is_cancelled_upstream_and_its_late_reply_dropped(session, about):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(session.call("p__echo", {"text": "late", "seconds": 0.1}), 0.01)
    assert (await session.call("p__echo", {"text": "mine", "seconds": 0.2})).text == "mine"
    seen = await about(session)
    assert cancelled_ids(seen) == [id_of(seen, "echo")]


async def test_a_serial_server_gets_one_call_at_a_time(start, about):
    session = await start(keys={"supports_parallel_tool_calls": False})
    first = asyncio.create_task(session.call("p__hang"))
    third = asyncio.create_task(about(session))
    await asyncio.sleep(0)
    with pytest.raises(ferrule.CallTimeoutError, match="never sent"):
        await session.call("p__echo", timeout=0.2)
    assert not third.done()
    first.cancel()
    assert [m["params"]["name"] for m in (await third)["received"] if m["method"] == "tools/call"] == ["hang", "about"]


async def test_the_declared_timeout_starts_with_a_calls_turn(start):
    session = await start(keys={"supports_parallel_tool_calls": False, "timeout_seconds": 1})
    results = await asyncio.gather(*(session.call("p__echo", {"text": "x", "seconds": 0.1}) for _ in range(13)))
    assert [result.text for result in results] == ["x"] * 13


async def test_a_stream_of_quick_calls_starves_no_other_task(session):
    turns = 0

    async def other():
        nonlocal turns
        while True:
            await asyncio.sleep(0)
            turns += 1

    task = asyncio.create_task(other())
    for _ in range(200):
        await session.call("p__echo")
    task.cancel()
    assert turns >= 199
