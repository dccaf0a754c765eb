"""Build, start and declare the near-free servers that the benchmarks call. `bench-server --help` lists the flags."""

from __future__ import annotations

import functools
import json
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

CRATE = Path(__file__).resolve().parent / "server"

#: A server as a client is told of it: a command to launch, or a URL.
Address = Sequence[str] | str


@functools.cache
def build() -> Path:
    """The server's executable, compiled first if it is out of date."""
    # A static executable starts sooner and is smaller in memory, which counts when a thousand run at once.
    static = ["--", "-C", "target-feature=+crt-static"] if sys.platform == "linux" else []
    subprocess.run(["cargo", "rustc", "--release", "--quiet", "--target-dir", "target", *static], cwd=CRATE, check=True)
    return CRATE / "target" / "release" / "bench-server"


def command(*flags: object) -> list[str]:
    """The command line of a stdio server, as in `command("--tools", 50)`."""
    return [str(build()), *map(str, flags)]


@contextmanager
def listening(*flags: object) -> Iterator[str]:
    """Run a server with `--http`, `--sse`, `--tls CA_FILE` or `--model`, and give its URL once it accepts."""
    # Leaving the block closes the server's stdin, which ends it.
    with subprocess.Popen(command(*flags), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout is not None
        url = server.stdout.readline().strip()
        if not url:
            raise RuntimeError(f"bench-server {' '.join(map(str, flags))} ended with status {server.wait()}")
        yield url


def write_agent(folder: Path, servers: Mapping[str, Address], **keys: Any) -> Path:
    """Write a governed agent with a YAML declaration and both grants for each server id; `keys` go in each one."""
    declarations = folder / "agent" / "mcp"
    declarations.mkdir(parents=True)
    for name, address in servers.items():
        if isinstance(address, str):
            transport: dict[str, Any] = {"transport": "streamable_http", "url": address}
        else:
            transport = {"transport": "stdio", "command": address[0], "args": list(address[1:])}
        declaration = transport | {"supports_parallel_tool_calls": True} | keys
        lines = (f"{key}: {json.dumps(value)}\n" for key, value in declaration.items())
        (declarations / f"{name}.yaml").write_text("".join(lines))
    grants = "".join(f"    mcp.{verb}:{name}: {{scope: core}}\n" for name in servers for verb in ("connect", "call"))
    (folder / "agent.yaml").write_text(f"agent:\n  id: bench\ncapabilities:\n  defaults:\n{grants}")
    return folder
