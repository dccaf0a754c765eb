import asyncio
import sys
import threading
from datetime import date
from functools import partial
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

import ferrule
from ferrule._core import add_secret
from support import config, governed


class Point(BaseModel):
    x: int
    y: int = 0


def move(point: Point, /, by: Annotated[int, Field(ge=1, description="Steps.")], axis: Literal["x", "y"] = "x"):
    """Move a point."""
    return point.model_copy(update={axis: getattr(point, axis) + by})


def offering(*functions, **options):
    return ferrule.connect(config(), tools=functions, **options)


async def test_hints_give_the_schema_and_build_the_arguments():
    async with offering(move) as session:
        (tool,) = session.tools
        result = await session.call("move", {"point": {"x": 1}, "by": 2})
    assert (tool.kind, tool.description, tool.input_schema["required"]) == ("python", "Move a point.", ["point", "by"])
    assert tool.input_schema["properties"]["by"] == {"type": "integer", "minimum": 1, "description": "Steps."}
    assert (result.text, result.structured) == ('{"x":3,"y":0}', {"x": 3, "y": 0})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"by": 1}, "point: Field required"),
        ({"point": {"x": "one"}, "by": 1}, "point.x: Input should be a valid integer"),
        ({"point": {"x": 1}, "by": 0}, "by: Input should be greater"),
        ({"point": {"x": 1}, "by": 1, "speed": 1}, "speed: Extra inputs"),
    ],
)
async def test_invalid_arguments_are_a_failed_result(arguments, cause):
    async with offering(move) as session:
        result = await session.call("move", arguments)
    assert result.is_error and cause in result.text


async def test_any_parameter_name_and_any_kind_of_callable():
    def odd(schema: str, _id: int = Field(default=4), model_config: int = 5, *rest, **more):
        return [schema, _id, model_config, more]

    def query(table: str, tenant: str):
        return f"{tenant}.{table}"

    class Clock:
        async def __call__(self, day: date):
            return day

    async with offering(odd, partial(query, tenant="ours"), Clock()) as session:
        assert (await session.call("odd", {"schema": "s", "z": 1})).structured == ["s", 4, 5, {"z": 1}]
        assert (await session.call("odd", {"model_config": 6, "schema": "s"})).structured == ["s", 4, 6, {}]
        assert (await session.call("query", {"table": "t"})).text == "ours.t"
        assert (await session.call("query", {"table": "t", "tenant": "theirs"})).is_error
        assert (await session.call("Clock", {"day": "2024-02-29"})).text == "2024-02-29"


@pytest.mark.parametrize(("value", "text"), [(None, "{}"), ("", "{}"), (0, "0"), (False, "false"), (["é"], '["é"]')])
async def test_values_as_text(value, text):
    def give():
        return value

    async with offering(give) as session:
        assert (await session.call("give")).text == text


@pytest.mark.parametrize("error", [ValueError, TimeoutError, SystemExit])
async def test_an_exception_is_a_failed_result_without_secrets(error):
    add_secret("python-tool-secret")

    def blocking():
        raise error("no python-tool-secret")

    async def awaiting():
        blocking()

    async with offering(blocking, awaiting) as session:
        for name in ("blocking", "awaiting"):
            result = await session.call(name, timeout=30)
            assert result.is_error and result.text.startswith(f"{error.__name__}: no ")
            assert "python-tool-secret" not in result.text


async def test_a_value_that_is_not_json_is_a_failed_result():
    def give():
        return sys.stdin.buffer.fileno

    def stop():
        raise StopIteration

    async with offering(give, stop) as session:
        assert (await session.call("give")).is_error
        assert (await session.call("stop")).text == "StopIteration"


async def test_sync_functions_run_off_the_loop_and_async_ones_on_it():
    loop, meeting = asyncio.get_running_loop(), threading.Barrier(40)

    def meet():
        return meeting.wait(20)

    async def here():
        return asyncio.get_running_loop() is loop

    async with offering(meet, here) as session:
        results = await asyncio.gather(*(session.call("meet") for _ in range(40)))
        assert sorted(result.structured for result in results) == list(range(40))
        assert (await session.call("here")).structured is True


async def test_timeouts_hold():
    release, cancelled = threading.Event(), []

    def stuck():
        release.wait()

    async def waiting():
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.append(True)

    async with offering(stuck, waiting) as session:
        for name in ("stuck", "waiting"):
            with pytest.raises(ferrule.CallTimeoutError, match=name):
                await session.call(name, timeout=0.05)
    release.set()
    assert cancelled


async def test_a_generator_runs_off_the_loop_and_under_the_deadline():
    release = threading.Event()

    def lines():
        yield release.wait(5)

    async with offering(lines) as session:
        with pytest.raises(ferrule.CallTimeoutError):
            await session.call("lines", timeout=0.05)
        release.set()
        assert (await session.call("lines")).structured == [True]


async def test_a_cancellation_within_a_function_fails_only_its_call():
    async def fetch():
        helper = asyncio.ensure_future(asyncio.Event().wait())
        helper.cancel()
        await helper

    def fetch_sync():
        asyncio.run(fetch())

    async with offering(fetch, fetch_sync) as session:
        for name in ("fetch", "fetch_sync"):
            result = await session.call(name)
            assert (result.is_error, result.text) == (True, "CancelledError")


async def test_threads_are_reused_and_no_call_waits_for_one():
    barrier, threads = threading.Barrier(50), set()

    def meet():
        threads.add(threading.current_thread())
        return barrier.wait(10)

    async with offering(meet) as session:
        for _ in range(2):
            results = await asyncio.gather(*(session.call("meet") for _ in range(50)))
            assert {result.structured for result in results} == set(range(50))
    assert len(threads) < 100


def test_from_a_blocking_session():
    async def double(n: int):
        await asyncio.sleep(0)
        return 2 * n

    with ferrule.connect_sync(config(), tools=[move, double]) as session:
        assert session.call("double", {"n": 4}).text == "8"
        assert session.call("move", {"point": {"x": 0}, "by": 1, "axis": "y"}).structured == {"x": 0, "y": 1}


async def test_no_grant_is_needed_but_an_approval_block_binds(tmp_path):
    def wipe():
        raise AssertionError

    agent = governed(tmp_path, grants=(), manifest={"approval": {"tools": {"wipe": "deny"}}})
    async with ferrule.connect(agent, tools=[move, wipe]) as session:
        assert not (await session.call("move", {"point": {"x": 0}, "by": 1})).is_error
        with pytest.raises(ferrule.DeniedError):
            await session.call("wipe")


def unschematic(lock: threading.Event):
    pass


@pytest.mark.parametrize(("function", "cause"), [(lambda: 1, "a name"), ("move", "not str"), (unschematic, "Event")])
def test_what_cannot_be_a_tool_is_refused(function, cause):
    with pytest.raises(ferrule.UsageError, match=cause):
        offering(function)


async def test_two_functions_of_one_name_clash():
    with pytest.raises(ferrule.DeclarationError, match="both offer the tool move"):
        await offering(move, move)
