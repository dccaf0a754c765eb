"""Open, edit, refresh and close a session many times. Exits with 1 unless the host's footprint stays flat."""

from __future__ import annotations

import argparse
import asyncio
import gc
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import psutil

import ferrule

#: A leak of two kilobytes a cycle would pass this over a thousand cycles.
GROWTH_TARGET_KIB = 2048


class Footprint(NamedTuple):
    processes: int
    descriptors: int
    threads: int
    kib: int


def footprint() -> Footprint:
    gc.collect()
    host = psutil.Process()
    return Footprint(
        len(host.children(recursive=True)), host.num_fds(), host.num_threads(), host.memory_info().rss >> 10
    )


def grown(first: Footprint, last: Footprint) -> list[str]:
    # The pool that launches servers grows by a thread or two when launches first overlap.
    most = first._replace(kib=first.kib + GROWTH_TARGET_KIB, threads=first.threads + 2)
    return [name for name in Footprint._fields if getattr(last, name) > getattr(most, name)]


async def cycle(agent: Path, server: dict[str, Any], number: int) -> None:
    """One server is kept, one is changed, and one is removed."""

    def declare(name: str, **keys: Any) -> Path:
        (path := agent / "agent" / "mcp" / f"{name}.yaml").write_text(json.dumps(server | keys))
        return path

    *_, removed = map(declare, ("kept", "changed", "removed"))
    async with ferrule.connect(agent, approve=lambda request: ferrule.Decision.SESSION) as session:
        declare("changed", env={"CYCLE": str(number)})
        removed.unlink()
        await session.refresh()
        ids = dict.fromkeys(tool.server for tool in session.tools)
        replies = [(await session.call(f"{name}__echo", {"text": name})).text for name in ids]
        if replies != ["changed", "kept"]:
            raise RuntimeError(f"cycle {number} went wrong: {replies} {session.diagnostics}")


def run(agent: Path, server: dict[str, Any], cycles: int, samples: int) -> list[Footprint]:
    """The footprint after each of `samples` equal parts of the run. The first part is the warm-up."""
    (agent / "agent" / "mcp").mkdir(parents=True)
    (agent / "agent.yaml").write_text("capabilities:\n  defaults: ['mcp.connect:*', 'mcp.call:*']\n")

    async def measure() -> list[Footprint]:
        footprints = []
        for number in range(1, cycles + 1):
            await cycle(agent, server, number)
            if number % (cycles // samples) == 0:
                footprints.append(footprint())
        return footprints

    return asyncio.run(measure())


def main() -> int:
    import servers

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cycles", type=int, default=1000)
    cycles = max(parser.parse_args().cycles, 10)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FERRULE_HOME"] = os.path.join(folder, "home")
        footprints = run(Path(folder, "agent"), {"command": servers.command()[0]}, cycles, 10)
    print("cycles", *Footprint._fields, sep="\t")
    for part, each in enumerate(footprints, 1):
        print(part * (cycles // 10), *each, sep="\t")
    leaks = grown(footprints[0], footprints[-1])
    print(f"grew: {', '.join(leaks)}" if leaks else "flat")
    return bool(leaks)


if __name__ == "__main__":
    sys.exit(main())
