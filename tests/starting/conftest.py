import pytest

from support import alive, puppet, write


class Watched:
    """A server whose starts are counted, and whose tools can be changed without touching its declaration."""

    def __init__(self, folder, name):
        self._mark, self._tools = folder / f"{name}.mark", folder / f"{name}.json"
        self.declaration = puppet(f"--mark={self._mark}", f"--tools={self._tools}")
        self.lists("echo", "about", "hang", "touch", "ask")

    def lists(self, *names, description="as it was"):
        write(self._tools, [{"name": name, "description": description} for name in names])

    @property
    def starts(self):
        return len(self._pids())

    @property
    def is_running(self):
        return any(map(alive, self._pids()))

    def _pids(self):
        return list(map(int, self._mark.read_text().split())) if self._mark.exists() else []


@pytest.fixture
def a(tmp_path):
    return Watched(tmp_path, "a")


@pytest.fixture
def b(tmp_path):
    return Watched(tmp_path, "b")


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
