import os
import sys
from uuid import uuid4

import pytest

from ferrule._config import Source
from ferrule._config.launch import Resolver, input_ids
from ferrule._config.options import HostOptions
from ferrule._core import scrub
from ferrule.errors import ConnectError, DeniedError

unix = pytest.mark.skipif(os.name == "nt", reason="needs symlinks and executable bits")

preview, resolve = Resolver.preview, Resolver.resolve


@pytest.fixture
def root(folder):
    return folder({"sub/.keep": ""})


@pytest.fixture
def run(root):
    """Puts one `mcp.json` entry through `preview` or `resolve`."""

    def step(function, *, confine=True, pass_env=(), inputs=None, **entry):
        entry = entry if "url" in entry else {"command": "${PYTHON}", **entry}
        (spec,) = Source({"mcpServers": {"docs": entry}}).load().servers
        options = HostOptions(workspace=root, pass_env=pass_env)
        return function(
            Resolver(root / "agent", options), spec, confine_cwd=confine, **({"inputs": inputs} if inputs else {})
        )

    return step


def program(path):
    path.write_text("#!/bin/sh\n")
    path.chmod(0o755)
    return str(path)


def test_expansion(run, root, monkeypatch):
    monkeypatch.setenv("SET", "${EMPTY}~")
    monkeypatch.setenv("EMPTY", "")
    expected = {
        "${SET}|${env:SET}|${EMPTY}": "${EMPTY}~|${EMPTY}~|",
        "${UNSET:-a b}|${EMPTY:-c}|${UNSET:-}|${UNSET:-${workspaceFolder}/d}": f"a b|c||{root}/d",
        "${AGENT_DIR}": str(root / "agent"),
        "$SET ${1} ${a.b} ${SET": "$SET ${1} ${a.b} ${SET",
        "~/x": os.path.expanduser("~") + "/x",
        "a~/x": "a~/x",
    }
    assert run(resolve, args=list(expected)).args == tuple(expected.values())


def test_preview_names_variables_without_reading_them(run, root, monkeypatch):
    monkeypatch.setenv("DOCS_TOKEN", "from-the-environment")
    seen = run(preview, args=["-y", "a b", "${A:-${B}}", "${input:pin}"], env={"T": "${DOCS_TOKEN}", "M": "literal"})
    assert (seen.command, seen.deferred) == (sys.executable, False)
    assert seen.summary.endswith(
        f" -y 'a b' ${{A:-${{B}}}} ${{input:pin}} (cwd: {root}; env: T, M; reads: A, B, DOCS_TOKEN; asks for: pin)"
    )
    assert "literal" not in repr(seen)


@pytest.mark.parametrize(
    ("entry", "deferred"),
    [
        ({"command": "${BIN}"}, True),
        ({"cwd": "${DIR:-sub}"}, True),
        ({"command": "x", "env": {"PATH": "/opt:${PATH}"}}, True),
        ({"command": "${AGENT_DIR}/x", "args": ["${A}"]}, False),
        ({"url": "${BASE}/mcp"}, True),
        ({"url": "https://a.test${REST:-/mcp}"}, True),
        ({"url": "https://${USER}@a.test/mcp"}, True),
        ({"url": "https://a.test/${REST}?k=${KEY}"}, False),
    ],
)
def test_deferred(run, entry, deferred):
    assert run(preview, **entry).deferred is deferred


def test_a_summary_is_one_inert_line(run):
    summary = run(preview, command="a\nb", args=["\x1b[2J", "\u202e"], env={"A\rB": ""}).summary
    assert summary.isprintable()


def test_every_unset_variable_is_named(run):
    with pytest.raises(ConnectError, match=r"docs: .*NO_A, NO_B.*\$\{input:pin\}"):
        run(resolve, args=["${NO_A}", "${input:pin}"], env={"X": "${NO_B}${NO_A}"})


def test_inputs(run):
    assert run(lambda _, spec, **__: input_ids(spec), args=["${input:a-b}", "${A}"]) == ("a-b",)
    assert run(resolve, args=["${input:a-b}"], inputs={"a-b": "x"}).args == ("x",)
    with pytest.raises(ConnectError, match="NUL"):
        run(resolve, args=["${input:a}"], inputs={"a": "\0"})


