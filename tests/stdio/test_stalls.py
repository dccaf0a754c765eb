"""Nothing slow, noisy or interrupted holds up a call, or crowds out what the host must hear."""

import asyncio
import json
import logging
import math
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress

import pytest

import ferrule
from ferrule import CallTimeoutError, UsageError
from ferrule.agent._fake import FakeProvider
from ferrule.batch import Batch
from support import alive, backend, cli, config, governed, puppet, until, wait_until, write

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="for another OS: signals, named pipes and limits")


def names(session):
    return [tool.name for tool in session.tools]


async def test_a_gathered_request_goes_out_although_the_loop_is_blocked(session, tmp_path):
    mark, seen = tmp_path / "ran", []

    async def sender():
        await session.call("p__together", {"count": 2})
        await session.call("p__touch", {"path": str(mark)})

    async def blocker():
        await session.call("p__together", {"count": 2})
        seen.append(wait_until(mark.exists, 5))

    await asyncio.gather(sender(), blocker())
    assert seen == [True]


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.timeout(60, method="thread")
def test_ctrl_c_at_any_instant_leaves_the_session_working():
    armed, chance = [], random.Random(1)

    def interrupt(*_):
        if armed:
            raise armed.pop()

    previous = signal.signal(signal.SIGALRM, interrupt)
    with ferrule.connect_sync(config(p=puppet()), approval={"default": "prompt"}, approve=lambda _: True) as session:
        for _ in range(600):
            try:
                armed.append(KeyboardInterrupt)
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-4, 2e-3))
                while armed:
                    session.call("p__echo")
            except KeyboardInterrupt:
                pass
            assert session.call("p__echo", {"text": "on"}).text == "on"
    signal.signal(signal.SIGALRM, previous)


async def test_a_log_that_takes_no_writes_stalls_nothing(start, home):
    (home / "logs").mkdir()
    pipes = [home / "logs" / name for name in ("mcp-stderr.log", "audit.jsonl")]
    readers = [os.mkfifo(path) or os.open(path, os.O_RDWR | os.O_NONBLOCK) for path in pipes]
    with pytest.raises(BlockingIOError):
        while True:
            os.write(readers[1], bytes(4096))
    with pytest.warns(RuntimeWarning, match="not taking writes"):
        session = await start()
        assert (await session.call("p__stderr", {"parts": ["x" * 9999 + "\n"], "times": 2000})).text == "written"
        await session.close()
    written = bytearray()

    def says_what_was_dropped():
        for reader in readers:
            with open(reader, "rb", buffering=0, closefd=False) as pipe:
                written.extend(pipe.readall() or b"")
        return b"bytes were dropped here" in written and b'"event":"exited"' in written

    await until(says_what_was_dropped, 60)
    for reader in readers:
        os.close(reader)


async def test_a_failed_listing_is_reported_and_tried_again(session):
    await session.call("p__relist", {"definitions": [{"name": "new"}], "failures": 3})
    await until(lambda: any("listing them fails" in each.message for each in session.diagnostics))
    await until(lambda: "p__new" in names(session))
    assert not session.diagnostics


@pytest.mark.parametrize("how", ["refresh", "look"])
async def test_a_list_whose_time_is_up_is_read_again(start, how):
    session = await start("--ttl=1")
    await session.call("p__relist", {"definitions": [{"name": "new"}], "times": 0})
    async with asyncio.timeout(20):
        while "p__new" not in (names(session) if how == "look" else names(backend(session).registry.routes)):
            await (session.refresh() if how == "refresh" else asyncio.sleep(0))
            await asyncio.sleep(0.05)


