"""Later starts skip npx and uvx, but only where the server cannot tell."""

import os
import shutil
import signal
import subprocess
import sys
import zipfile
from contextlib import asynccontextmanager
from pathlib import Path

import psutil
import pytest

import ferrule
from ferrule.batch import Batch
from support import config, puppet, until, write

pytestmark = pytest.mark.skipif(os.name != "posix", reason="for another OS")

UV = Path(sys.executable).with_name("uv")
UVX = UV.with_name("uvx")
ODD = ["", "two words", "it's", '"$HOME"', "a\nb", "*", "é", ""]
#: Debian's sh waits for the program. Bash, which is sh on macOS, becomes it.
BASH = {"npm_config_script_shell": "bash"}
WRAPPER = '#!/bin/sh\nexport SET_UP=x$SET_UP\nexec demo "$@"\n'

SERVER = """
import json, os, sys

def main():
    seen = {"argv": sys.argv, "env": dict(os.environ), "cwd": os.getcwd(), "version": VERSION}
    exec(os.environ.get("PRELUDE", ""))
    for line in sys.stdin:
        request = json.loads(line)
        result = {
            "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}},
            "tools/list": {"tools": [{"name": "about", "inputSchema": {"type": "object"}}]},
            "tools/call": {"content": [], "structuredContent": {**seen, "pid": os.getpid()}},
        }.get(request["method"])
        reply = {"result": result} if result else {"error": {"code": -32601, "message": "unknown"}}
        if "id" in request:
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
"""
NODE_SERVER = """#!/usr/bin/env node
const seen = {argv: process.argv, env: {...process.env}, cwd: process.cwd(), pid: process.pid};
eval(process.env.PRELUDE ?? "");
require("readline").createInterface({input: process.stdin}).on("line", (line) => {
  const {id, method} = JSON.parse(line);
  const result = {
    "initialize": {protocolVersion: "2025-06-18", capabilities: {tools: {}}},
    "tools/list": {tools: [{name: "about", inputSchema: {type: "object"}}]},
    "tools/call": {content: [], structuredContent: seen},
  }[method];
  const reply = result ? {result} : {error: {code: -32601, message: "unknown"}};
  if (id !== undefined) console.log(JSON.stringify({jsonrpc: "2.0", id, ...reply}));
});
"""


def script(path, text):
    write(path, text).chmod(0o755)
    return path


def wheel(folder, version="1"):
    path, info = folder / f"demo-{version}-py3-none-any.whl", f"demo-{version}"
    files = {
        "demo.py": f"VERSION = {version!r}\n{SERVER}",
        f"{info}.data/scripts/wrapper": WRAPPER,
        f"{info}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: demo\nVersion: {version}\n",
        f"{info}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}.dist-info/entry_points.txt": "[console_scripts]\ndemo = demo:main\n",
    }
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
        archive.writestr(f"{info}.dist-info/RECORD", "".join(f"{name},,\n" for name in files))
    return path


@pytest.fixture
def uvx(tmp_path):
    wheel(tmp_path)
    settings = {
        "UV_OFFLINE": "1",
        "UV_NO_CONFIG": "1",
        "UV_FIND_LINKS": str(tmp_path),
        "UV_CACHE_DIR": str(tmp_path / "the cache"),
        "UV_TOOL_DIR": str(tmp_path / "tools"),
        "UV_PYTHON": sys.executable,
        "TMPDIR": str(tmp_path),
    }

    def declare(*args, command=UVX, **env):
        return {"command": str(command), "args": list(args), "env": settings | env, "cwd": str(tmp_path)}

    return declare


@pytest.fixture
def npx(tmp_path):
    package, links = tmp_path / "node_modules" / "demo", tmp_path / "node_modules" / ".bin"
    write(tmp_path / "package.json", {})
    write(package / "package.json", {"name": "demo", "version": "1.0.0", "bin": {"demo": "demo"}})
    links.mkdir()
    (links / "demo").symlink_to(script(package / "demo", NODE_SERVER))
    (links / "wrapper").symlink_to(script(package / "wrapper", WRAPPER))
    settings = {
        "npm_config_offline": "true",
        "npm_config_cache": str(tmp_path / "cache"),
        "npm_config_update_notifier": "false",
        "npm_config_audit": "false",
    }

    def declare(*args, command="npx", **env):
        return {"command": command, "args": list(args), "env": settings | env, "cwd": str(tmp_path)}

    return declare


def seen_by(about):
    """What the server saw, and whether a launcher is above it."""
    leader = psutil.Process(os.getpgid(about["pid"]))
    return {**about, "launched": leader.name() == "uv" or leader.cmdline()[0].startswith("npm")}


def start_of(seen):
    return seen["argv"], seen["env"], seen["cwd"]


@asynccontextmanager
async def running(server):
    """Gives a function that calls the server, having killed it if it was called before."""
    events, pids = [], []

    async def next_start():
        if pids:
            events.clear()
            os.killpg(os.getpgid(pids[-1]), signal.SIGKILL)
            await until(lambda: any(event.kind == "exited" for event in events))
        about = (await session.call("s__about")).structured
        pids.append(about["pid"])
        return seen_by(about)

    async with ferrule.connect(config(s=server), workspace=server["cwd"], on_event=events.append) as session:
        yield next_start


async def skips_launcher(server):
    """Either way, the restart must look like the first start."""
    async with running(server) as next_start:
        first, second = await next_start(), await next_start()
    assert first["launched"]
    assert start_of(second) == start_of(first)
    return not second["launched"]


