import asyncio
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
import uvloop

import ferrule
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
