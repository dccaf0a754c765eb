import json

import pytest
from click.testing import CliRunner

from ferrule import Decision
from ferrule._cli import main


class Approver:
    """Gives one answer, which a test may change, and keeps what it was asked."""

    def __init__(self):
        self.answer = Decision.SESSION
        self.requests = []

    def __call__(self, request):
        self.requests.append(request)
        return self.answer

    def connects(self):
        """The servers that it has been asked about since last time."""
        asked, self.requests = self.requests, []
        return [request.server for request in asked if request.kind == "connect"]


class Clock:
    now = 1000.0

    def __call__(self):
        return self.now


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def agent(tmp_path):
    return tmp_path / "my agent"


@pytest.fixture
def approver():
    return Approver()


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def audit(home):
    return lambda: [json.loads(line) for line in (home / "logs" / "audit.jsonl").read_text().splitlines()]


@pytest.fixture
def command():
    """The command line, in this process, which is quicker than `support.cli`."""
    return lambda *args: CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)