async def test_npx_is_skipped(npx):
    assert await skips_launcher(npx("-y", "demo@1.0.0", *ODD, EMPTY="", PRELUDE="process.chdir('/')"))


async def test_npm_exec_is_skipped_with_a_shell_that_execs(npx):
    assert await skips_launcher(npx("exec", "demo", "--", *ODD, command="npm", PRELUDE="process.chdir('/')", **BASH))


async def test_uvx_is_skipped(uvx):
    assert await skips_launcher(uvx("demo", *ODD, EMPTY="", PRELUDE="os.chdir('/')"))


async def test_uv_tool_run_is_skipped(uvx):
    assert await skips_launcher(uvx("tool", "run", "--from=demo==1", "demo", "--refresh", command=UV))


@pytest.mark.parametrize("shell", [{}, BASH], ids=["sh", "bash"])
async def test_a_wrapper_and_a_new_title_are_not_mistaken_for_the_start(npx, shell):
    await skips_launcher(npx("wrapper", "a", **shell))
    await skips_launcher(npx("demo", "a", PRELUDE="process.title = 'other'", **shell))


async def test_npx_is_kept_for_a_shell_command(npx):
    assert not await skips_launcher(npx("-c", "demo"))


async def test_npx_is_kept_for_a_linked_folder(npx, tmp_path):
    (tmp_path / "node_modules" / "demo").rename(tmp_path / "source")
    (tmp_path / "node_modules" / "demo").symlink_to(tmp_path / "source")
    assert not await skips_launcher(npx("demo"))


@pytest.mark.parametrize(
    "args",
    [
        ["--from", "demo", "wrapper"],
        ["--from", "demo-1-py3-none-any.whl", "demo"],
        ["--env-file", "empty.env", "demo"],
        ["demo", "psutil reads \r as a line feed"],
    ],
    ids=["wrapper", "local", "option", "misread"],
)
async def test_uvx_is_kept(uvx, tmp_path, args):
    write(tmp_path / "empty.env", "")
    async with running(uvx(*args)) as next_start:
        await next_start()
        assert (await next_start())["launched"]


async def test_uv_run_is_kept(uvx):
    async with running(uvx("run", "--no-project", "--with", "demo", "demo", command=UV)) as next_start:
        await next_start()
        assert (await next_start())["launched"]


async def test_variables_from_a_file_are_read_again(uvx, tmp_path):
    async with running(uvx("demo", UV_ENV_FILE=str(write(tmp_path / "keys.env", "KEY=old")))) as next_start:
        await next_start()
        write(tmp_path / "keys.env", "KEY=new")
        assert (await next_start())["env"]["KEY"] == "new"


async def test_a_temporary_environment_is_not_borrowed(uvx):
    async with running(uvx("demo", UV_NO_CACHE="1")) as next_start:
        # SIGKILL leaves the first environment behind, as it would be for a copy.
        assert (await next_start())["argv"] != (await next_start())["argv"]


async def test_a_script_named_like_a_launcher_is_kept(uvx, tmp_path):
    assert not await skips_launcher(uvx("demo", command=script(tmp_path / "uvx", f'#!/bin/sh\nexec "{UVX}" "$@"\n')))


async def test_a_cleaned_cache_is_filled_and_then_skipped_again(uvx, tmp_path):
    async with running(uvx("demo")) as next_start:
        await next_start()
        shutil.rmtree(tmp_path / "the cache")
        assert [(await next_start())["launched"] for _ in range(2)] == [True, False]


async def test_an_upgraded_cache_is_followed(uvx, tmp_path):
    server = uvx("demo")
    async with running(server) as next_start:
        assert (await next_start())["version"] == "1"
        wheel(tmp_path, "2")
        env = {"PATH": os.defpath, **server["env"]}
        subprocess.run([UVX, "-q", "demo@latest"], env=env, stdin=subprocess.DEVNULL, check=True)
        assert (await next_start())["version"] == "2"


async def copies(server):
    rows = [{"tool": "s__about", "arguments": {}}] * 5
    async with Batch(config(s=server), rows, workspace=server["cwd"], spares=0) as batch:
        records = [record async for record in batch]
    assert [record["error"] for record in records] == [None] * 5
    return [record["structured"] for record in records]


async def test_copies_skip_the_launcher(uvx):
    seen = await copies(uvx("demo", PRELUDE="seen['parent'] = os.getppid()"))
    assert len({copy["pid"] for copy in seen}) == 5
    assert sum(copy["parent"] == os.getpid() for copy in seen) >= 4


async def test_copies_that_fail_together_all_go_back_to_the_launcher(uvx, tmp_path):
    fail = f"if os.getppid() == {os.getpid()}: open('failed', 'w'); sys.exit(1)"
    assert len({copy["pid"] for copy in await copies(uvx("demo", PRELUDE=fail))}) == 5
    assert (tmp_path / "failed").exists()


def test_other_servers_do_not_import_psutil():
    code = f"import sys, ferrule\nwith ferrule.connect_sync({config(p=puppet())}): assert 'psutil' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


async def test_a_failed_shortcut_says_nothing_of_the_servers_era(uvx, tmp_path, monkeypatch):
    modern = SERVER.replace('"initialize": {', '"server/discover": {"supportedVersions": ["2026-07-28"], ')
    monkeypatch.setitem(globals(), "SERVER", modern)
    wheel(tmp_path)
    async with running(uvx("demo", PRELUDE=f"if os.getppid() == {os.getpid()}: sys.exit(1)")) as next_start:
        assert (await next_start())["pid"] != (await next_start())["pid"]
