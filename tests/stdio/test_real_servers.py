"""Servers that others wrote."""

import json
import subprocess
import sys

import psutil

import ferrule
from support import ROOT, TOOLS, alive, config, governed, servers, write


async def test_the_official_sdk():
    server = {"command": sys.executable, "args": [str(ROOT / "tests" / "servers" / "sdk_stdio.py")]}
    async with ferrule.connect(config(sdk=server)) as session:
        assert servers(session)["sdk"].link.modern
        result = await session.call("sdk__add", {"a": 40, "b": 2})
        assert (result.text, result.structured) == ("42", {"result": 42})
        assert (await session.call("sdk__add", {"a": "x"})).is_error


async def test_time_and_git(tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    write(tmp_path / "new.txt", "")
    servers = {name: {"command": str(TOOLS / "servers" / "bin" / f"mcp-server-{name}")} for name in ("time", "git")}
    async with ferrule.connect(config(**servers)) as session:
        times = {"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"}
        assert "T21:00" in json.loads((await session.call("time__convert_time", times)).text)["target"]["datetime"]
        assert "new.txt" in (await session.call("git__git_status", {"repo_path": str(tmp_path)})).text


async def test_everything_through_npx_from_toml_leaves_no_grandchild(tmp_path):
    declaration = """
        kind = "mcp-stdio"
        command = "npx"
        args = ["--offline", "-y", "@modelcontextprotocol/server-everything"]
        tools.allow = ["get-sum", "get-tiny-image", "never-offered"]
    """
    write(tmp_path / "connections" / "everything.toml", declaration)
    async with ferrule.connect(tmp_path, workspace=TOOLS / "npm") as session:
        assert {tool.name for tool in session.tools} == {"get-sum", "get-tiny-image"}
        assert "42" in (await session.call("get-sum", {"a": 40, "b": 2})).text
        assert "image" in [block["type"] for block in (await session.call("get-tiny-image")).content]
        descendants = psutil.Process(servers(session)["everything"].link.connection.pid).children(recursive=True)
    assert descendants
    assert not any(alive(process.pid) for process in descendants)


async def test_filesystem_through_npx_from_governed_yaml(tmp_path):
    note = write(tmp_path / "project" / "note.txt", "hello")
    args = ["--offline", "-y", "@modelcontextprotocol/server-filesystem", str(note.parent)]
    agent = governed(tmp_path / "agent", docs={"command": "npx", "args": args, "tools": {"include": ["read*"]}})
    async with ferrule.connect(agent, workspace=TOOLS / "npm", approve=ferrule.approve_all) as session:
        assert (await session.call("docs__read_text_file", {"path": str(note)})).text == "hello"
        assert (await session.call("docs__read_text_file", {"path": str(agent / "agent.yaml")})).is_error
