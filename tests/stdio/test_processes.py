"""Servers die, restart and close; none outlives its host."""

import asyncio
import gc
import os
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest

import ferrule
from support import alive, backend, config, puppet, until, wait_until


def host(body, *flags, **options):
    """Another Python process with `session` open on a puppet, running `body`."""
    script = (
        f"import ferrule, os, sys, time\nsource = {config(p=puppet(*flags))!r}\n"
        f"session = ferrule.connect_sync(source)\npid = session.call('p__about').structured['pid']\n"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", script + textwrap.dedent(body)], text=True, **pipes, **options)


async def test_a_crash_fails_every_call_at_once_and_replays_none(session, about, tmp_path):
    before = (await about(session))["pid"]
    crash = session.call("p__crash", {"mark": str(tmp_path / "ran"), "last_words": "out of memory"})
    for error in await asyncio.gather(session.call("p__hang"), crash, return_exceptions=True):
        assert isinstance(error, ferrule.ServerLostError)
        assert (error.server, error.exit_status, error.stderr, error.may_have_run) == ("p", 3, "out of memory", True)
        assert "outcome is unknown" in str(error)
    after = await asyncio.gather(*(about(session) for _ in range(10)))
    assert len({seen["pid"] for seen in after} - {before}) == 1
    assert (tmp_path / "ran").read_text() == "ran\n"


async def test_a_reply_written_just_before_the_exit_is_delivered(session):
    assert (await session.call("p__crash", {"answer_first": True})).text == "bye"


async def test_a_server_killed_while_idle_is_restarted_by_the_next_call(session, about):
    pid = (await about(session))["pid"]
    os.kill(pid, signal.SIGKILL)
    await until(lambda: not alive(pid))
    assert (await about(session))["pid"] != pid


async def test_a_crash_is_noticed_though_a_grandchild_holds_the_pipes(session):
    grandchild = int((await session.call("p__grandchild")).text)
    with pytest.raises(ferrule.ServerLostError):
        await session.call("p__crash")
    await until(lambda: not alive(grandchild))


async def test_a_server_that_closes_its_stdout_is_lost_and_replaced(session, about):
    pid = (await about(session))["pid"]
    with pytest.raises(ferrule.ServerLostError, match="closed its stdout"):
        await session.call("p__close", {"descriptor": 1})
    assert (await about(session))["pid"] != pid
    assert not alive(pid)


async def test_a_calls_own_timeout_covers_a_restart_that_hangs(start, tmp_path):
    (tmp_path / "go").touch()
    session = await start(f"--wait-for={tmp_path / 'go'}")
    (tmp_path / "go").unlink()
    with pytest.raises(ferrule.ServerLostError):
        await session.call("p__crash")
    with pytest.raises(ferrule.CallTimeoutError, match="restart"):
        await session.call("p__echo", timeout=0.2)
    (tmp_path / "go").touch()
    assert (await session.call("p__echo", {"text": "back"})).text == "back"


async def test_restarts_back_off(session, monkeypatch):
    pauses, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: pauses.append(seconds) or sleep(0))
    for _ in range(5):
        with pytest.raises(ferrule.ServerLostError):
            await session.call("p__crash")
    assert pauses == [0, 0.1, 0.2, 0.4]


async def test_close_ends_a_stubborn_server_its_grandchild_and_its_calls(start, about):
    session = await start("--stubborn")
    pids = [(await about(session))["pid"], int((await session.call("p__grandchild")).text)]
    call = asyncio.create_task(session.call("p__hang"))
    await asyncio.gather(*(asyncio.create_task(session.close()) for _ in range(3)))
    await until(lambda: not any(map(alive, pids)))
    with pytest.raises(ferrule.ServerLostError, match="closed"):
        await call
    with pytest.raises(ferrule.UsageError, match="closed"):
        await session.call("p__echo")


async def test_cancelling_the_opening_leaves_no_process(tmp_path):
    mark = tmp_path / "starts"
    opening = asyncio.ensure_future(ferrule.connect(config(p=puppet(f"--mark={mark}", "--slow=60"))))
    pid = int(await until(lambda: mark.exists() and mark.read_text()))
    opening.cancel()
    with pytest.raises(asyncio.CancelledError):
        await opening
    assert not alive(pid)


async def test_sessions_and_restarts_leave_no_descriptor():
    async def cycle():
        async with ferrule.connect(config(p=puppet())) as session:
            with pytest.raises(ferrule.ServerLostError):
                await session.call("p__crash")
            await session.call("p__echo")

    await cycle()
    gc.collect()
    before = psutil.Process().num_fds()
    for _ in range(5):
        await cycle()
    assert psutil.Process().num_fds() <= before


BUSY = "print(pid, session.call('p__grandchild').text, flush=True)\n"


@pytest.mark.parametrize("fork", ["", "os.fork() or (sys.stdin.read(), os._exit(0))\n"])
def test_nothing_survives_sigkill_of_the_host_even_if_its_forked_child_does(fork):
    with host(fork + BUSY + "session.call('p__hang')", "--stubborn") as process:
        pids = list(map(int, process.stdout.readline().split()))
        assert all(map(alive, pids))
        process.kill()
        wait_until(lambda: not any(map(alive, pids)))


def test_a_host_exits_cleanly_with_calls_in_flight_and_no_close():
    body = """
        import threading
        def busy():
            try:
                while True: session.call('p__echo')
            except ferrule.FerruleError: pass
        for _ in range(4): threading.Thread(target=busy, daemon=True).start()
        print(pid)
    """
    with host(body) as process:
        out, err = process.communicate()
    assert (process.returncode, err, alive(int(out))) == (0, "", False)


def test_ctrl_c_interrupts_the_call_and_spares_the_server():
    body = """
        import signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def interrupt():
            while 'hang' not in str(session.call('p__about').structured['received']): pass
            os.killpg(0, signal.SIGINT)
        try:
            threading.Thread(target=interrupt).start()
            session.call('p__hang')
        except KeyboardInterrupt:
            seen = session.call('p__about').structured
            print(seen['pid'] == pid, 'notifications/cancelled' in str(seen))
    """
    with host(body, start_new_session=True) as process:
        assert process.communicate() == ("True True\n", "")


def test_a_forked_child_is_refused_the_parents_servers_and_can_open_its_own():
    body = """
        import warnings
        warnings.simplefilter('ignore', DeprecationWarning)
        if not os.fork():
            try:
                session.call('p__echo')
            except ferrule.UsageError as error:
                print('forked' in str(error))
            session.close()
            with ferrule.connect_sync(source) as own:
                print(own.call('p__about').structured['pid'] != pid)
            sys.exit()
        print(os.wait()[1], session.call('p__about').structured['pid'] == pid)
    """
    with host(body) as process:
        assert process.communicate() == ("True\nTrue\n0 True\n", "")


async def test_closing_a_server_in_mid_launch_waits_for_its_process(session):
    before = set(psutil.Process().children())
    for _ in range(10):
        copy = backend(session).pools["p"].add()
        starting = asyncio.create_task(copy.start())
        await asyncio.sleep(0.0003)
        await copy.close()
        assert set(psutil.Process().children()) <= before
        await asyncio.gather(starting, return_exceptions=True)
