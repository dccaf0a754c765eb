"""Servers that others wrote, over HTTP."""

import asyncio
import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import ferrule
from support import TOOLS

HERE = Path(__file__).parent
SDK = [sys.executable, HERE / "sdk_server.py"]
EVERYTHING = TOOLS / "npm/node_modules/@modelcontextprotocol/server-everything/dist/index.js"


@contextmanager
def listening(*command):
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield next(int(line.split()[1]) for line in server.stdout if line.startswith("port "))
        finally:
            server.kill()


def connect(url, transport="http", **options):
    return ferrule.connect({"mcpServers": {"s": {"type": transport, "url": url}}}, allow_private="127.0.0.1", **options)


async def echoes(session):
    assert not session.diagnostics
    messages = [f"é\u2028{n}" for n in range(20)] + ["x" * 90_000]
    results = await asyncio.gather(*(session.call("s__echo", {"message": message}) for message in messages))
    assert [result.text for result in results] == [f"Echo: {message}" for message in messages]


async def route(session, region):
    return json.loads((await session.call("s__route", {"region": region})).text)


@pytest.mark.parametrize("mode", ["stateful", "stateless"])
async def test_the_python_sdk_in_the_legacy_era(mode):
    with listening(*SDK, mode) as port:
        async with connect(f"http://127.0.0.1:{port}/mcp") as session:
            await echoes(session)
            headers = (await route(session, "eu"))["headers"]
    assert headers["mcp-protocol-version"] == "2025-11-25"
    assert ("mcp-session-id" in headers) == (mode == "stateful")
    assert not {"mcp-method", "mcp-param-region"} & set(headers)


async def test_the_modern_python_sdk_behind_tls_http2_and_a_proxy(pki, proxy):
    options = {"ca_bundle": pki.bundle, "resolve": {"mcp.test": "127.0.0.1"}}
    with listening(*SDK, "modern", pki.pem) as port:
        for extra in ({}, {"proxy": proxy.url}):
            async with connect(f"https://mcp.test:{port}/mcp", **options, **extra) as session:
                await echoes(session)
                # The SDK refuses a call whose headers disagree with its body.
                for region in ("eu west", " padded", "Zürich", "a\r\nb", "=?base64?YQ==?=", ""):
                    seen = await route(session, region)
                    assert (seen["region"], seen["http"]) == (region, "2")
    assert seen["headers"]["host"] == f"mcp.test:{port}"
    assert seen["headers"]["mcp-protocol-version"] == "2026-07-28"
    assert [exchange.path for exchange in proxy.seen] == [f"127.0.0.1:{port}"]


@pytest.mark.parametrize("server", ["sdk", "everything"])
async def test_http_with_sse_is_used_when_declared_and_found_when_not(server):
    command = [*SDK, "sse"] if server == "sdk" else ["node", "-r", HERE / "loopback.cjs", EVERYTHING, "sse"]
    with listening(*command) as port:
        for transport in ("sse", "http"):
            async with connect(f"http://127.0.0.1:{port}/sse", transport) as session:
                await echoes(session)


async def test_server_everything():
    with listening("node", "-r", HERE / "loopback.cjs", EVERYTHING, "streamableHttp") as port:
        async with connect(f"http://localhost:{port}/mcp") as session:
            await echoes(session)
            result = await session.call("s__trigger-long-running-operation", {"duration": 0.1, "steps": 2})
            assert "completed" in result.text


async def test_calls_that_http2_turns_away_unrun_are_sent_again(pki):
    async def calls(session):
        return [int((await session.call("s__count")).text) for _ in range(20)]

    with listening("node", HERE / "rotating_server.cjs", pki.pem) as port:
        url = f"https://mcp.test:{port}/"
        async with connect(url, ca_bundle=pki.bundle, resolve={"mcp.test": "127.0.0.1"}) as session:
            counts = await asyncio.gather(*(calls(session) for _ in range(30)))
    assert sorted(count for each in counts for count in each) == list(range(600))
