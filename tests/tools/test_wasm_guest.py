"""What a whole language runtime can and cannot do from inside the sandbox."""

import asyncio
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import jsonschema
import psutil
import pytest

import ferrule
from support import alive, backend, governed, until, write

THING = {
    "name": "ферула 🌿",
    "unit": "foot",
    "marks": ["bold", "red"],
    "choices": [{"count": 1}, {"yes": True}, {"nothing": None}],
    "pair": [-128, "é"],
    "data": [0, 255],
    "unit-price": 0.5,
    "outcome": {"ok": 2**64 - 1},
}
ODD_VALUES = (None, True, -1, 1.5, "x", [], ["x"], [256], [1, "x"], [1, "xy"], [{}], {"err": "x"}, {"x": 1})


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guest")
    shutil.copytree(Path(__file__).parent / "guest", folder, dirs_exist_ok=True)
    program = shutil.which("componentize-py", path=Path(sys.executable).parent)
    subprocess.run([program, "-d", "guest.wit", "componentize", "app", "-o", "guest.wasm"], cwd=folder, check=True)
    return folder


@pytest.fixture
def connect(built, tmp_path):
    def connect(settings=None, **options):
        agent = governed(tmp_path / "agent", grants=["tool.call:*", *(f"wasm.{key}:guest" for key in settings or ())])
        write(agent / "tools" / "guest.yaml", settings or {})
        shutil.copy(built / "guest.wasm", agent / "tools")
        # One home, so that it is compiled once.
        return ferrule.connect(agent, workspace=tmp_path, home=built / "home", **options)

    return connect


async def test_every_type_goes_in_and_comes_back(connect):
    async with connect() as session:
        schema = jsonschema.Draft202012Validator(backend(session).registry.find("mirror").input_schema)
        assert schema.is_valid({"thing": THING})
        assert (await session.call("mirror", {"thing": THING})).structured == THING
        shorter = {key: value for key, value in THING.items() if key != "unit-price"}
        assert (await session.call("mirror", {"thing": shorter})).structured == THING | {"unit-price": None}
        # The schema that a model is shown and the check agree.
        for key in THING:
            for value in ODD_VALUES:
                arguments = {"thing": THING | {key: value}}
                result = await session.call("mirror", arguments)
                assert result.is_error != schema.is_valid(arguments), (key, value, result.text)
                assert not result.is_error or f"invalid arguments: thing.{key}" in result.text


async def test_a_failure_spoils_only_its_own_call(connect):
    async with connect(limits={"wasm_memory_bytes": 64 << 20}) as session:
        for name, arguments, is_error, text in [
            ("parse", {"text": "x"}, True, "x is no number"),
            ("parse", {"text": "1"}, False, "1"),
            ("crash", {}, True, "RuntimeError: broken"),
            ("hog", {"megabytes": 100}, True, "MemoryError"),
            ("hog", {"megabytes": 10}, False, "10"),
            ("tick", {}, False, "1"),
            ("tick", {}, False, "1"),
        ]:
            result = await session.call(name, arguments)
            assert result.is_error == is_error and text in result.text


@pytest.mark.parametrize(("name", "arguments"), [("nap", {"seconds": 1e6}), ("spin", {})])
async def test_a_deadline_or_a_cancellation_ends_the_guest(connect, name, arguments):
    def workers():
        children = psutil.Process().children()
        return [each for each in children if alive(each.pid) and "wasm.worker" in " ".join(each.cmdline())]

    async with connect({"timeout_seconds": 0.2}) as session:
        with pytest.raises(ferrule.CallTimeoutError, match=r"within 0\.2 s"):
            await session.call(name, arguments)
        await until(lambda: not workers())
        assert (await session.call("tick", timeout=30)).text == "1"
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(session.call(name, arguments, timeout=1e6), 0.1)
        await until(lambda: not workers())


async def test_by_default_it_reaches_nothing(connect, tmp_path):
    note = write(tmp_path / "note.txt", "private")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        port = listener.getsockname()[1]
        async with connect(allow_private=["127.0.0.1"]) as session:
            assert (await session.call("environment")).structured == []
            assert "FileNotFoundError" in (await session.call("load", {"path": str(note)})).text
            assert "PermissionError" in (await session.call("dial", {"port": port})).text
            assert "not listed" in (await session.call("fetch", {"url": f"http://127.0.0.1:{port}/"})).text
        with pytest.raises(BlockingIOError):
            listener.accept()


async def test_declared_folders_and_variables(connect, tmp_path, monkeypatch):
    monkeypatch.setenv("GUEST_TOKEN", "guest-secret-value")
    write(tmp_path / "in" / "a.txt", "alpha")
    (tmp_path / "in" / "link").symlink_to(write(tmp_path / "private.txt", "private"))
    (tmp_path / "out").mkdir()
    async with connect({"read": "in", "write": "out", "env": {"CREDENTIAL": "${GUEST_TOKEN}"}}) as session:
        assert (await session.call("load", {"path": "in/a.txt"})).text == "alpha"
        assert not (await session.call("save", {"path": "out/b.txt", "text": "beta"})).is_error
        assert (await session.call("save", {"path": "in/a.txt", "text": "beta"})).is_error
        for path in ("in/link", "in/../private.txt"):
            assert (await session.call("load", {"path": path})).is_error
        assert (await session.call("environment")).structured == [["CREDENTIAL", "guest-secret-value"]]
        crash = (await session.call("crash")).text
        assert "broken with" in crash and "guest-secret-value" not in crash
    assert [(tmp_path / name).read_text() for name in ("in/a.txt", "out/b.txt")] == ["alpha", "beta"]


async def test_http_goes_to_declared_origins_through_the_guard(connect):
    heard = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            heard.append((self.path, self.headers["x-word"], self.rfile.read(4)))
            self.send_response(307)
            self.send_header("location", "/elsewhere")
            self.end_headers()
            self.wfile.write(b"pong")

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        origin = f"http://127.0.0.1:{server.server_port}"
        async with connect({"network": origin}) as session:
            assert "allow" in (await session.call("fetch", {"url": origin})).text
        async with connect({"network": origin}, allow_private=["127.0.0.1", "localhost"]) as session:
            for url in (origin.replace("127.0.0.1", "localhost"), f"{origin}@localhost:{server.server_port}/"):
                assert "not listed" in (await session.call("fetch", {"url": url})).text
            assert not heard
            assert (await session.call("fetch", {"url": f"{origin}/a"})).text == "307 pong"
        server.shutdown()
    assert heard == [("/a", "hello", b"ping")]
