"""What one would write without ferrule: `batch_peers.py PEER MODEL_URL INPUT OUTPUT CONCURRENCY SERVER...`.

It prints the seconds that its rows took, which leaves out its imports and its first connection.
"""

from __future__ import annotations

import asyncio
import json
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from time import perf_counter
from typing import Any

from mcp import Client, StdioServerParameters
from openai import AsyncOpenAI

Ask = Callable[[str], Awaitable[dict[str, Any]]]


@asynccontextmanager
async def lean_loop(model: AsyncOpenAI, server: list[str], *, isolated: bool = False) -> AsyncIterator[Ask]:
    """The two SDKs and nothing else. Tools are listed once, even where each row starts its own server."""
    parameters = StdioServerParameters(command=server[0], args=server[1:])

    async def ask(prompt: str) -> dict[str, Any]:
        messages: list[Any] = [{"role": "user", "content": prompt}]
        async with Client(parameters) if isolated else nullcontext(shared) as client:
            while True:
                reply = await model.chat.completions.create(model="bench", messages=messages, tools=tools)
                message = reply.choices[0].message
                messages.append(message.model_dump(exclude_none=True))
                if not message.tool_calls:
                    return {"output": message.content, "transcript": messages}
                for call in message.tool_calls:
                    result = await client.call_tool(call.function.name, json.loads(call.function.arguments))
                    messages.append({"role": "tool", "tool_call_id": call.id, "content": result.content[0].text})

    async with Client(parameters) as shared:
        tools = [
            {
                "type": "function",
                "function": {"name": t.name, "description": t.description, "parameters": t.input_schema},
            }
            for t in (await shared.list_tools()).tools
        ]
        yield ask


@asynccontextmanager
async def agents_sdk(model: AsyncOpenAI, server: list[str]) -> AsyncIterator[Ask]:
    from agents import Agent, OpenAIChatCompletionsModel, Runner, set_tracing_disabled
    from agents.mcp import MCPServerStdio

    async def ask(prompt: str) -> dict[str, Any]:
        result = await Runner.run(agent, prompt)
        return {"output": result.final_output, "transcript": result.to_input_list()}

    set_tracing_disabled(True)
    async with MCPServerStdio({"command": server[0], "args": server[1:]}, cache_tools_list=True) as tools:
        agent = Agent(name="bench", model=OpenAIChatCompletionsModel("bench", model), mcp_servers=[tools])
        yield ask


PEERS = {"lean": lean_loop, "lean-isolated": partial(lean_loop, isolated=True), "agents": agents_sdk}


async def main(peer: str, url: str, source: str, target: str, concurrency: str, *server: str) -> None:
    async def work() -> None:
        for row in map(json.loads, rows):
            output.write(json.dumps({"id": row["id"], **await ask(row["prompt"])}) + "\n")

    async with AsyncOpenAI(base_url=url, api_key="unused") as model, PEERS[peer](model, list(server)) as ask:
        await ask("warm up")
        with open(source) as rows, open(target, "w") as output:
            start = perf_counter()
            await asyncio.gather(*(work() for _ in range(int(concurrency))))
        print(perf_counter() - start)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
