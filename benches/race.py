"""Race ferrule (governed YAML, gate on) against the Python SDK, FastMCP, the TypeScript SDK and rmcp.

Prints a Markdown table with each ratio beside its target. Exits with 1 if a client fails or a target is missed.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tomllib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import timing
from timing import SDK_SERVER, Job, Stage, copies

PEERS = {"sdk": "Python SDK", "fastmcp": "FastMCP", "typescript": "TypeScript SDK", "rmcp": "rmcp"}
#: A peer that runs in several ways takes a turn in each, and the fastest counts.
VARIANTS = {"rmcp": ("rmcp-current-thread", "rmcp-multi-thread")}
NODE_PROJECT = timing.HERE / "peers"
TYPESCRIPT_SDK = NODE_PROJECT / "node_modules" / "@modelcontextprotocol" / "sdk" / "package.json"
NODE_SERVER = ["node", str(NODE_PROJECT / "typescript_server.mjs")]

# Source code and JSON are what large results usually hold, and both are full of characters to escape.
QUOTED_LINE = 'print("a line of text, with \\"quotes\\" and a backslash or two")\n'
QUOTED_MIB = (QUOTED_LINE * (2**20 // len(QUOTED_LINE) + 1))[: 2**20]

Timer = Callable[[], float]


def steady(stage: Stage, client: str, seconds: float) -> Timer:
    return stage.worker(client, seconds)


def blocking(stage: Stage, client: str, seconds: float) -> Timer:
    """The SDK has no blocking API, and its async one is faster than any wrapper around it."""
    return stage.worker("ferrule-sync" if client == "ferrule" else client, seconds)


def first_call(stage: Stage, client: str, seconds: float) -> Timer:
    return stage.command([*stage.driver(client), "--once"])


def start_up(stage: Stage, client: str, seconds: float) -> Timer:
    if client == "ferrule":
        return stage.command([timing.FERRULE, "--help"], expect="call")
    return stage.command([sys.executable, "-c", "import mcp.client"])


def with_stock_rmcp(in_flight: int, stage: Stage) -> Job:
    return Job(stage.listen("--http"), in_flight=in_flight, peer_defaults=True)


def over_tls(stage: Stage) -> Job:
    ca_file = str(stage.folder / "ca.pem")
    return Job(stage.listen("--tls", ca_file), in_flight=64, ca_file=ca_file)


def connecting(**options: object) -> Job:
    return Job(copies(100, "--tools", 50), listed_tools=100 * 50, options=options)


@dataclass(frozen=True)
class Row:
    title: str
    #: The least ratio to the fastest of `rivals`.
    target: float | None
    job: Callable[[Stage], Job] = lambda _: Job(copies(1))
    timer: Callable[[Stage, str, float], Timer] = steady
    unit: str = "calls/s"
    peers: tuple[str, ...] = tuple(PEERS)
    rivals: tuple[str, ...] = tuple(PEERS)


SDK, RMCP = ("sdk",), ("rmcp",)
ROWS = {
    "stdio": Row("stdio, one at a time", 1.5),
    "stdio-64": Row("stdio, 64 in flight", 2, lambda _: Job(copies(1), in_flight=64)),
    "servers": Row("100 servers, 200 in flight", 2, lambda _: Job(copies(100), in_flight=200)),
    "large": Row("1 MiB of quoted text, echoed", 2, lambda _: Job(copies(1), arguments={"text": QUOTED_MIB})),
    "connect": Row("Connecting 100 servers of 50 tools", 1, lambda _: connecting(), unit="servers/s"),
    # The warm-up round stores the listings that the timed rounds offer.
    "lazy": Row("Connecting 100 servers of 50 tools, lazily", 5, lambda _: connecting(lazy=True), unit="servers/s"),
    "http": Row("HTTP, one at a time", 4, lambda stage: Job(stage.listen("--http"))),
    "http-64": Row("HTTP, 64 in flight", 6, lambda stage: Job(stage.listen("--http"), in_flight=64)),
    "http-stock": Row("HTTP, one at a time, rmcp as it comes", 4, partial(with_stock_rmcp, 1), peers=RMCP),
    "http-stock-64": Row("HTTP, 64 in flight, rmcp as it comes", 6, partial(with_stock_rmcp, 64), peers=RMCP),
    "tls-64": Row("HTTPS, 64 in flight", None, over_tls),
    "python-server": Row("Python SDK server, stdio, one at a time", None, lambda _: Job({"s0": SDK_SERVER})),
    "node-server": Row("TypeScript SDK server, stdio, one at a time", None, lambda _: Job({"s0": NODE_SERVER})),
    "sync": Row("Blocking API, one at a time", 8, timer=blocking, peers=SDK, rivals=SDK),
    "import": Row("Start, import and first call", 3, timer=first_call, unit="ms", rivals=SDK),
    "help": Row("`ferrule --help`, against `import mcp.client`", 6, timer=start_up, unit="ms", peers=SDK, rivals=SDK),
}


def measure(row: Row, clients: list[str], seconds: float) -> tuple[dict[str, float | None], dict[str, float]]:
    """Each client's median rate, and its median CPU for a call unless the row times whole processes."""
    timers: dict[str, Timer] = {}
    with timing.new_stage() as stage:
        # The peers call faster in the legacy era, whose messages are shorter.
        stage.assign(replace(row.job(stage), peer_mode="legacy"))

        def prepare(client: str) -> Timer:
            timers[client] = row.timer(stage, client, seconds)
            return timers[client]

        rates = timing.take_turns(clients, prepare)
    workers = {client: timer for client, timer in timers.items() if isinstance(timer, timing.Worker) and rates[client]}
    return rates, {client: statistics.median(worker.cpu_us) for client, worker in workers.items()}


