"""Check `ferrule bench` itself: its call rate against the TypeScript SDK's, and its memory with 1,000 servers.

Prints a Markdown table with each figure beside its target. Exits with 1 if one is missed.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import race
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


def speed(stage: Stage, seconds: float, _: Path | None) -> bool:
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
    report, mib = bench(stage, seconds * 3, "--copies", SERVERS, "--html", page or stage.folder / "report.html")
    answering = sum(server["calls"] > 0 for server in report["servers"])
    measured = f"{answering:,} answering, {timing.figure(report['calls_per_second'])} calls/s, **{mib:.0f} MiB**"
    return verdict(f"{SERVERS:,} stdio servers", measured, f"{MOST_MIB} MiB", answering == SERVERS and mib < MOST_MIB)


def verdict(title: str, measured: str, target: str, met: bool) -> bool:
    timing.print_row(title, measured, target + ("" if met else " **missed**"))
    return met


def main() -> int:
    checks = {"speed": speed, "scale": scale}
    parser = argparse.ArgumentParser(description=__doc__)
    timing.add_choices(parser, "--only", checks)
    parser.add_argument("--seconds", type=float, default=1, help="length of each of three rounds")
    parser.add_argument("--html", type=Path, metavar="FILE", help="keep the report of the 1,000 servers")
    args = parser.parse_args()
    timing.print_header("Workload", "Measured", "Target")
    with timing.new_stage() as stage:
        stage.assign(Job(copies(1), in_flight=IN_FLIGHT))
        met = [checks[name](stage, args.seconds, args.html) for name in args.only]
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
