"""Time each kind of input through each interface, at its usual size and at ten times that, beside the Python SDK.

Flags a row where ferrule is behind, or where its time grows faster than the input, and then exits with 1.
The async and blocking APIs are held against the SDK's async one; the command, against a script on the SDK.
"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import timing
from timing import SDK_SERVER, Job, Stage, copies

#: Each interface's client, and the one that it is held against.
INTERFACES = {"async": ("ferrule", "sdk"), "sync": ("ferrule-sync", "sdk"), "cli": ("ferrule-cli", "sdk-script")}
SCALE = 10
#: Growth a little above SCALE is noise, or an input that has outgrown a cache.
GROWTH_LIMIT = 1.3 * SCALE

NON_LATIN = "工具调用の結果 вызов инструмента استدعاء الأداة उपकरण 🔧\n"


def deep_records(count: int) -> dict[str, Any]:
    def record(number: int, depth: int) -> dict[str, Any]:
        children = [record(number, depth - 1)] if depth else []
        return {"id": number, "score": depth / 8, "open": depth % 2 == 0, "owner": None, "children": children}

    return {"records": [record(number, depth=15) for number in range(count)]}


def text_of(sample: str, size: int) -> dict[str, str]:
    return {"text": sample * (size // len(sample.encode()))}


@dataclass(frozen=True)
class Case:
    #: What the size counts.
    unit: str
    usual_size: int
    job: Callable[[Stage, int], Job]
    interfaces: tuple[str, ...] = tuple(INTERFACES)
    rounds: int = 3


CASES = {
    "structured": Case("records 32 levels deep", 100, lambda _, n: Job(copies(1), "reflect", deep_records(n))),
    "image": Case("bytes of image", 300_000, lambda _, n: Job(copies(1), "image", {"bytes": n})),
    "non-latin": Case("bytes of non-Latin text", 100_000, lambda _, n: Job(copies(1), "echo", text_of(NON_LATIN, n))),
    "tools": Case("tools listed", 1_000, lambda _, n: Job(copies(1, "--tools", n), listed_tools=n)),
    "declarations": Case("servers connected", 100, lambda _, n: Job(copies(n), listed_tools=4 * n), rounds=1),
    "sse": Case(
        "bytes in an SSE reply",
        10_000,
        lambda stage, n: Job(stage.listen("--sse"), "echo", text_of("An ordinary line of text.\n", n)),
    ),
    "legacy-connect": Case(
        "legacy servers connected", 10, lambda _, n: Job(copies(n, "--era", "legacy"), listed_tools=4 * n)
    ),
    "legacy-calls": Case(
        "calls at once to a legacy server",
        1,
        lambda _, n: Job(copies(1, "--era", "legacy"), in_flight=n),
        ("async", "sync"),
    ),
    "threads": Case("threads with a call each", 8, lambda _, n: Job(copies(1), in_flight=n), ("sync",)),
    "python-server": Case("calls at once to a Python SDK server", 1, lambda _, n: Job({"s0": SDK_SERVER}, in_flight=n)),
}


def ferrule_command(stage: Stage, job: Job) -> Callable[[], float]:
    flags = ["--yes", "--allow-private", "127.0.0.1"]
    last_server = list(job.servers)[-1]
    if job.listed_tools:
        return stage.command([timing.FERRULE, "tools", str(stage.agent), *flags], expect=f"{last_server}__echo")
    command = [timing.FERRULE, "call", str(stage.agent), f"{last_server}__{job.tool}", "--args", "-", *flags]
    expect = job.arguments.get("text", '"children"')
    if job.tool == "image":  # An image has no text to print.
        command, expect = [*command, "--json"], "image/png"
    return stage.command(command, expect, stdin=json.dumps(job.arguments, ensure_ascii=False))


def milliseconds(case: Case, size: int, clients: list[str], seconds: float) -> dict[str, float | None]:
    """What each client takes for the whole input: a command's run, every server's connection, or a call a lane."""
    with timing.new_stage() as stage:
        job = case.job(stage, size)
        stage.assign(job)

        def prepare(client: str) -> Callable[[], float]:
            if client == "ferrule-cli":
                return ferrule_command(stage, job)
            if client == "sdk-script":
                return stage.command([*stage.driver("sdk"), "--once"])
            run_round = stage.worker(client, seconds)
            return lambda: run_round() / (len(job.servers) * job.in_flight)

        rates = timing.take_turns(clients, prepare, case.rounds)
    return {client: 1000 / rate if rate else None for client, rate in rates.items()}


def run(name: str, interfaces: list[str], seconds: float) -> list[str]:
    """Print the case's rows, and return what is wrong with them."""
    case, problems = CASES[name], []
    wanted = [interface for interface in case.interfaces if interface in interfaces]
    if not wanted:
        return []
    clients = list(dict.fromkeys(client for interface in wanted for client in INTERFACES[interface]))
    usual, large = (milliseconds(case, case.usual_size * scale, clients, seconds) for scale in (1, SCALE))
    for interface in wanted:
        cells, flags = compare([times[client] for times in (usual, large) for client in INTERFACES[interface]])
        timing.print_row(
            f"{case.unit}: {case.usual_size:,}", interface, *cells, ", ".join(f"**{flag}**" for flag in flags)
        )
        problems += [f"{name} ({interface}): {flag}" for flag in flags]
    return problems


def compare(times: list[float | None]) -> tuple[list[str], list[str]]:
    """The cells and flags for ferrule's and the SDK's times, at the usual size and then the large one."""
    cells = [timing.figure(time) if time else "failed" for time in times]
    ours, theirs, ours_large, theirs_large = times
    if not (ours and theirs and ours_large and theirs_large):
        return [*cells, "", ""], ["failed"]
    ratios, growth = (theirs / ours, theirs_large / ours_large), ours_large / ours
    flags = {"behind": min(ratios) < 1, "superlinear": growth > GROWTH_LIMIT}
    cells += [", ".join(f"{ratio:.1f}x" for ratio in ratios), f"{growth:.1f}x"]
    return cells, [flag for flag, raised in flags.items() if raised]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    timing.add_choices(parser, "--only", CASES)
    timing.add_choices(parser, "--interfaces", INTERFACES)
    parser.add_argument("--seconds", type=float, default=0.2, help="length of the warm-up and of each round")
    args = parser.parse_args()

    times = ("ferrule (ms)", "SDK (ms)", f"ferrule, {SCALE}x input", f"SDK, {SCALE}x input")
    timing.print_header("Usual input", "Interface", *times, "Lead", "Growth", "Flags")
    problems = [problem for name in args.only for problem in run(name, args.interfaces, args.seconds)]
    print("", *(problems or ["No row is behind the SDK or grows faster than its input."]), sep="\n")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