def run(row: Row, peers: list[str], seconds: float) -> dict[str, Any]:
    clients = ["ferrule", *(peer for peer in row.peers if peer in peers)]
    variants = {client: VARIANTS.get(client, (client,)) for client in clients}
    all_rates, cpu_us = measure(row, [name for names in variants.values() for name in names], seconds)
    # A variant that failed might have been the faster one, so its failure is the peer's.
    best = {client: max(names, key=lambda name: all_rates[name] or math.inf) for client, names in variants.items()}
    rates = {client: all_rates[name] for client, name in best.items()}

    ours, rivals = rates["ferrule"], {peer: rate for peer in row.rivals if (rate := rates.get(peer))}
    rival = max(rivals, key=rivals.__getitem__, default=None)
    ratio = ours / rivals[rival] if ours and rival else None
    return {
        "title": row.title,
        "unit": row.unit,
        "figures": {client: 1000 / rate if rate and row.unit == "ms" else rate for client, rate in rates.items()},
        "cpu_us": {client: cpu_us[name] for client, name in best.items() if name in cpu_us},
        "variants": {client: name for client, name in best.items() if client in VARIANTS},
        "rival": rival,
        "ratio": ratio,
        "target": row.target,
        "missed": bool(ratio and row.target and ratio < row.target),
    }


def print_result(result: dict[str, Any], peers: list[str]) -> None:
    figures = {client: timing.figure(value) if value else "failed" for client, value in result["figures"].items()}
    cpu_us = [result["cpu_us"].get(client) for client in ("ferrule", result["rival"])]
    timing.print_row(
        f"{result['title']} ({result['unit']})",
        *(figures.get(client, "") for client in ["ferrule", *peers]),
        f"**{result['ratio']:.1f}x** {PEERS[result['rival']]}" if result["ratio"] else "",
        (f"{result['target']:g}x" if result["target"] else "") + (" **missed**" if result["missed"] else ""),
        " / ".join(timing.figure(value) if value else "-" for value in cpu_us) if any(cpu_us) else "",
    )


def set_up(peer: str) -> str:
    """Install the peer if that falls to us, and return its name and version."""
    if peer == "rmcp":
        timing.build_rmcp()
        packages = tomllib.loads((timing.RMCP_CRATE / "Cargo.lock").read_text())["package"]
        return next(f"rmcp {package['version']}" for package in packages if package["name"] == "rmcp")
    if peer != "typescript":
        return f"{PEERS[peer]} {version('mcp' if peer == 'sdk' else peer)}"
    if not TYPESCRIPT_SDK.exists():
        npm = ["npm", "install", "--no-package-lock", "--ignore-scripts", "--no-audit", "--no-fund"]
        subprocess.run(npm, cwd=NODE_PROJECT, stdout=sys.stderr, check=True)
    return f"{PEERS[peer]} {json.loads(TYPESCRIPT_SDK.read_bytes())['version']}"


def describe_machine(with_node: bool) -> str:
    parts = [f"{platform.system()} {platform.machine()}", f"{os.cpu_count()} cores"]
    parts.append(f"Python {platform.python_version()}")
    if with_node:
        parts.append(f"Node {subprocess.check_output(['node', '--version'], text=True).strip().lstrip('v')}")
    return ", ".join(parts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    timing.add_choices(parser, "--only", ROWS)
    timing.add_choices(parser, "--peers", PEERS)
    parser.add_argument("--seconds", type=float, default=1, help="length of the warm-up and of each of three rounds")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here, for chart.py")
    args = parser.parse_args()
    with_node = "typescript" in args.peers or "node-server" in args.only
    if with_node:
        if not shutil.which("npm"):
            parser.error("install Node and npm, or leave typescript out of --peers and node-server out of --only")
        set_up("typescript")

    clients = {"ferrule": "ferrule"} | {peer: set_up(peer) for peer in args.peers}
    machine = describe_machine(with_node)
    timing.print_header("Workload", *clients.values(), "Ratio", "Target", "CPU µs, ferrule / peer")
    results = {}
    for name in args.only:
        results[name] = run(ROWS[name], args.peers, args.seconds)
        print_result(results[name], args.peers)
    print(f"\nMedian of three rounds. CPU is the client's own, for a call or a server connected. {machine}.")
    if args.json:
        report = {"version": 1, "machine": machine, "clients": clients, "rows": results}
        args.json.write_text(json.dumps(report, indent=2) + "\n")
    return any(result["missed"] or None in result["figures"].values() for result in results.values())


if __name__ == "__main__":
    sys.exit(main())
