"""Loading, governing and running components, on the shipped example and on small ones in WAT."""

import asyncio
import shutil
import subprocess
import sys
from importlib.metadata import version

import psutil
import pytest
from wasmtime import wat2wasm

import ferrule
from support import ROOT, alive, backend, cli, governed, until, write

EXAMPLE = ROOT / "examples" / "wasm"
WORDS = {"text": "three small  words\n"}
WITH_RESOURCE = """(component
    (type $private (resource (rep i32)))
    (export $file "file" (type $private))
    (core module $m (func (export "f") (result i32) i32.const 7))
    (core instance $i (instantiate $m))
    (func (export "open") (result (own $file)) (canon lift (core func $i "f")))
    (func (export "seven") (result s32) (canon lift (core func $i "f"))))"""


def component(agent, body="i32.const 7", name="seven", before=""):
    path = agent / "tools" / "small.wasm"
    path.parent.mkdir(parents=True, exist_ok=True)
    source = f"""(component {before}
        (core module $m (memory 1) (func (export "f") (result i32) {body}))
        (core instance $i (instantiate $m))
        (func (export "{name}") (result s32) (canon lift (core func $i "f"))))"""
    path.write_bytes(wat2wasm(source))
    return path


def workers():
    children = psutil.Process().children()
    return [each.pid for each in children if alive(each.pid) and "wasm.worker" in " ".join(each.cmdline())]


@pytest.fixture
def agent(tmp_path):
    return shutil.copytree(EXAMPLE, tmp_path / "agent")


def test_the_example_builds_and_runs_from_the_command_line(agent):
    (agent / "tools" / "text.wasm").unlink()
    subprocess.run([sys.executable, agent / "build.py"], check=True)
    assert cli("call", agent, "reading-minutes", "words=401", "words-a-minute=200").stdout == "3\n"


async def test_schemas_checked_arguments_and_traps():
    async with ferrule.connect(EXAMPLE) as session:
        count = backend(session).registry.find("count-words")
        assert (count.kind, count.description) == ("wasm", "Count the words in a text.")
        assert count.input_schema["properties"] == {"text": {"type": "string"}}
        for arguments, cause in [
            ({"words": -1, "words-a-minute": 1}, "words must be a whole number from 0 to 4294967295"),
            ({"words": True, "words-a-minute": 1}, "words must be a whole number"),
            ({"words": 1}, "words-a-minute must be given"),
            ({"words": 1, "speed": 1}, "speed is unknown"),
            ({"words": 1, "words-a-minute": 0}, "divide by zero"),
        ]:
            result = await session.call("reading-minutes", arguments)
            assert result.is_error and cause in result.text
        texts = ["слово " * n for n in (*range(12), 100_000)]
        results = await asyncio.gather(*(session.call("count-words", {"text": text}) for text in texts))
        assert [result.structured for result in results] == [*range(12), 100_000]
        running = workers()
    assert running
    await until(lambda: not any(map(alive, running)))


async def test_a_worker_that_died_is_replaced():
    async with ferrule.connect(EXAMPLE) as session:
        (worker,) = workers()
        psutil.Process(worker).kill()
        await until(lambda: not psutil.pid_exists(worker))
        try:
            result = await session.call("count-words", WORDS)
        except ferrule.ServerLostError:  # the host may not have noticed yet
            result = await session.call("count-words", WORDS)
        assert result.text == "3"


async def test_no_call_waits_behind_a_stuck_guest(agent):
    component(agent, "(loop br 0) unreachable", name="spin")
    async with ferrule.connect(agent) as session:
        stuck = asyncio.create_task(session.call("spin", timeout=20))
        results = await asyncio.gather(*(session.call("count-words", WORDS) for _ in range(40)))
        assert {result.text for result in results} == {"3"} and not stuck.done()
        stuck.cancel()


async def test_a_function_that_cannot_be_a_tool_is_reported(agent):
    (agent / "tools" / "small.wasm").write_bytes(wat2wasm(WITH_RESOURCE))
    write(agent / "tools" / "small.yaml", {"descriptions": {"open": "Opens a file."}})
    async with ferrule.connect(agent) as session:
        assert (await session.call("seven")).text == "7"
        (diagnostic,) = session.diagnostics
    assert diagnostic.tool == "open" and "small.wasm: open takes or returns a resource" in str(diagnostic)
    assert "skipped small.wasm: open" in (done := cli("call", agent, "seven")).stderr and done.stdout == "7\n"


async def test_each_function_needs_its_grant(agent):
    governed(agent, grants=["tool.call:count-words"])
    async with ferrule.connect(agent, approve=ferrule.approve_all) as session:
        assert (await session.call("count-words", WORDS)).text == "3"
        with pytest.raises(ferrule.DeniedError, match=r"tool\.call:reading-minutes"):
            await session.call("reading-minutes")


@pytest.mark.parametrize(("key", "value"), [("write", "."), ("env", {"A": "${A}"}), ("network", "https://example.com")])
async def test_access_needs_a_grant_even_in_an_ungoverned_agent(agent, key, value):
    write(agent / "tools" / "text.yaml", {key: value})
    async with ferrule.connect(agent, approve=ferrule.approve_all) as session:
        with pytest.raises(ferrule.DeniedError, match=f"wasm.{key}:text is not granted"):
            await session.call("count-words", WORDS)


