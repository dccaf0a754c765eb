"""CPU a tool call at each framework's toolset interface: ferrule's adapter against the framework's own MCP client.

Each client has a process of its own and a held stdio connection, and makes one call at a time. All its threads count;
the server does not. ferrule runs a governed agent. langchain-mcp-adapters pins mcp<2, so it gets a venv in .tools/.
"""

from __future__ import annotations

import argparse
import asyncio
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any

import servers
from timing import add_choices, figure, print_header, print_row

Call = Callable[[], Awaitable[Any]]

VENV = Path(__file__).resolve().parents[1] / ".tools" / "langchain-mcp-adapters"
RACES = {
    "openai-agents": ["MCPServerStdio"],
    "pydantic-ai": ["MCPToolset"],
    "langchain": ["MCPAdapter", "langchain-mcp-adapters"],
    "langchain-callback": ["MCPAdapter", "langchain-mcp-adapters"],
}
TEXT = "a short reply"
ROUNDS = 5
SECONDS = 0.2


async def ferrule_session(stack: AsyncExitStack, server: str) -> Any:
    import ferrule

    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    agent = servers.write_agent(folder / "agent", {"s": [server]})
    return await stack.enter_async_context(ferrule.connect(agent, approve=ferrule.approve_all, home=folder / "home"))


def echo(tools: Any) -> Any:
    return next(tool for tool in tools if tool.name.endswith("echo"))


async def openai_agents(stack: AsyncExitStack, client: str, server: str) -> Call:
    from agents import Agent, RunContextWrapper
    from agents.mcp import MCPServerStdio
    from agents.tool_context import ToolContext

    if client == "ferrule":
        from ferrule.adapters.openai_agents import tools

        agent = Agent(name="a", tools=tools(await ferrule_session(stack, server)))
    else:
        own = await stack.enter_async_context(MCPServerStdio({"command": server}, cache_tools_list=True))
        agent = Agent(name="a", mcp_servers=[own])
    tool, arguments = echo(await agent.get_all_tools(RunContextWrapper(None))), f'{{"text": "{TEXT}"}}'
    context = ToolContext(None, tool_name=tool.name, tool_call_id="c", tool_arguments=arguments)
    return lambda: tool.on_invoke_tool(context, arguments)


async def pydantic_ai(stack: AsyncExitStack, client: str, server: str) -> Call:
    from pydantic_ai import RunContext, RunUsage
    from pydantic_ai.models.test import TestModel

    if client == "ferrule":
        from ferrule.adapters.pydantic_ai import FerruleToolset

        toolset, name = FerruleToolset(await ferrule_session(stack, server)), "s__echo"
    else:
        from fastmcp.client.transports import StdioTransport
        from pydantic_ai.mcp import MCPToolset

        toolset, name = MCPToolset(StdioTransport(server, [], keep_alive=False)), "echo"
    await stack.enter_async_context(toolset)
    context = RunContext(deps=None, model=TestModel(), usage=RunUsage())
    tool = (await toolset.get_tools(context))[name]
    return lambda: toolset.call_tool(name, {"text": TEXT}, context, tool)


async def langchain(stack: AsyncExitStack, client: str, server: str, *, listened_to: bool = False) -> Call:
    from langchain_core.callbacks import AsyncCallbackHandler

    if client == "ferrule":
        from ferrule.adapters.langchain import tools

        tool = echo(tools(await ferrule_session(stack, server)))
    elif client == "MCPAdapter":
        from fastmcp.client.transports import StdioTransport
        from langchain.mcp import MCPAdapter

        adapter = await stack.enter_async_context(MCPAdapter(StdioTransport(server, [], keep_alive=False)))
        tool = echo(await adapter.list_tools())
    else:
        from langchain_mcp_adapters.client import MultiServerMCPClient
        from langchain_mcp_adapters.tools import load_mcp_tools

        own = MultiServerMCPClient({"s": {"transport": "stdio", "command": server, "args": []}})
        tool = echo(await load_mcp_tools(await stack.enter_async_context(own.session("s"))))
    config = {"callbacks": [AsyncCallbackHandler()]} if listened_to else None
    return lambda: tool.ainvoke({"type": "tool_call", "id": "c", "name": tool.name, "args": {"text": TEXT}}, config)


async def measure(framework: str, client: str, server: str) -> float:
    """The median round's microseconds of CPU a call. One more round warms up."""
    prepare = {
        "openai-agents": openai_agents,
        "pydantic-ai": pydantic_ai,
        "langchain": langchain,
        "langchain-callback": partial(langchain, listened_to=True),
    }[framework]
    costs = []
    async with AsyncExitStack() as stack:
        call = await prepare(stack, client, server)
        for _ in range(ROUNDS + 1):
            replies, start, end = 0, time.process_time(), time.monotonic() + SECONDS
            while time.monotonic() < end:
                reply = await call()
                replies += 1
            costs.append((time.process_time() - start) / replies * 1e6)
            if TEXT not in str(reply):
                raise SystemExit(f"{client} got a wrong reply: {reply}")
    return statistics.median(costs[1:])


def old_mcp_python() -> Path:
    if not (VENV / "ready").exists():
        uv = Path(sysconfig.get_path("scripts")) / "uv"
        subprocess.run([uv, "venv", "-q", "--clear", "--python", sys.executable, VENV], check=True)
        subprocess.run([uv, "pip", "install", "-q", "--python", VENV, "langchain-mcp-adapters"], check=True)
        (VENV / "ready").touch()
    return VENV / "bin" / "python"


def cost(framework: str, client: str) -> float:
    python = old_mcp_python() if client == "langchain-mcp-adapters" else sys.executable
    quiet = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}
    command = [python, __file__, "--measure", framework, client, servers.build()]
    return float(subprocess.run(command, env=os.environ | quiet, stdout=subprocess.PIPE, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_choices(parser, "--frameworks", RACES)
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(asyncio.run(measure(*options.measure)))
        return
    print_header("Framework", "Its own client", "µs", "ferrule, µs", "Less CPU (goal: 5x)")
    for framework in options.frameworks:
        ours = cost(framework, "ferrule")
        for client in RACES[framework]:
            theirs = cost(framework, client)
            print_row(framework, client, figure(theirs), figure(ours), f"{theirs / ours:.1f}x")


if __name__ == "__main__":
    main()
