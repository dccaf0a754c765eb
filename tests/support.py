"""Shared by the tests: declaring servers, running the command, and waiting for what is bound to happen."""

import asyncio
import json
import subprocess
import sys
import time
from pathlib import Path

import psutil

from ferrule._session.session import backend_of
from ferrule._session.sync import as_async

ROOT = Path(__file__).parent.parent
#: Third-party servers and programs, installed by scripts/setup-tools.
TOOLS = ROOT / ".tools"
PUPPET = Path(__file__).parent / "servers" / "puppet.py"


def puppet(*flags, **keys):
    """A declaration of the scriptable test server."""
    return {"command": sys.executable, "args": ["-S", str(PUPPET), *flags], **keys}


def config(**servers):
    return {"mcpServers": servers}


def write(path, content):
    """JSON is YAML too, so a dict serves for both."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content, indent=1), encoding="utf-8")
    return path


def governed(folder, grants=("mcp.connect:*", "mcp.call:*"), manifest=None, **servers):
    """A governed agent folder with a YAML declaration for each server."""
    write(folder / "agent.yaml", {"capabilities": {"defaults": dict.fromkeys(grants, True)}, **(manifest or {})})
    for name, declaration in servers.items():
        write(folder / "agent" / "mcp" / f"{name}.yaml", declaration)
    return folder


def cli(*args, **options):
    command = [sys.executable, "-m", "ferrule", *map(str, args)]
    options = options if "input" in options else {"stdin": subprocess.DEVNULL, **options}
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=90, **options)


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


async def until(condition, seconds=20):
    return await asyncio.to_thread(wait_until, condition, seconds)


def servers(session):
    """The supervisor of each server that is on offer, by id."""
    return {name: pool.first for name, pool in backend(session).pools.items()}


def backend(session):
    return backend_of(as_async(session))
