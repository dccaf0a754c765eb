import textwrap

import pytest

from ferrule._config import Source
from ferrule.errors import DeclarationError


@pytest.fixture
def folder(tmp_path):
    """Writes `{relative path: content}` into an agent folder, and returns the folder."""
    root = tmp_path.resolve() / "my-agent"
    root.mkdir()

    def write(files):
        for name, content in files.items():
            path = root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).lstrip("\n").encode())
        return root

    return write


@pytest.fixture
def load(folder):
    return lambda files: Source(folder(files)).load()


@pytest.fixture
def problems(load):
    """Each problem of a folder that must not load, as `file:line: message`."""

    def find(files):
        with pytest.raises(DeclarationError) as caught:
            load(files)
        return [f"{problem.path.name}:{problem.line}: {problem.message}" for problem in caught.value.problems]

    return find
