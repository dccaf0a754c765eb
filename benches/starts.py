"""What real servers cost to start: `ferrule call` among many, a lazy opening, and a restart without a launcher."""

from __future__ import annotations

import json
import os
import signal
import statistics
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import psutil

import ferrule
import timing

SDK_SERVER = {"command": timing.SDK_SERVER[0], "args": timing.SDK_SERVER[1:]}
UVX = str(Path(sys.executable).with_name("uvx"))
#: Each launcher's declaration, and a call that its server answers.
LAUNCHERS: dict[str, tuple[dict[str, Any], str, dict[str, str]]] = {
    "npx": ({"command": "npx", "args": ["-y", "@modelcontextprotocol/server-everything"]}, "echo", {"message": "hi"}),
    "uvx": ({"command": UVX, "args": ["mcp-server-time"]}, "get_current_time", {"timezone": "UTC"}),
}
#: What a launcher needs to find its registry.
PASS_ENV = [name for name in os.environ if name.upper().startswith(("NPM_CONFIG_", "UV_"))]
ROUNDS = 5


def milliseconds(work: Callable[[], object]) -> float:
    started = perf_counter()
    work()
    return (perf_counter() - started) * 1000


def median(work: Callable[[], object]) -> str:
    work()
    return timing.figure(statistics.median(milliseconds(work) for _ in range(ROUNDS)))


def among_many(folder: Path) -> None:
    def declared(count: int) -> Path:
        path = folder / f"{count}.json"
        path.write_text(json.dumps({"mcpServers": {f"s{number}": SDK_SERVER for number in range(count)}}))
        return path

    def command(*words: object) -> str:
        return median(lambda: subprocess.run([timing.FERRULE, *map(str, words)], capture_output=True, check=True))

    one, twelve = declared(1), declared(12)
    calls = (command("call", source, "s0__echo", "text=hi") for source in (one, twelve))
    timing.print_row("`ferrule call`: 1 Python SDK server declared; 12", *calls)
    timing.print_row(
        "`ferrule tools` on those 12; with `--lazy`", command("tools", twelve), command("tools", twelve, "--lazy")
    )


def start_and_restart(server: dict[str, Any], tool: str, arguments: dict[str, str]) -> tuple[float, float]:
    exited = threading.Event()

    def on_event(event: ferrule.Event) -> None:
        if event.kind == "exited":
            exited.set()

    started = perf_counter()
    with ferrule.connect_sync({"mcpServers": {"s": server}}, on_event=on_event, pass_env=PASS_ENV) as session:
        session.call(f"s__{tool}", arguments)
        first = (perf_counter() - started) * 1000
        for child in psutil.Process().children():
            if "ferrule-guardian" not in child.cmdline():
                os.killpg(child.pid, signal.SIGKILL)
        exited.wait()
        return first, milliseconds(lambda: session.call(f"s__{tool}", arguments))


def main() -> None:
    timing.print_header("Two cases", "The first (ms)", "The second (ms)")
    with timing.new_stage() as stage:
        os.environ["FERRULE_HOME"] = str(stage.folder / "home")
        among_many(stage.folder)
        for name, launcher in LAUNCHERS.items():
            # The first round fills the launcher's cache.
            rounds = [start_and_restart(*launcher) for _ in range(ROUNDS + 1)][1:]
            figures = (timing.figure(statistics.median(column)) for column in zip(*rounds, strict=True))
            timing.print_row(f"`{name} {launcher[0]['args'][-1]}`, to its first reply: a start; a restart", *figures)


if __name__ == "__main__":
    main()
