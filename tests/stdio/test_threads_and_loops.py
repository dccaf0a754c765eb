import asyncio
import contextvars
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
import uvloop

import ferrule
from ferrule._session.sync import as_async
from support import config, governed, puppet


class LoopWithoutReaders(asyncio.SelectorEventLoop):
    """As the default loop on Windows is."""

    def add_reader(self, *args):
        raise NotImplementedError


LOOPS = [asyncio.new_event_loop, uvloop.new_event_loop, LoopWithoutReaders]


def run(work, loop_factory=None):
    with asyncio.Runner(loop_factory=loop_factory) as runner:
        return runner.run(work)


async def echoes(session, label):
    texts = [f"{label}-{n}" for n in range(50)]
    results = await asyncio.gather(*(session.call("p__echo", {"text": text}) for text in texts))
    return [result.text for result in results] == texts


@pytest.mark.parametrize("loop_factory", LOOPS)
def test_each_kind_of_loop(loop_factory):
    async def main():
        async with ferrule.connect(config(p=puppet())) as session:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(session.call("p__hang"), 0.01)
            return await echoes(session, "x")

    assert run(main(), loop_factory)


def test_a_session_outlives_the_loop_that_opened_it_and_serves_many_at_once():
    session = run(ferrule.connect(config(p=puppet())).__aenter__())
    with pytest.raises(ferrule.ServerLostError):
        run(session.call("p__crash"))
    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(lambda n: run(echoes(session, n), LOOPS[n % 3]), range(6)))
    run(session.close())


def test_the_sync_session_is_thread_safe():
    with ferrule.connect_sync(config(p=puppet())) as session, ThreadPoolExecutor(8) as pool:
        texts = list(map(str, range(400)))
        assert list(pool.map(lambda text: session.call("p__echo", {"text": text}).text, texts)) == texts


async def test_the_sync_session_works_inside_a_running_loop_and_asks_in_the_calling_thread(tmp_path):
    threads = []

    def approve(request):
        threads.append(threading.current_thread())
        return True

    with ferrule.connect_sync(governed(tmp_path, p=puppet()), approve=approve) as session:
        assert session.call("p__echo", {"text": "hi"}).text == "hi"
    assert threads == [threading.current_thread()] * 2


async def test_an_async_approver_runs_on_the_callers_loop(tmp_path):
    loops = []

    async def approve(request):
        loops.append(asyncio.get_running_loop())
        return True

    async with ferrule.connect(governed(tmp_path, p=puppet()), approve=approve) as session:
        await session.call("p__echo")
    assert loops == [asyncio.get_running_loop()] * 2


async def test_a_task_resumes_in_its_own_context(session):
    variable = contextvars.ContextVar("variable")

    async def call(n):
        variable.set(n)
        await session.call("p__echo")
        return variable.get()

    assert await asyncio.gather(*map(call, range(5))) == list(range(5))


async def test_anyio_cancel_scopes_cancel_calls(session):
    with anyio.move_on_after(0.01) as scope:
        await session.call("p__hang")
    assert scope.cancelled_caught


async def test_one_host_serves_separate_sessions(about):
    host = ferrule.Host()
    async with host.session(config(p=puppet())) as one, host.session(config(p=puppet())) as other:
        assert (await about(one))["pid"] != (await about(other))["pid"]


def test_loops_closed_in_mid_call_leave_nothing_behind():
    def abandon(session):
        loop = asyncio.new_event_loop()
        loop.set_exception_handler(lambda *_: None)
        task = loop.create_task(as_async(session).call("p__hang"))
        loop.run_until_complete(asyncio.sleep(0))
        loop.close()
        return weakref.ref(task)

    with ferrule.connect_sync(config(p=puppet())) as session:
        tasks = [abandon(session) for _ in range(20)]
    # Closed loops are noticed when the next one is first used.
    run(run_one_call())
    gc.collect()
    assert not any(task() for task in tasks)


async def run_one_call():
    async with ferrule.connect(config(p=puppet())) as session:
        await session.call("p__echo")


async def test_every_task_that_awaits_an_opening_session_gets_its_tools():
    session = ferrule.connect(config(p=puppet()))

    async def use():
        return len((await session).tools)

    assert all(await asyncio.gather(use(), use()))
    await session.close()


async def test_an_unopened_session_and_a_disabled_server_say_so():
    session = ferrule.connect(config(p=puppet(disabled=True)))
    with pytest.raises(ferrule.UsageError, match="not open"):
        len(session.tools)
    with pytest.raises(ferrule.UsageError, match="not open"):
        await session.call("p__echo")
    async with session:
        with pytest.raises(ferrule.UnknownToolError, match="disabled"):
            await session.call("p__echo")


def test_tools_must_be_a_list():
    with pytest.raises(ferrule.UsageError, match="list of functions"):
        ferrule.Host(tools=print)


HALFWAY = {"progress": {"progress": 1, "total": 2}}


def test_a_blocking_calls_progress_comes_in_its_own_thread():
    def stop(progress):
        raise LookupError(progress.total, threading.current_thread())

    with ferrule.connect_sync(config(p=puppet())) as session, pytest.raises(LookupError) as caught:
        session.call("p__hang", HALFWAY, on_progress=stop)
    assert caught.value.args == (2, threading.current_thread())


async def test_an_async_progress_callback_is_run(session):
    reports = asyncio.Queue()
    call = asyncio.create_task(session.call("p__hang", HALFWAY, on_progress=reports.put))
    assert await reports.get() == ferrule.Progress(1, 2)
    call.cancel()
