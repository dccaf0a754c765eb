"""Race ferrule (governed YAML, gate on) against the Python SDK, FastMCP and the TypeScript SDK.

Prints a Markdown table with each ratio beside its target. Exits with 1 if a client fails or a target is missed.
"""

from __future__ import annotations

import argparse
import json
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import timing
from timing import Job, Stage, copies

PEERS = {"sdk": "Python SDK", "fastmcp": "FastMCP", "typescript": "TypeScript SDK"}
NODE_PROJECT = timing.HERE / "peers"
TYPESCRIPT_SDK = NODE_PROJECT / "node_modules" / "@modelcontextprotocol" / "sdk" / "package.json"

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


def over_tls(stage: Stage) -> Job:
    ca_file = str(stage.folder / "ca.pem")
    return Job(stage.listen("--tls", ca_file), in_flight=64, ca_file=ca_file)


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


SDK = ("sdk",)
ROWS = {
    "stdio": Row("stdio, one at a time", 2),
    "stdio-64": Row("stdio, 64 in flight", 2.5, lambda _: Job(copies(1), in_flight=64)),
    "servers": Row("100 servers, 200 in flight", 2.5, lambda _: Job(copies(100), in_flight=200)),
    "large": Row("1 MiB of quoted text, echoed", 2, lambda _: Job(copies(1), arguments={"text": QUOTED_MIB})),
    "connect": Row(
        "Connecting 100 servers of 50 tools",
        2,
        lambda _: Job(copies(100, "--tools", 50), listed_tools=100 * 50),
        unit="servers/s",
    ),
    "http": Row("HTTP, one at a time", 4, lambda stage: Job(stage.listen("--http"))),
    "http-64": Row("HTTP, 64 in flight", 15, lambda stage: Job(stage.listen("--http"), in_flight=64)),
    "tls-64": Row("HTTPS, 64 in flight", None, over_tls),
    "sync": Row("Blocking API, one at a time", 8, timer=blocking, peers=SDK, rivals=SDK),
    "import": Row("Start, import and first call", 3, timer=first_call, unit="ms", rivals=SDK),
    "help": Row("`ferrule --help`, against `import mcp.client`", 6, timer=start_up, unit="ms", peers=SDK, rivals=SDK),
}


def run(row: Row, peers: list[str], seconds: float) -> dict[str, Any]:
    clients = ["ferrule", *(peer for peer in row.peers if peer in peers)]
    with timing.new_stage() as stage:
        # The Python peers are a few percent faster in the legacy era, whose messages are shorter.
        stage.assign(replace(row.job(stage), peer_mode="legacy"))
        rates = timing.take_turns(clients, lambda client: row.timer(stage, client, seconds))

    ours, rivals = rates["ferrule"], {peer: rate for peer in row.rivals if (rate := rates.get(peer))}
    rival = max(rivals, key=rivals.__getitem__, default=None)
    ratio = ours / rivals[rival] if ours and rival else None
    return {
        "title": row.title,
        "unit": row.unit,
        "figures": {client: 1000 / rate if rate and row.unit == "ms" else rate for client, rate in rates.items()},
        "rival": rival,
        "ratio": ratio,
        "target": row.target,
        "missed": bool(ratio and row.target and ratio < row.target),
    }


def print_result(result: dict[str, Any], peers: list[str]) -> None:
    figures = {client: timing.figure(value) if value else "failed" for client, value in result["figures"].items()}
    timing.print_row(
        f"{result['title']} ({result['unit']})",
        *(figures.get(client, "") for client in ["ferrule", *peers]),
        f"**{result['ratio']:.1f}x** {PEERS[result['rival']]}" if result["ratio"] else "",
        (f"{result['target']:g}x" if result["target"] else "") + (" **missed**" if result["missed"] else ""),
    )


def set_up(peer: str) -> str:
    """Install the peer if that falls to us, and return its name and version."""
    if peer != "typescript":
        return f"{PEERS[peer]} {version('mcp' if peer == 'sdk' else peer)}"
    if not TYPESCRIPT_SDK.exists():
        npm = ["npm", "install", "--no-package-lock", "--ignore-scripts", "--no-audit", "--no-fund"]
        subprocess.run(npm, cwd=NODE_PROJECT, stdout=sys.stderr, check=True)
    return f"{PEERS[peer]} {json.loads(TYPESCRIPT_SDK.read_bytes())['version']}"


def describe_machine(peers: list[str]) -> str:
    parts = [f"{platform.system()} {platform.machine()}", f"{os.cpu_count()} cores"]
    parts.append(f"Python {platform.python_version()}")
    if "typescript" in peers:
        parts.append(f"Node {subprocess.check_output(['node', '--version'], text=True).strip().lstrip('v')}")
    return ", ".join(parts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    timing.add_choices(parser, "--only", ROWS)
    timing.add_choices(parser, "--peers", PEERS)
    parser.add_argument("--seconds", type=float, default=1, help="length of the warm-up and of each of three rounds")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here, for chart.py")
    args = parser.parse_args()
    if "typescript" in args.peers and not shutil.which("npm"):
        parser.error("the TypeScript SDK needs Node and npm: install them, or pass --peers sdk,fastmcp")

    clients = {"ferrule": "ferrule"} | {peer: set_up(peer) for peer in args.peers}
    machine = describe_machine(args.peers)
    timing.print_header("Workload", *clients.values(), "Ratio", "Target")
    results = {}
    for name in args.only:
        results[name] = run(ROWS[name], args.peers, args.seconds)
        print_result(results[name], args.peers)
    print(f"\nMedian of three rounds. {machine}.")
    if args.json:
        report = {"version": 1, "machine": machine, "clients": clients, "rows": results}
        args.json.write_text(json.dumps(report, indent=2) + "\n")
    return any(result["missed"] or None in result["figures"].values() for result in results.values())


if __name__ == "__main__":
    sys.exit(main())
