"""Check `ferrule bench` itself: that its figures are right, its rate against the TypeScript SDK's, and its memory.

Prints a Markdown table with each figure beside its target. Exits with 1 if one is missed.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from time import perf_counter
from typing import Any

import race
import servers
import timing
from timing import Job, Stage, copies

IN_FLIGHT, LEAST_RATIO = 64, 8
SERVERS, MOST_MIB = 1000, 200


def bench(stage: Stage, seconds: float, *flags: object) -> tuple[dict[str, Any], float]:
    """The command's report, and its peak memory in MiB as the system saw it."""
    call = ["--tool", "s0__echo", "--args", '{"text": "hello"}', "--duration", seconds]
    command = [timing.FERRULE, "bench", stage.agent, "--yes", "--json", *call, *flags]
    env = os.environ | {"FERRULE_HOME": str(stage.folder / "home")}
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, env=env) as process:
        assert process.stdout is not None
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status or (report := json.loads(printed))["errors"]:
        raise timing.ClientFailed(f"wait status {status}: {printed[:200]!r}")
    return report, usage.ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10)


def delay(stage: Stage, seconds: float, _: Path | None) -> bool:
    from mcp import Client, StdioServerParameters

    async def median_ms(program: str, *args: str) -> float:
        samples: list[float] = []
        async with Client(StdioServerParameters(command=program, args=list(args))) as client:
            while sum(samples) < seconds:
                started = perf_counter()
                await client.call_tool("echo", {"text": "hello"})
                samples.append(perf_counter() - started)
        return statistics.median(samples) * 1000

    stage.assign(job := Job(copies(1, "--delay-ms", 10)))
    ours, theirs = bench(stage, seconds)[0]["latency_ms"]["p50"], asyncio.run(median_ms(*job.servers["s0"]))
    measured = f"p50 **{ours:.2f} ms** against {theirs:.2f} (Python SDK)"
    return verdict("A 10 ms delay", measured, "within 10%", abs(ours / theirs - 1) <= 0.1)


def stall(stage: Stage, *_: object) -> bool:
    stage.assign(Job(copies(1, "--stall-ms", 1000, "--stall-every-ms", 5000)))
    latency = bench(stage, 5, "--rate", 1000)[0]["latency_ms"]
    measured = f"p50 {latency['p50']:.2f} ms, p99 **{latency['p99']:.0f} ms**"
    # A fifth of the calls wait for up to a second, evenly, so the slowest hundredth wait for 950 ms or more.
    return verdict("A stall of 1 s in 5, open loop", measured, "950 ms, within 10%", abs(latency["p99"] - 950) <= 95)


def count(stage: Stage, seconds: float, _: Path | None) -> bool:
    import ferrule
    from ferrule.bench import Bench, Call

    async def both_counts() -> tuple[int, int]:
        async with ferrule.connect(
            {"mcpServers": {"s0": {"command": str(servers.build())}}}, home=stage.folder
        ) as session:
            run = Bench([Call("s0__echo", {"text": "hello"})], concurrency=IN_FLIGHT, duration=seconds)
            report = await run.run(session)
            return report.calls + report.warmup_calls, int((await session.call("s0__count")).text)

    ours, theirs = asyncio.run(both_counts())
    return verdict("Calls counted", f"**{ours:,}** against the server's {theirs:,}", "equal", ours == theirs)


def speed(stage: Stage, seconds: float, _: Path | None) -> bool:
    stage.assign(Job(copies(1), in_flight=IN_FLIGHT))
    peer = race.set_up("typescript")

    def prepare(client: str) -> race.Timer:
        if client == peer:
            return stage.worker("typescript", seconds)
        return lambda: bench(stage, seconds, "--concurrency", IN_FLIGHT)[0]["calls_per_second"]

    ours, theirs = (rate or 0 for rate in timing.take_turns(["ferrule bench", peer], prepare).values())
    ratio = ours / theirs if theirs else 0
    measured = f"{timing.figure(ours)} calls/s against {timing.figure(theirs)} ({peer}): **{ratio:.1f}x**"
    return verdict(f"{IN_FLIGHT} in flight", measured, f"{LEAST_RATIO}x", ratio >= LEAST_RATIO)


def scale(stage: Stage, seconds: float, page: Path | None) -> bool:
    stage.assign(Job(copies(1)))
    report, mib = bench(stage, seconds * 3, "--copies", SERVERS, "--html", page or stage.folder / "report.html")
    answering = sum(server["calls"] > 0 for server in report["servers"])
    measured = f"{answering:,} answering, {timing.figure(report['calls_per_second'])} calls/s, **{mib:.0f} MiB**"
    return verdict(f"{SERVERS:,} stdio servers", measured, f"{MOST_MIB} MiB", answering == SERVERS and mib < MOST_MIB)


def verdict(title: str, measured: str, target: str, met: bool) -> bool:
    timing.print_row(title, measured, target + ("" if met else " **missed**"))
    return met


def main() -> int:
    checks = {"delay": delay, "stall": stall, "count": count, "speed": speed, "scale": scale}
    parser = argparse.ArgumentParser(description=__doc__)
    timing.add_choices(parser, "--only", checks)
    parser.add_argument("--seconds", type=float, default=1, help="length of a round")
    parser.add_argument("--html", type=Path, metavar="FILE", help="keep the report of the 1,000 servers")
    args = parser.parse_args()
    timing.print_header("Workload", "Measured", "Target")
    met = []
    for name in args.only:
        with timing.new_stage() as stage:
            met.append(checks[name](stage, args.seconds, args.html))
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
