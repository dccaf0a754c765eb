import sys
from collections import Counter
from pathlib import Path

import pytest

from support import config, write


class Ledger:
    """What the servers themselves say happened."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def server(self, *flags, **keys):
        script = Path(__file__).with_name("tally_server.py")
        return {"command": sys.executable, "args": ["-S", str(script), str(self.path), *flags], **keys}

    def source(self, *flags, names=("s",), **keys):
        return write(self.path.with_name("mcp.json"), config(**dict.fromkeys(names, self.server(*flags, **keys))))

    def pids(self, event):
        lines = (line.split() for line in self.path.read_text().splitlines())
        return Counter(int(pid) for pid, noted in lines if noted == event)

    def count(self, event):
        return self.pids(event).total()


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "ledger")