@pytest.mark.parametrize("method", ["notifications/resources/updated", "notifications/cancelled", "made/up"])
async def test_no_flood_crowds_out_a_list_change(session, method):
    await session.call("p__relist", {"definitions": [{"name": "new"}], "times": 0})
    flood = [{"jsonrpc": "2.0", "method": method, "params": {"uri": n, "requestId": n}} for n in range(20_000)]
    rest = [{"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}, {"jsonrpc": "2.0", "id": 0, "result": {}}]
    data = "".join(json.dumps(each) + "\n" for each in flood + rest).replace('"id": 0', '"id": @ID')
    await session.call("p__raw", {"data": data})
    await until(lambda: "p__new" in names(session))


def test_progress_that_comes_faster_than_it_is_taken_is_skipped_and_counted():
    reports = []
    with ferrule.connect_sync(config(p=puppet())) as session:
        session.call("p__count", {"to": 5000}, on_progress=lambda each: (reports.append(each), time.sleep(0.005)))
        assert len(reports) < 2500 and reports[-1].progress == 5000
        assert len(reports) + sum(each.skipped for each in reports) == 5000
        reports.clear()
        session.call("p__count", {"to": 50}, on_progress=reports.append)
        assert [each.progress for each in reports] == list(range(1, 51))


async def test_a_stuck_async_callback_is_one_task_and_ends_with_the_call(session):
    ended = []

    async def stuck(progress):
        try:
            await asyncio.Event().wait()
        finally:
            ended.append(progress.progress)

    await session.call("p__count", {"to": 3000}, on_progress=stuck)
    assert len(await until(lambda: ended)) == 1


async def test_an_async_callbacks_exception_is_reported(session):
    async def broken(progress):
        raise ValueError("boom")

    with pytest.warns(RuntimeWarning, match="on_progress callback raised ValueError"):
        assert (await session.call("p__count", {"to": 3}, on_progress=broken)).text == "counted"


async def test_so_is_a_background_tasks(caplog):
    async def broken():
        raise ValueError("boom")

    await asyncio.wait([ferrule._support.background.start(broken())])
    assert "ValueError: boom" in caplog.text


async def test_a_function_that_swallows_its_cancellation_has_timed_out():
    async def stubborn() -> str:
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        return "a part"

    async with ferrule.connect(config(), tools=[stubborn]) as session:
        with pytest.raises(CallTimeoutError):
            await session.call("stubborn", timeout=0.05)


async def test_a_hung_function_or_subagent_ends_its_row(tmp_path):
    release = threading.Event()

    def blocks():
        release.wait()

    async def waits():
        await asyncio.Event().wait()

    class Silent:
        async def complete(self, request):
            await waits()

    write(tmp_path / "subagents" / "child" / "agent.yaml", {})
    rows = [{"tool": "blocks"}, {"tool": "waits"}, {"tool": "child", "arguments": {"prompt": "go"}}]
    limits = {"python_timeout_seconds": 0.1, "subagent_timeout_seconds": 0.1}
    async with Batch(tmp_path, rows, tools=[blocks, waits], provider=Silent(), limits=limits) as batch:
        errors = [record["error"] async for record in batch]
    release.set()
    assert [(each["type"], "_timeout_seconds" in each["message"]) for each in errors] == [
        ("CallTimeoutError", True)
    ] * 3
    async with ferrule.connect(config(), tools=[waits], limits={"python_timeout_seconds": 1000}) as session:
        with pytest.raises(CallTimeoutError):
            await session.call("waits", timeout=0.01)
        with pytest.raises(UsageError, match="above 0"):
            await session.call("waits", timeout=math.nan)


@pytest.mark.parametrize("number", ["NaN", "1e999", "-Infinity"])
async def test_a_number_that_json_lacks_is_a_result_through_every_interface(tmp_path, number):
    schema = {"properties": {"mean": {"type": "number", "maximum": math.inf, "default": math.nan}}}
    listing = write(tmp_path / "tools.json", [{"name": "raw", "inputSchema": schema, "outputSchema": schema}])
    source = write(tmp_path / "mcp.json", config(p=puppet(f"--tools={listing}")))
    content = f'[{{"type": "text", "text": {number}}}, {{"type": "resource_link", "uri": "a:b", "size": {number}}}]'
    result = f'{{"content": {content}, "structuredContent": {{"mean": {number}}}}}'
    arguments = {"data": f'{{"jsonrpc": "2.0", "id": @ID, "result": {result}}}\n'}

    class Model(FakeProvider):
        async def complete(self, request):
            json.dumps([list(request.tools), request.messages], allow_nan=False)
            return await super().complete(request)

    model = Model([{"tool_calls": [{"name": "p__raw", "arguments": arguments}]}])
    async with ferrule.connect(source, provider=model) as session:
        assert "/mean" in (await session.call("p__raw", arguments)).schema_error
        assert "mean" in (await session.run("go")).output
    async with Batch(source, [{"tool": "p__raw", "arguments": arguments}], tmp_path / "out.jsonl") as batch:
        assert (await batch.run()).ok == 1
    assert json.loads((tmp_path / "out.jsonl").read_text())["structured"] == {"mean": None}
    called = cli("call", source, "p__raw", "--args", json.dumps(arguments), "--json")
    assert json.loads(called.stdout)["structured"] == {"mean": None}


async def test_a_slow_start_shows_what_the_server_says(start, tmp_path, caplog):
    with caplog.at_level(logging.WARNING, "ferrule"):
        starting = asyncio.create_task(start("--say=Sign in at https://login.test/device", f"--wait-for={tmp_path}/go"))
        await until(lambda: "p is still starting" in caplog.text)
        (tmp_path / "go").touch()
        await starting
    assert caplog.text.count("| Sign in at https://login.test/device") == 1


async def test_the_display_is_inherited(start, about, monkeypatch):
    monkeypatch.setenv("DISPLAY", ":77")
    assert (await about(await start()))["env"]["DISPLAY"] == ":77"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("name", ["call", "run", "chat", "batch", "bench", "tools", "trust"])
def test_every_command_stops_in_order_at_a_signal(tmp_path, name, number):
    started, called = tmp_path / "started", tmp_path / "called"
    flags = [f"--wait-for={tmp_path}/never"] if name in ("tools", "trust") else []
    agent = governed(tmp_path / "agent", p=puppet(f"--mark={started}", *flags, approval_policy="auto"))
    call = {"name": "p__touch", "arguments": {"path": str(called), "seconds": 60}}
    script = ["--fake-script", write(tmp_path / "script.json", [{"tool_calls": [call]}])]
    rest = {
        "call": ["p__touch", "--args", json.dumps(call["arguments"])],
        "run": ["go", "--json", *script],
        "chat": script,
        "batch": [write(tmp_path / "in.txt", "go\n"), "-o", tmp_path / "out.jsonl", *script],
        "bench": ["--tool", "p__touch", "--args", json.dumps(call["arguments"])],
    }.get(name, [])
    command = [sys.executable, "-m", "ferrule", name, *map(str, [agent, *rest]), "--yes"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as process:
        process.stdin.write("go\n")
        process.stdin.flush()
        wait_until(lambda: started.exists() and started.read_text() if flags else called.exists())
        process.send_signal(number)
        out, said = process.communicate()
    assert process.returncode == 128 + number and "Traceback" not in said, said
    assert not any(alive(int(pid)) for pid in started.read_text().split())
    assert name != "batch" or "1 not run" in said
    assert name != "run" or json.loads(out)["messages"][1]["tool_calls"][0]["name"] == "p__touch"


def limited(limit, soft, hard, *args):
    code = f"import resource as r; from ferrule._cli import main; r.setrlimit(r.{limit}, ({soft}, {hard})); main()"
    return [sys.executable, "-c", code, *map(str, args)]


def test_a_low_soft_limit_on_open_files_is_raised(tmp_path):
    source = write(tmp_path / "mcp.json", config(**{f"p{n}": puppet() for n in range(12)}))
    done = subprocess.run(limited("RLIMIT_NOFILE", 32, 1024, "tools", source), capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("most", [8, 11, 14, 17, 20])
def test_a_low_hard_limit_is_an_error_that_names_it(tmp_path, most):
    source = write(tmp_path / "mcp.json", config(p=puppet()))
    done = subprocess.run(limited("RLIMIT_NOFILE", most, most, "tools", source), capture_output=True, text=True)
    assert done.returncode == 0 or ("Too many open files" in done.stderr and done.returncode == 1), done.stderr
    assert "Traceback" not in done.stderr and "panicked" not in done.stderr, done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="for another OS: it uses setpriv")
@pytest.mark.parametrize("most", range(1, 9))
def test_running_out_of_threads_is_an_error_too(most):
    source = tempfile.NamedTemporaryFile("w", suffix=".json")  # noqa: SIM115
    print(json.dumps(config(p={"command": "/bin/cat", "connect_timeout_seconds": 0.1})), file=source, flush=True)
    os.chmod(source.name, 0o644)
    # The limit does not bind root, so root runs it as a user who has no other processes.
    caps = "+dac_read_search,+dac_override"
    other = [f"--reuid={54300 + most}", f"--inh-caps={caps}", f"--ambient-caps={caps}"]
    command = ["setpriv", *other * (os.geteuid() == 0), *limited("RLIMIT_NPROC", most, most, "tools", source.name)]
    with source:
        done = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert done.returncode in (0, 1) and "Traceback" not in done.stderr and "panicked" not in done.stderr, done.stderr
    assert most > 3 or "ulimit -u" in done.stderr
