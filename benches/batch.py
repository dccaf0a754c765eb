"""Race `ferrule batch`: 20 tools, and two model requests and one tool call a row. Every answer is checked.

ferrule is timed as a whole command, from launch to exit. The peers are spared their imports and first connection.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter

import servers
from timing import FERRULE, HERE, SDK_SERVER, ClientFailed, add_choices, allow_many_servers, figure, take_turns

AT_ONCE = 64


class Track:
    """An agent, a model and a folder for their files."""

    def __init__(self, folder: Path, url: str, server: list[str] | None = None) -> None:
        self._url, self._folder, self._output = url, folder, folder / "out.jsonl"
        self._server = server or servers.command("--tools", 20)
        self._agent = servers.write_agent(folder / "agent", {"bench": self._server})
        self._env = os.environ | {"FERRULE_HOME": str(folder / "home"), "NO_PROXY": "127.0.0.1", "OPENAI_API_KEY": ""}

    def ferrule(self, rows: int, *flags: object, resume: bool = False) -> tuple[float, float]:
        """Its seconds, and its peak memory in MiB."""
        if not resume:
            self._output.unlink(missing_ok=True)
        command = [FERRULE, "batch", self._agent, self._input(rows), "-o", self._output, "--yes", *flags]
        command += ["--base-url", self._url, "--model", "bench"]
        with tempfile.TemporaryFile() as log:
            start = perf_counter()
            process = subprocess.Popen(list(map(str, command)), env=self._env, stderr=log)
            _, status, usage = os.wait4(process.pid, 0)
            seconds, process.returncode = perf_counter() - start, os.waitstatus_to_exitcode(status)
            if status:
                log.seek(0)
                raise ClientFailed(log.read().decode())
        self._check(rows)
        return seconds, usage.ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10)

    def peer(self, name: str, rows: int) -> float:
        command = [sys.executable, HERE / "batch_peers.py", name, self._url, self._input(rows), self._output, AT_ONCE]
        ran = subprocess.run([*map(str, command), *self._server], env=self._env, stdout=subprocess.PIPE)
        if ran.returncode:
            raise ClientFailed(f"exit status {ran.returncode}")
        self._check(rows)
        return float(ran.stdout)

    def _input(self, rows: int) -> Path:
        path = self._folder / f"{rows}.jsonl"
        if not path.exists():
            with path.open("w") as file:
                file.writelines(f'{{"id": "row-{n}", "prompt": "say row-{n}"}}\n' for n in range(rows))
        return path

    def _check(self, rows: int) -> None:
        seen = bytearray(rows)
        with self._output.open() as lines:
            for record in map(json.loads, lines):
                if record["output"] != f"say {record['id']}":
                    raise ClientFailed(f"wrong answer: {record}")
                seen[int(record["id"].removeprefix("row-"))] += 1
        if seen.count(1) != rows:
            raise ClientFailed("a row is missing, or is there twice")


def race(track: Track, rounds: int, rows: int, flags: list[str], peers: dict[str, int]) -> str:
    def timer(client: str) -> Callable[[], float]:
        if client == "ferrule":
            return lambda: rows / track.ferrule(rows, "--concurrency", AT_ONCE, *flags)[0]
        return lambda: peers[client] / track.peer(client, peers[client])

    rates = take_turns(["ferrule", *peers], timer, rounds)
    finished = {client: rate for client, rate in rates.items() if rate}
    if len(finished) < len(rates):
        sys.exit("a client failed")
    ratio = finished["ferrule"] / max(finished[peer] for peer in peers)
    return ", ".join(f"{client} {figure(rate)}" for client, rate in finished.items()) + f" rows/s: {ratio:.1f}x"


def responses(track: Track, rounds: int, rows: int = 30_000) -> str:
    def timer(api: str) -> Callable[[], float]:
        return lambda: rows / track.ferrule(rows, "--share", "--concurrency", AT_ONCE, "--provider", api)[0]

    chat, newer = take_turns(["openai-chat", "openai-responses"], timer, rounds).values()
    if not (chat and newer):
        sys.exit("a client failed")
    return f"{figure(newer)} rows/s, {newer / chat:.0%} of Chat Completions' {figure(chat)}"


def wide(track: Track, rounds: int, at_once: int = 5_000, waves: int = 4) -> str:
    seconds = sorted(track.ferrule(waves * at_once, "--share", "--concurrency", at_once)[0] for _ in range(rounds))
    median, ideal = seconds[rounds // 2], waves * 2
    return f"{waves * at_once:,} rows, {at_once:,} at once: {median:.2f} s, {median / ideal - 1:.0%} over {ideal} s"


def million(track: Track, rounds: int, rows: int = 1_000_000) -> str:
    seconds, memory = track.ferrule(rows, "--share", "--concurrency", AT_ONCE)
    again, again_memory = track.ferrule(rows, "--share", resume=True)
    return f"{seconds:.0f} s in {memory:.0f} MiB; resumed when finished in {again:.1f} s and {again_memory:.0f} MiB"


#: Each with the milliseconds that the model takes.
RACES: dict[str, tuple[Callable[[Track, int], str], int]] = {
    "shared": (partial(race, rows=30_000, flags=["--share"], peers={"lean": 500, "agents": 128}), 0),
    "real": (partial(race, rows=5_000, flags=["--share"], peers={"lean": 500}), 0),
    "responses": (responses, 0),
    "isolated": (partial(race, rows=2_000, flags=[], peers={"lean-isolated": 256}), 0),
    "wide": (wide, 1_000),
    "million": (million, 0),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_choices(parser, "--only", RACES)
    parser.add_argument("--rounds", type=int, default=3)
    chosen = parser.parse_args()
    allow_many_servers()
    for name in chosen.only:
        run, delay = RACES[name]
        with tempfile.TemporaryDirectory() as folder, servers.listening("--model", "--delay-ms", delay) as url:
            track = Track(Path(folder), url, SDK_SERVER if name == "real" else None)
            print(f"{name}: {run(track, chosen.rounds)}", flush=True)


if __name__ == "__main__":
    main()
