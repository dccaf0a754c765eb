import pytest

from support import TOOLS


@pytest.fixture
def everything():
    """A declaration of the reference server."""
    script = TOOLS / "npm/node_modules/@modelcontextprotocol/server-everything/dist/index.js"
    if not script.exists():
        pytest.skip("run scripts/setup-tools")
    return {"command": "node", "args": [str(script)]}
