"""Time several clients on one job: each in its own process, one at a time, taking turns."""

from __future__ import annotations

import argparse
import functools
import json
import os
import resource
import select
import statistics
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any

import servers

HERE = Path(__file__).resolve().parent
FERRULE = str(Path(sysconfig.get_path("scripts")) / "ferrule")
RMCP_CRATE = HERE / "peers" / "rmcp"
SDK_SERVER = [sys.executable, str(HERE / "peers" / "sdk_server.py")]
PATIENCE_SECONDS = 120


@dataclass(frozen=True)
class Job:
    """What every client is asked to do."""

    servers: Mapping[str, servers.Address]
    tool: str = "echo"
    arguments: Mapping[str, Any] = field(default_factory=lambda: {"text": "hello"})
    #: Tasks, or threads for the blocking API, spread evenly over the servers.
    in_flight: int = 1
    #: When set, connecting is timed in place of calling, and this many tools must be found.
    listed_tools: int = 0
    ca_file: str | None = None
    #: How rmcp and the Python peers choose the protocol's era.
    peer_mode: str = "auto"
    #: Leave rmcp's HTTP client as it comes: a connection for each request, and at most 16 in flight.
    peer_defaults: bool = False
    #: More keyword arguments for `ferrule.connect`.
    options: Mapping[str, Any] = field(default_factory=dict)


def copies(count: int, *flags: object) -> dict[str, servers.Address]:
    """That many stdio servers, by id."""
    return {f"s{number}": servers.command(*flags) for number in range(count)}


@functools.cache
def build_rmcp() -> Path:
    """The rmcp client's executable, compiled first if it is out of date."""
    subprocess.run(["cargo", "build", "--release", "--quiet", "--target-dir", "target"], cwd=RMCP_CRATE, check=True)
    return RMCP_CRATE / "target" / "release" / "rmcp-peer"


class ClientFailed(Exception):
    """A client crashed, hung or got a wrong reply. What it printed is on stderr."""


class Worker:
    """A client's process, warmed up. Calling this runs one round, and gives its rate a second."""

    def __init__(self, process: subprocess.Popen[bytes], seconds: float) -> None:
        self._process, self._seconds = process, seconds
        #: For each round, the microseconds of the client's own CPU for a call, or for a server connected.
        self.cpu_us: list[float] = []
        self._next_line()
        self()
        self.cpu_us.clear()

    def __call__(self) -> float:
        assert self._process.stdin is not None
        self._process.stdin.write(f"{self._seconds}\n".encode())
        # The client reads its own CPU clock: from outside, ticks are 10 ms and closing could not be left out.
        count, wall, cpu = map(float, self._next_line().split())
        self.cpu_us.append(1e6 * cpu / count)
        return count / wall

    def _next_line(self) -> bytes:
        assert self._process.stdout is not None
        if not select.select([self._process.stdout], [], [], PATIENCE_SECONDS)[0]:
            raise ClientFailed(f"no answer in {PATIENCE_SECONDS} s")
        if line := self._process.stdout.readline():
            return line
        raise ClientFailed(f"exit status {self._process.wait()}")


class Stage:
    """The temporary files, servers and client processes of one comparison."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ferrule-bench-")))
        self.agent = self.folder / "agent"
        self._job_file = self.folder / "job.json"
        self._env = os.environ | {
            "FERRULE_HOME": str(self.folder / "home"),
            "FASTMCP_CHECK_FOR_UPDATES": "off",
            "NO_PROXY": "127.0.0.1",
        }

    def listen(self, *flags: object) -> dict[str, servers.Address]:
        """One HTTP server, by id."""
        return {"s0": self._stack.enter_context(servers.listening(*flags))}

    def assign(self, job: Job) -> None:
        """Write the job out for the clients that start after this."""
        servers.write_agent(self.agent, job.servers)
        self._job_file.write_text(json.dumps(asdict(job) | {"agent": str(self.agent)}))
        if job.ca_file:
            self._env["NODE_EXTRA_CA_CERTS"] = job.ca_file

    def driver(self, client: str) -> list[str]:
        if client == "typescript":
            return ["node", "--no-warnings", str(HERE / "peers" / "typescript.mjs"), str(self._job_file)]
        if client.startswith("rmcp-"):
            return [str(build_rmcp()), client.removeprefix("rmcp-"), str(self._job_file)]
        return [sys.executable, str(HERE / "drivers.py"), client, str(self._job_file)]

    def worker(self, client: str, seconds: float) -> Worker:
        """Start a client and warm it up."""
        pipe = subprocess.PIPE
        process = subprocess.Popen(self.driver(client), stdin=pipe, stdout=pipe, bufsize=0, env=self._env)
        self._stack.callback(_stop, process)
        return Worker(process, seconds)

    def command(self, command: Sequence[str], expect: str = "", stdin: str = "") -> Callable[[], float]:
        """A function that runs a command, which must print `expect`, and gives its runs a second."""

        def run_once() -> float:
            started = perf_counter()
            try:
                printed = subprocess.check_output(
                    command, input=stdin, env=self._env, encoding="utf-8", timeout=PATIENCE_SECONDS
                )
            except subprocess.CalledProcessError as error:
                raise ClientFailed(f"exit status {error.returncode}") from error
            except (OSError, subprocess.TimeoutExpired) as error:
                raise ClientFailed(str(error)[-200:]) from error
            rate = 1 / (perf_counter() - started)
            if expect not in printed:
                raise ClientFailed(f"wrong output: {printed[:200]!r}")
            return rate

        return run_once


def _stop(process: subprocess.Popen[bytes]) -> None:
    with process:
        with suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=30)
        process.kill()


@contextmanager
def new_stage() -> Iterator[Stage]:
    allow_many_servers()
    with ExitStack() as stack:
        yield Stage(stack)


def allow_many_servers() -> None:
    """Each takes three descriptors, and the usual limit is 1,024. Child processes inherit the new one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 10_000 if hard == resource.RLIM_INFINITY else min(10_000, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def take_turns(
    clients: Iterable[str], prepare: Callable[[str], Callable[[], float]], rounds: int = 3
) -> dict[str, float | None]:
    """Each client's median rate, or None if it failed. Turns spread the machine's drift over all of them."""
    samples: dict[str, list[float]] = {client: [] for client in clients}
    timers: dict[str, Callable[[], float]] = {}

    @contextmanager
    def dropping_on_failure(client: str) -> Iterator[None]:
        try:
            yield
        except ClientFailed as error:
            print(f"{client} failed: {error}", file=sys.stderr)
            timers.pop(client, None)

    for client in samples:
        with dropping_on_failure(client):
            timers[client] = prepare(client)
    for _ in range(rounds):
        for client, timer in list(timers.items()):
            with dropping_on_failure(client):
                samples[client].append(timer())
    return {client: statistics.median(rates) if client in timers else None for client, rates in samples.items()}


def add_choices(parser: argparse.ArgumentParser, flag: str, choices: Collection[str]) -> None:
    """A flag that takes some of `choices`, with commas between; all of them by default."""

    def parse(text: str) -> list[str]:
        chosen = [name for name in text.split(",") if name]
        if unknown := set(chosen) - set(choices):
            raise argparse.ArgumentTypeError(f"unknown: {', '.join(unknown)} (choose from {', '.join(choices)})")
        return chosen

    parser.add_argument(flag, type=parse, default=list(choices), metavar="A,B", help=", ".join(choices))


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(*cells: str) -> None:
    print_row(*cells)
    print_row("---", *["---:"] * (len(cells) - 1))


def figure(value: float) -> str:
    """Three significant digits, with no exponent."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:g}"
