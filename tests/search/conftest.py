import pytest

from support import config, puppet, write


@pytest.fixture
def serving(tmp_path):
    """A source whose server `s` lists these tools, each given as its description or as a whole definition."""

    def source(tools, **keys):
        listed = [
            {"name": name, "inputSchema": {"type": "object"}, **({"description": it} if isinstance(it, str) else it)}
            for name, it in tools.items()
        ]
        return config(s=puppet(f"--tools={write(tmp_path / 'tools.json', listed)}", **keys))

    return source