async def test_a_file_changed_after_opening_asks_first(agent):
    asked = []
    component(agent)
    async with ferrule.connect(agent, approve=lambda request: asked.append(request.summary) or True) as session:
        untouched = backend(session).registry.find("count-words")
        component(agent, "i32.const 800")
        assert (await session.call("seven")).text == "7"
        await session.refresh()
        assert backend(session).registry.find("count-words") is untouched
        assert (await session.call("count-words", WORDS)).text == "3"
        assert not asked
        assert (await session.call("seven")).text == "800"
        assert asked == ["call seven (added or changed since the session opened)"]


async def test_edited_settings_loosen_nothing_without_asking(agent, monkeypatch):
    asked = []
    monkeypatch.setenv("HOST_TOKEN", "not-for-the-guest")
    governed(agent, grants=["tool.call:*", "wasm.env:*"])
    async with ferrule.connect(agent, approve=lambda request: asked.append(request.summary)) as session:
        write(agent / "tools" / "text.yaml", {"env": {"A": "${HOST_TOKEN}"}})
        await session.refresh()
        with pytest.raises(ferrule.DeniedError):
            await session.call("count-words", WORDS)
    assert "env: A; reads HOST_TOKEN" in asked[0]
    assert str(ferrule.FerruleError("not-for-the-guest")) == "not-for-the-guest", "the variable was read"


async def test_nor_does_a_grant_added_later(agent, tmp_path):
    write(agent / "tools" / "text.yaml", {"read": "."})
    governed(agent, grants=["tool.call:*"])
    async with ferrule.connect(agent, workspace=agent) as session:
        governed(agent, grants=["tool.call:*", "wasm.read:text"])
        await session.refresh()
        with pytest.raises(ferrule.DeniedError, match="approval is needed"):
            await session.call("count-words", WORDS)


async def test_nor_does_an_edit_to_a_subagents_settings(tmp_path):
    grants = ["agents.spawn:*", "tool.call:*", "wasm.read:*"]
    child = shutil.copytree(EXAMPLE, governed(tmp_path, grants) / "subagents" / "child")
    governed(child, grants, {"model": {"fake_script": "script.json"}})
    write(child / "script.json", [{"tool_calls": [{"name": "count-words", "arguments": WORDS}]}])
    async with ferrule.connect(tmp_path, provider="fake", workspace=tmp_path) as session:
        assert (await session.call("child", {"prompt": "go"})).text == "3"
        write(child / "tools" / "text.yaml", {"read": "."})
        assert "approval is needed" in (await session.call("child", {"prompt": "go"})).text


async def test_folders_stay_in_the_workspace_and_out_of_the_home(agent, tmp_path):
    workspace = tmp_path / "work"
    (workspace / "data").mkdir(parents=True)
    governed(agent, grants=["tool.call:*", "wasm.read:text"])
    write(agent / "tools" / "text.yaml", {"read": "data"})
    async with ferrule.connect(agent, workspace=workspace, home=workspace / "home") as session:
        assert (await session.call("count-words", WORDS)).text == "3"
        (workspace / "data").rmdir()
        for target, cause in ((agent, "outside the workspace"), (workspace, "overlaps ferrule's home")):
            (workspace / "data").symlink_to(target)
            with pytest.raises(ferrule.DeniedError, match=cause):
                await session.call("count-words", WORDS)
            (workspace / "data").unlink()


async def test_compiled_code_is_cached_and_a_damaged_cache_is_rebuilt(home):
    async def stamp():
        async with ferrule.connect(EXAMPLE) as session:
            assert (await session.call("count-words", WORDS)).text == "3"
        (cached,) = (home / "cache" / "wasm").glob(f"*-{version('wasmtime')}.cwasm")
        return cached, cached.stat().st_mtime_ns

    cached, written = await stamp()
    assert await stamp() == (cached, written)
    cached.write_bytes(b"damaged")
    await stamp()
    assert cached.read_bytes() != b"damaged"


async def test_every_unusable_file_is_named_with_its_cause(agent):
    tools = agent / "tools"
    component(agent, before='(import "log" (func))')
    (tools / "core.wasm").write_bytes(wat2wasm("(module)"))
    (tools / "idle.wasm").write_bytes(wat2wasm("(component)"))
    (tools / "cut.wasm").write_bytes((tools / "text.wasm").read_bytes()[:100])
    (tools / "empty.wasm").touch()
    write(tools / "text.yaml", "netwrok: https://example.com")
    (tools / "old.wasm").touch()
    (tools / "old.yml").touch()
    with pytest.raises(ferrule.DeclarationError) as caught:
        await ferrule.connect(agent)
    causes = {
        "core.wasm": "core module",
        "cut.wasm": "not a valid component",
        "empty.wasm": "not a WASM binary",
        "idle.wasm": "exports no function",
        "old.yml": "rename it old.yaml",
        "small.wasm": "imports log",
        "text.yaml": "did you mean 'network'",
    }
    assert [problem.path.name for problem in caught.value.problems] == list(causes)
    assert all(causes[problem.path.name] in problem.message for problem in caught.value.problems)


def test_a_missing_extra_is_named():
    code = "import sys; sys.modules['wasmtime'] = None; from ferrule._cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "tools", EXAMPLE], capture_output=True, text=True)
    assert done.returncode == 2 and "pip install 'ferrule[wasm]'" in done.stderr
