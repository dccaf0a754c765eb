"""One Python client doing one job, in a process of its own: `drivers.py CLIENT JOB_FILE [--once]`.

It prints `ready`, then answers each number of seconds on stdin with a round of that length, as three numbers: the calls
made (or servers connected), the seconds they took, and this process's CPU seconds over the same time.
With `--once` it connects, makes one call and ends. `peers/typescript.mjs` and `peers/rmcp` do the same for their SDKs.
Imports are few and late, since one row times this file from start to end.
"""

from __future__ import annotations

import asyncio
import json
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from operator import attrgetter
from time import perf_counter, process_time
from typing import Any, NamedTuple

#: A `timing.Job` as JSON, with the agent folder that declares its servers.
Job = dict[str, Any]
Reader = Callable[[Any], object]


class Connected(NamedTuple):
    """A client with every server's tools listed."""

    #: For each server, a function from arguments to the result of the job's tool.
    callers: list[Callable[[dict[str, Any]], Any]]
    read: Reader
    tool_count: int


Connect = Callable[[Job], AbstractAsyncContextManager[Connected]]

FERRULE_READERS: dict[str, Reader] = {
    "echo": attrgetter("text"),
    "reflect": attrgetter("structured"),
    "image": lambda result: len(result.content[0]["data"]),
}
SDK_READERS: dict[str, Reader] = {
    "echo": lambda result: result.content[0].text,
    "reflect": attrgetter("structured_content"),
    "image": lambda result: len(result.content[0].data),
}


def ferrule_options(job: Job) -> dict[str, Any]:
    import ferrule

    options: dict[str, Any] = {"approve": ferrule.approve_all, **job["options"]}
    if any(isinstance(address, str) for address in job["servers"].values()):
        options["allow_private"] = ["127.0.0.1"]
    if job["ca_file"]:
        options["ca_bundle"] = job["ca_file"]
    return options


def from_session(session: Any, job: Job) -> Connected:
    if session.diagnostics:
        raise RuntimeError(f"a server was skipped: {session.diagnostics[0]}")
    callers: list[Any] = [partial(session.call, f"{server}__{job['tool']}") for server in job["servers"]]
    return Connected(callers, FERRULE_READERS[job["tool"]], len(session.tools))


@asynccontextmanager
async def connect_ferrule(job: Job) -> AsyncIterator[Connected]:
    import ferrule

    async with ferrule.connect(job["agent"], **ferrule_options(job)) as session:
        yield from_session(session, job)


@asynccontextmanager
async def connect_ferrule_sync(job: Job) -> AsyncIterator[Connected]:
    """Blocks the loop, which has nothing else to do."""
    import ferrule

    with ferrule.connect_sync(job["agent"], **ferrule_options(job)) as session:
        yield from_session(session, job)


@asynccontextmanager
async def connect_sdk(job: Job) -> AsyncIterator[Connected]:
    from mcp import Client, StdioServerParameters

    def transport(address: Any) -> Any:
        if not isinstance(address, str):
            return StdioServerParameters(command=address[0], args=address[1:])
        if not job["ca_file"]:
            return address
        import httpx2
        from mcp.client.streamable_http import streamable_http_client

        return streamable_http_client(address, http_client=httpx2.AsyncClient(verify=tls_context(job)))

    # A client must be closed by the task that opened it, so opening many at once takes a task for each.
    async def hold_open(address: Any) -> None:
        async with Client(transport(address), mode=job["peer_mode"]) as client:
            opened.put_nowait((client, len((await client.list_tools()).tools)))
            await finished.wait()

    opened: asyncio.Queue[tuple[Client, int]] = asyncio.Queue()
    finished = asyncio.Event()
    async with asyncio.TaskGroup() as tasks:
        for address in job["servers"].values():
            tasks.create_task(hold_open(address))
        clients = [await opened.get() for _ in job["servers"]]
        callers: list[Any] = [partial(client.call_tool, job["tool"]) for client, _ in clients]
        yield Connected(callers, SDK_READERS[job["tool"]], sum(count for _, count in clients))
        finished.set()