def test_the_child_gets_the_allowlist_and_what_is_declared(run, monkeypatch):
    inherited = {"SSL_CERT_FILE": "/ca.pem", "HTTP_PROXY": "http://proxy.test", "PASSED": "1"}
    withheld = {"AWS_SECRET_ACCESS_KEY": "x", "LD_PRELOAD": "x", "HTTPS_PROXY": "http://me:pw@proxy.test"}
    for name, value in (inherited | withheld | {"TZ": "UTC"}).items():
        monkeypatch.setenv(name, value)
    env = run(resolve, env={"TZ": "Asia/Tokyo"}, pass_env=("PASSED", "NOT_SET")).env
    assert env.items() >= (inherited | {"TZ": "Asia/Tokyo", "PATH": os.environ["PATH"]}).items()
    assert not env.keys() & {*withheld, "NOT_SET"}


def test_env_file(run, folder):
    secret = uuid4().hex
    folder({".env": f"\ufeffA=file\r\n# note\r\nexport B='x ${{HOME}}'\r\nAPI_KEY={secret}\r\n"})
    env = run(resolve, envFile="${workspaceFolder}/.env", env={"A": "declared"}).env
    assert (env["A"], env["B"], env["API_KEY"]) == ("declared", "x ${HOME}", secret)
    assert secret not in scrub(secret)
    with pytest.raises(ConnectError, match=r"envFile .*absent"):
        run(resolve, envFile="absent")


def test_a_secret_is_known_by_its_source_variable(run, monkeypatch):
    secret = uuid4().hex
    monkeypatch.setenv("DOCS_TOKEN", secret)
    launch = run(resolve, args=["${DOCS_TOKEN}"])
    assert launch.args == (secret,)
    assert secret not in repr(launch) + scrub(secret)


def test_remote(run, monkeypatch):
    secret = uuid4().hex
    monkeypatch.setenv("HOST", "a.test")
    monkeypatch.setenv("VALUE", secret + "\n")
    oauth = {"client_id": "${HOST}", "scopes": ["${HOST}"]}
    launch = run(resolve, url="https://${HOST}/private", headers={"Authorization": "Bearer ${VALUE}"}, oauth=oauth)
    assert (launch.url, launch.headers) == ("https://a.test/private", {"Authorization": f"Bearer {secret}"})
    assert (launch.oauth.client_id, launch.oauth.scopes) == ("a.test", ("a.test",))
    assert launch.summary == "https://a.test (headers: Authorization; reads: HOST, VALUE)"
    assert secret not in scrub(secret)
    with pytest.raises(ConnectError, match="header X has a line break"):
        run(resolve, url="https://a.test", headers={"X": "${VALUE}Evil: 1"})
    with pytest.raises(ConnectError, match="http:// or https://"):
        run(resolve, url="${HOST}")


@unix
def test_cwd_is_confined_to_the_workspace(run, root, monkeypatch):
    (root / "link").symlink_to(root.parent)
    monkeypatch.setenv("DIR", "..")
    assert run(resolve, cwd="sub").cwd == str(root / "sub")
    assert run(resolve, cwd="link", confine=False).cwd == str(root.parent)
    for function, cwd in ((preview, "link"), (preview, f"{root}-sibling"), (resolve, "${DIR}")):
        with pytest.raises(DeniedError, match="--workspace"):
            run(function, cwd=cwd)
    with pytest.raises(ConnectError, match="does not exist"):
        run(resolve, cwd="absent")


@unix
def test_finding_the_command(run, root):
    spaced = program(root / "sub/my server")
    (root / "sub/python").symlink_to(sys.executable)
    assert run(resolve, command=spaced).command == spaced
    assert run(resolve, command="./my server", cwd="sub").command == spaced
    assert run(resolve, command="python", env={"PATH": str(root / "sub")}).command == str(root / "sub/python")


@unix
def test_a_toml_command_resolves_from_the_process_directory(load, root, monkeypatch):
    (spec,) = load({"connections/a.toml": 'kind = "mcp-stdio"\ncommand = "./server"'}).servers
    expected = program(root / "sub/server")
    monkeypatch.chdir(root / "sub")
    assert Resolver(root, HostOptions(workspace=root)).resolve(spec, confine_cwd=True).command == expected


@unix
@pytest.mark.parametrize(
    ("command", "says"),
    [
        ("no-such-npx", "looked in PATH (/"),
        ("./absent", "my-agent/absent"),
        ("sh -c ./x --token hunter2", "keep 'sh' and move the rest into args"),
        ("sub/.keep", "not an executable file"),
    ],
)
def test_a_command_that_cannot_run(run, command, says):
    assert run(preview, command=command).command == command
    with pytest.raises(ConnectError) as caught:
        run(resolve, command=command)
    assert says in str(caught.value)
    assert "hunter2" not in str(caught.value)
