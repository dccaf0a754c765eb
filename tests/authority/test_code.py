"""Which of the agent folder's files count as what a server runs."""

import tracemalloc

import pytest

import ferrule
from ferrule._config import ServerSpec
from ferrule._config.variables import Expander
from ferrule._trust import code
from support import governed, puppet, write

CODE = {"server.py", "pkg/__main__.py", "pkg/util.py", "web/index.js", "web/package.json", "bin/start"}
DATA = {"data/state.db", "memory.json", "README.md", "settings.yaml", "secrets.env", "notes"}
SKIPPED = {"node_modules/x/index.js", ".cache/x.py", "pkg/__pycache__/util.pyc", "env/pyvenv.cfg", "env/lib/x.py"}
CASES = {
    "a script": ({"args": ["${AGENT_DIR}/server.py"]}, CODE),
    "a relative script": ({"args": ["my agent/server.py"]}, CODE),
    "the command": ({"command": "${AGENT_DIR}/bin/start"}, CODE),
    "a flag's value": ({"args": ["--require=${AGENT_DIR}/web/index.js"]}, CODE),
    "no suffix": ({"args": ["${AGENT_DIR}/web/index"]}, CODE),
    "a module": ({"args": ["-m", "pkg.util"], "workspace": "my agent"}, CODE),
    "a package": ({"args": ["-mpkg"], "workspace": "my agent"}, CODE),
    "a directory": ({"args": ["--directory", "${AGENT_DIR}", "tool"]}, CODE),
    "a declared cwd": ({"args": ["serve"], "cwd": "${AGENT_DIR}/web"}, CODE),
    "npm start": ({"args": ["start"], "workspace": "my agent"}, CODE),
    "a shell line": ({"args": ["-c", 'exec python "${AGENT_DIR}/server.py"; true']}, CODE),
    "a search path": ({"args": ["-m", "x"], "env": {"PYTHONPATH": "/nowhere:${AGENT_DIR}/pkg"}}, CODE),
    "a default": ({"args": ["${SCRIPT:-${AGENT_DIR}/server.py}"]}, CODE),
    "an object": ({"args": ["${AGENT_DIR}/server.py:app"]}, CODE),
    "a first argument": ({"args": ["${AGENT_DIR}/notes"]}, CODE | {"notes"}),
    "a hidden script": ({"args": ["${AGENT_DIR}/.cache/x.py"]}, CODE | {".cache/x.py"}),
    "settings": ({"args": ["--config=${AGENT_DIR}/settings.yaml"]}, {"settings.yaml"}),
    "an envFile": ({"env_file": "${AGENT_DIR}/secrets.env"}, {"secrets.env"}),
    "data": ({"args": ["--db", "${AGENT_DIR}/data/state.db", "${AGENT_DIR}/data", "${AGENT_DIR}/memory.json"]}, set()),
    "a package from elsewhere": ({"args": ["-y", "@scope/server"], "workspace": "my agent"}, set()),
}


@pytest.mark.parametrize(("keys", "expected"), CASES.values(), ids=CASES)
def test_files_run(tmp_path, agent, keys, expected):
    for name in CODE | DATA | SKIPPED:
        write(agent / name, "")
    (agent / "bin/start").chmod(0o755)
    keys = {"command": "program", **keys}
    workspace = tmp_path / keys.pop("workspace", "")
    spec, expand = ServerSpec(id="a", capability="c", **keys), Expander(agent, workspace)
    cwd = str(workspace / expand.path(spec.cwd or ""))
    assert code.files_run(spec, agent, cwd, expand, workspace=workspace) == expected


def test_a_huge_file_is_bound_without_being_read(agent, command):
    governed(agent, a=puppet("${AGENT_DIR}"))
    for name, size in (("huge.so", 1 << 40), ("large.so", 32 << 20)):
        with open(agent / name, "wb") as file:
            file.truncate(size)
    tracemalloc.start()
    try:
        assert command("trust", agent, "--yes").exit_code == 0
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
    write(agent / "huge.so", "")
    assert "file huge.so changed" in command("tools", agent).stderr


def test_a_folder_past_the_limit_can_be_approved_but_not_trusted(agent, command, approver, monkeypatch):
    monkeypatch.setattr(code, "MAX_ENTRIES", 2)
    result = command("trust", governed(agent, a=puppet("${AGENT_DIR}")), "--yes")
    assert (result.exit_code, "give the agent a folder of its own" in result.stderr) == (2, True)
    with ferrule.connect_sync(agent, approve=approver) as session:
        assert session.tools