@asynccontextmanager
async def connect_fastmcp(job: Job) -> AsyncIterator[Connected]:
    from fastmcp import Client
    from fastmcp.client.group import ClientGroup
    from fastmcp.client.transports import StdioTransport, StreamableHttpTransport

    def transport(address: Any) -> Any:
        if isinstance(address, str):
            return StreamableHttpTransport(address, verify=tls_context(job) if job["ca_file"] else None)
        return StdioTransport(address[0], address[1:], keep_alive=False)

    clients = {name: Client(transport(address), mode=job["peer_mode"]) for name, address in job["servers"].items()}
    async with ClientGroup(clients) as group:
        tools = await group.list_tools()
        # Straight to each client and for the raw result: no routing, and no second parse.
        callers: list[Any] = [partial(client.call_tool_mcp, job["tool"]) for client in clients.values()]
        yield Connected(callers, SDK_READERS[job["tool"]], len(tools))


def tls_context(job: Job) -> Any:
    import ssl

    return ssl.create_default_context(cafile=job["ca_file"])


CLIENTS: dict[str, Connect] = {
    "ferrule": connect_ferrule,
    "ferrule-sync": connect_ferrule_sync,
    "sdk": connect_sdk,
    "fastmcp": connect_fastmcp,
}


class Lane:
    """One caller, with one call in flight at a time."""

    def __init__(self, connected: Connected, job: Job, number: int) -> None:
        self.call = connected.callers[number % len(connected.callers)]
        self.read = connected.read
        self.arguments = self.expected = job["arguments"]
        if job["tool"] == "echo":  # Each lane has its own text, so a reply that reaches the wrong one is noticed.
            self.expected = f"{self.arguments['text']}{number}"
            self.arguments = {"text": self.expected}
        elif job["tool"] == "image":
            self.expected = self.arguments["bytes"] // 3 * 4

    async def run(self, deadline: float) -> int:
        call, read, arguments, expected = self.call, self.read, self.arguments, self.expected
        calls = 1
        while read(await call(arguments)) == expected:
            if perf_counter() > deadline:
                return calls
            calls += 1
        raise RuntimeError("a reply was wrong")

    def run_blocking(self, deadline: float) -> int:
        call, read, arguments, expected = self.call, self.read, self.arguments, self.expected
        calls = 1
        while read(call(arguments)) == expected:
            if perf_counter() > deadline:
                return calls
            calls += 1
        raise RuntimeError("a reply was wrong")


class Tally:
    """What the timed parts of a round add up to."""

    def __init__(self) -> None:
        self.count, self.wall, self.cpu = 0, 0.0, 0.0

    def start(self) -> None:
        self._cpu_before, self._started = process_time(), perf_counter()

    def stop(self, count: int) -> None:
        self.wall += perf_counter() - self._started
        self.cpu += process_time() - self._cpu_before
        self.count += count

    def __str__(self) -> str:
        return f"{self.count} {self.wall} {self.cpu}"


async def time_calls(lanes: list[Lane], seconds: float, blocking: bool) -> Tally:
    tally, deadline = Tally(), perf_counter() + seconds
    tally.start()
    if blocking:
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(len(lanes)) as threads:
            calls = sum(threads.map(lambda lane: lane.run_blocking(deadline), lanes))
    else:
        calls = sum(await asyncio.gather(*(lane.run(deadline) for lane in lanes)))
    tally.stop(calls)
    return tally


async def time_connections(connect: Connect, job: Job, seconds: float) -> Tally:
    """Times from nothing to every tool listed. Closing is left out."""
    tally, deadline = Tally(), perf_counter() + seconds
    while not tally.count or perf_counter() < deadline:
        tally.start()
        async with connect(job) as connected:
            tally.stop(len(job["servers"]))
        if connected.tool_count != job["listed_tools"]:
            raise RuntimeError(f"{connected.tool_count} tools were listed, not {job['listed_tools']}")
    return tally


def rounds() -> Iterator[float]:
    print("ready", flush=True)
    return map(float, sys.stdin)


async def main(client: str, job: Job, once: bool) -> None:
    connect, blocking = CLIENTS[client], client.endswith("-sync")
    if job["listed_tools"] and not once:
        for seconds in rounds():
            print(await time_connections(connect, job, seconds), flush=True)
        return
    async with connect(job) as connected:
        lanes = [Lane(connected, job, number) for number in range(job["in_flight"])]
        if once:
            await lanes[0].run(deadline=0)
            return
        for seconds in rounds():
            print(await time_calls(lanes, seconds, blocking), flush=True)


if __name__ == "__main__":
    with open(sys.argv[2], "rb") as job_file:
        asyncio.run(main(sys.argv[1], json.load(job_file), once="--once" in sys.argv))
