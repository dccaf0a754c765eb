"""Make a million calls to 200 servers that die, stall and flood, and check every call and all that is left over.

Exits 0 only if each call ended once, with its own answer or the right error; none ran twice; calls to the calm servers
were all answered; every server recovered; and no process, descriptor, thread or memory outlived the session.
Then it kills hosts that are starting servers, none of which may survive.
"""

from __future__ import annotations

import argparse
import faulthandler
import itertools
import logging
import mmap
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

import ferrule
from chaos import server
from chaos.holdings import Holdings
from chaos.kills import kill_starting_hosts
from chaos.storm import FAULTS, Storm
from ferrule._support import background

KINDS = ("stdio-modern", "http-modern", "stdio-legacy", "http-legacy", "stdio-serial", "http-sse")
#: Caches and tables that grow to a bound. Over a million calls it comes to a byte each.
SLACK = {"heap_bytes": 1 << 20, "python_blocks": 3000}
#: While a session is open, each server's queues and pooled sockets keep the size of their busiest moment.
SLACK_A_SERVER = {"heap_bytes": 256 << 10, "python_blocks": 50, "descriptors": 16}


@contextmanager
def declared(count: int, ledger: Path) -> Iterator[dict[str, Any]]:
    """Declarations of `count` servers, the HTTP ones running."""
    kinds = {f"{kind}-{n}": kind.split("-") for n, kind in zip(range(count), itertools.cycle(KINDS))}
    command = [sys.executable, "-S", server.__file__, str(ledger)]
    eras = [era for transport, era in kinds.values() if transport == "http"]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*command, "http", *eras], **pipes) as sites:

        def declare(name: str, transport: str, era: str) -> dict[str, Any]:
            assert sites.stdout is not None
            if transport == "stdio":
                args = [*command[1:], era, name]
                return {"command": command[0], "args": args, "supports_parallel_tool_calls": era != "serial"}
            url = f"http://127.0.0.1:{int(sites.stdout.readline())}/mcp"
            return {"type": "sse" if era == "sse" else "http", "url": url}

        yield {name: declare(name, *kind) for name, kind in kinds.items()}


def survivors(ledger: Path) -> list[int]:
    """Stdio servers, wherever in the process tree they have ended up."""
    commands = [(process.pid, process.info["cmdline"] or []) for process in psutil.process_iter(["cmdline"])]
    psutil.process_iter.cache_clear()
    return [pid for pid, command in commands if str(ledger) in command and "http" not in command]


def report_strays(problems: list[str]) -> None:
    """An exception that reaches no caller is a problem too."""

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            problems.append(self.format(record))

    def collect(stray: Any) -> None:
        problems.append(f"stray exception: {stray.exc_value!r}")

    logging.getLogger().addHandler(Collector(logging.ERROR))
    sys.unraisablehook = threading.excepthook = collect


def soak(storm: Storm, servers: dict[str, Any], home: Path, calls: int) -> None:
    def connect() -> ferrule.SyncSession:
        ports = [declaration["url"].split("/")[2] for declaration in servers.values() if "url" in declaration]
        limits = {"max_message_bytes": server.LIMIT}
        return ferrule.connect_sync({"mcpServers": servers}, home=home, allow_private=ports, limits=limits)

    def weather(session: ferrule.SyncSession, calls: int, when: str) -> Holdings:
        storm.blow(session, calls)
        storm.heal(session)
        print(f"{when}: {(held := Holdings.now())}", flush=True)
        return held

    background.loop()
    threads = Holdings.now().threads
    # What is made on first use, such as the guardian and imported modules, is made here.
    with connect() as session:
        storm.rehearse(session, storm.rough[: len(KINDS)])
        weather(session, calls // 10, "first session")
    print(f"closed: {(before := Holdings.now()._replace(threads=threads))}")

    with connect() as session:
        early = weather(session, calls // 5, "second session, early")
        weather(session, calls - calls // 10 - calls // 5 - calls // 50, "second session, late")
        most = early.plus(**SLACK).plus(**{name: each * len(servers) for name, each in SLACK_A_SERVER.items()})
        storm.problems += [f"while open: {excess}" for excess in most.excess()]
        storm.blow(session, calls // 50, close=True)
    del session
    storm.problems += [f"process {pid} outlived its session" for pid in survivors(home / "ledger")]
    storm.problems += [f"after closing: {excess}" for excess in before.plus(**SLACK).excess()]
    print(f"closed: {Holdings.now()}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--servers", type=int, default=200, help=f"{2 * len(KINDS)} or more")
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--fault-every", type=int, default=2000, metavar="CALLS")
    parser.add_argument("--kills", type=int, default=100, help="hosts to kill while they start their servers")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--seconds", type=int, default=900, help="after this it counts as hung, and prints its stacks")
    options = parser.parse_args()
    if options.servers < 2 * len(KINDS):
        parser.error(f"--servers must be {2 * len(KINDS)} or more: a calm and a rough one of each kind")
    faulthandler.dump_traceback_later(options.seconds, exit=True)
    start = time.monotonic()

    with tempfile.TemporaryDirectory() as folder, open(path := Path(folder, "ledger"), "w+b") as file:
        # The rehearsal and the three healings come on top.
        file.truncate(options.calls + 2 * len(FAULTS) * len(KINDS) + 6 * options.servers)
        with declared(options.servers, path) as servers:
            tools = [f"{name}__act" for name in servers]
            calm, rough = tools[: len(KINDS)], tools[len(KINDS) :]
            storm = Storm(calm, rough, mmap.mmap(file.fileno(), 0), options.seed, options.fault_every)
            report_strays(storm.problems)
            soak(storm, servers, Path(folder), options.calls)
        storm.audit()
        kill_starting_hosts(options.kills, mark := Path(folder, "killed"), Path(folder), options.seed)
        deadline = time.monotonic() + 10
        while (left := survivors(mark)) and time.monotonic() < deadline:
            time.sleep(0.1)
        storm.problems += [f"process {pid} outlived a host that was killed while starting it" for pid in left]

    print(f"{storm.endings.total()} calls in {time.monotonic() - start:.0f} s: {dict(storm.endings.most_common())}")
    print(*storm.problems[:40], f"{len(storm.problems)} problems", sep="\n")
    return 1 if storm.problems else 0


if __name__ == "__main__":
    sys.exit(main())
