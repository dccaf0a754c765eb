import json
import subprocess
import sys
from pathlib import Path

import pytest

SDK_SERVER = Path(__file__).parent / "sdk_server.py"


@pytest.fixture(scope="package")
def sdk_url():
    with subprocess.Popen([sys.executable, SDK_SERVER, "http"], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}/mcp"
        finally:
            server.kill()


@pytest.fixture
def modern(sdk_url, home):
    """A declaration of the SDK's server, which the operator allows."""
    (home / "config.yaml").write_text("allow_private: [127.0.0.1]")
    return {"url": sdk_url}


@pytest.fixture(params=["modern", "legacy"])
def either_era(request, modern):
    return modern if request.param == "modern" else {"url": modern["url"] + "?legacy"}


@pytest.fixture(params=["modern", "legacy"])
def over_stdio(request):
    return {"command": sys.executable, "args": [str(SDK_SERVER), request.param]}


@pytest.fixture
def canned(tmp_path):
    """Declares a server that answers each request with `replies["method cursor-or-name"]` or `replies["method"]`."""

    def declare(replies, **keys):
        script = tmp_path / "replies.json"
        script.write_text(json.dumps(replies))
        return {"command": sys.executable, "args": ["-S", str(SDK_SERVER.with_name("canned.py")), str(script)], **keys}

    return declare
