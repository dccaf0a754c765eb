"""Measure the host's own memory: for each idle server, and over a million calls. Exits with 1 on a missed target."""

from __future__ import annotations

import argparse
import asyncio
import gc
import os
import sys
from pathlib import Path
from typing import Any

import psutil

import ferrule
import servers
import timing

IDLE_SERVER_TARGET_KIB = 100
#: A leak of the smallest allocation on every tenth call would pass this over a million calls.
GROWTH_TARGET_KIB = 1024
IN_FLIGHT = 50
SAMPLES = 10


def resident_kib() -> float:
    gc.collect()
    return float(psutil.Process().memory_info().rss / 1024)


async def echo(session: Any, server: str, numbers: range) -> None:
    for number in numbers:
        text = f"call {number}"
        if (await session.call(f"{server}__echo", {"text": text})).text != text:
            raise RuntimeError("a reply was wrong")


async def kib_for_each_idle_server(folder: Path, count: int, tools: int) -> float:
    """A first session pays for imports and the runtime. Each server is called once, so its buffers exist."""
    many = timing.copies(count, "--tools", tools)
    first_agent = servers.write_agent(folder / "first", timing.copies(1))
    second_agent = servers.write_agent(folder / "second", many)
    async with ferrule.connect(first_agent, approve=ferrule.approve_all) as first:
        await echo(first, "s0", range(1))
        before = resident_kib()
        async with ferrule.connect(second_agent, approve=ferrule.approve_all) as second:
            for server in many:
                await echo(second, server, range(1))
            return (resident_kib() - before) / count


async def kib_over_calls(folder: Path, calls: int) -> list[float]:
    """Resident memory after a warm-up, and after each tenth of the calls."""
    samples, step = [], calls // SAMPLES
    agent = servers.write_agent(folder / "busy", timing.copies(1))
    async with ferrule.connect(agent, approve=ferrule.approve_all) as session:
        for start in range(0, calls + 1, step):
            lanes = (range(start + lane, start + step, IN_FLIGHT) for lane in range(IN_FLIGHT))
            await asyncio.gather(*(echo(session, "s0", numbers) for numbers in lanes))
            samples.append(resident_kib())
    return samples


def report(title: str, kib: float, target: int) -> bool:
    met = kib < target
    timing.print_row(title, timing.figure(kib), f"under {target:,}" + ("" if met else " **missed**"))
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--servers", type=int, default=500)
    parser.add_argument("--tools", type=int, default=10, help="tools that each idle server lists")
    parser.add_argument("--calls", type=int, default=1_000_000)
    args = parser.parse_args()
    if min(args.servers, args.tools, args.calls // SAMPLES) < 1:
        parser.error(f"it takes at least one server, one tool and {SAMPLES} calls")

    with timing.new_stage() as stage:
        os.environ["FERRULE_HOME"] = str(stage.folder / "home")
        # Calls go first: memory that 500 servers had freed could hide a leak.
        samples = asyncio.run(kib_over_calls(stage.folder, args.calls))
        idle = asyncio.run(kib_for_each_idle_server(stage.folder, args.servers, args.tools))

    timing.print_header("Host memory", "KiB", "Target")
    small = report(f"Each of {args.servers:,} idle servers with {args.tools} tools", idle, IDLE_SERVER_TARGET_KIB)
    flat = report(f"Growth over {args.calls:,} calls", max(samples) - samples[0], GROWTH_TARGET_KIB)
    print("\nResident MiB during the calls:", ", ".join(f"{kib / 1024:.1f}" for kib in samples))
    return not (small and flat)


if __name__ == "__main__":
    sys.exit(main())
