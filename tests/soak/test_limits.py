"""Each stated limit at its default: met, and then far exceeded, by a command whose memory and time are capped."""

import itertools
import json
import sys
import threading
import zlib
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from wasmtime import wat2wasm

from support import cli, config, governed, puppet, write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="for another OS: only Linux caps all of the heap")

MIB = 1 << 20
MOST_MEMORY, MOST_CPU_SECONDS = 512 * MIB, 20


def capped(*args):
    import resource

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (MOST_MEMORY, MOST_MEMORY))
        resource.setrlimit(resource.RLIMIT_CPU, (MOST_CPU_SECONDS, MOST_CPU_SECONDS))

    return cli(*args, preexec_fn=cap)


def assert_refused(done, cause, status=1):
    assert (done.returncode, cause in done.stderr, "Traceback" in done.stderr) == (status, True, False), done.stderr


@pytest.fixture
def source(tmp_path):
    return lambda *flags: write(tmp_path / "mcp.json", config(p=puppet(*flags)))


@pytest.fixture
def answered(source):
    def call(result, pad=0):
        data = '{"jsonrpc":"2.0","id":@ID,"result":' + result + "}\n"
        return capped("call", source(), "p__raw", "--args", json.dumps({"data": data, "pad": pad}))

    return call


def test_message_size(answered, source):
    text = '{"content":[{"type":"text","text":"@PAD"}]}'
    assert len(answered(text, 64 * MIB - 100).stdout) == 64 * MIB - 99
    assert_refused(answered(text, 64 * MIB), "max_message_bytes")
    endless = json.dumps({"data": "x" * 1024, "times": 10**9})
    assert_refused(capped("call", source(), "p__flood", "--args", endless), "max_message_bytes")


def gzipped(chunks):
    packer = zlib.compressobj(1, wbits=31)
    return map(packer.compress, chunks)


@pytest.mark.parametrize(
    ("kind", "encode", "start", "filler"),
    [
        ("application/json", iter, b'{"result":"', b"x"),
        ("application/json", gzipped, b'{"result":"', b"x"),
        ("text/event-stream", iter, b"data: ", b"x"),
        ("text/event-stream", gzipped, b"", b"data: xxxxxxxxx\n"),
    ],
    ids=["body", "gzip", "event", "gzip-event-lines"],
)
def test_message_size_over_http(tmp_path, kind, encode, start, filler):
    class Endless(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Encoding", "gzip" if encode is gzipped else "identity")
            self.end_headers()
            with suppress(OSError):
                for chunk in encode(itertools.chain([start], itertools.repeat(filler * 65536))):
                    self.wfile.write(chunk)

    with ThreadingHTTPServer(("127.0.0.1", 0), Endless) as site:
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        address = f"127.0.0.1:{site.server_port}"
        source = write(tmp_path / "mcp.json", config(site={"url": f"http://{address}/mcp"}))
        done = capped("tools", source, "--allow-private", address)
        site.shutdown()
    assert_refused(done, "max_message_bytes")


def test_json_depth(answered):
    def nested(levels):
        # The envelope, the result and the structured content are three.
        return '{"structuredContent":{"a":' + "[" * (levels - 3) + "]" * (levels - 3) + "}}"

    assert answered(nested(200)).stdout.count("[") == 197
    assert_refused(answered(nested(201)), "max_json_depth")
    assert_refused(answered(nested(50_000)), "max_json_depth")


def test_number_of_tools(source, tmp_path):
    def listing(count):
        tools = [{"name": f"t{n}", "description": "Does a thing. " * 10, "inputSchema": {}} for n in range(count)]
        return f"--tools={write(tmp_path / 'tools.json', tools)}"

    assert capped("call", source(listing(10_000)), "p__t9999").stdout == "t9999\n"
    assert_refused(capped("tools", source(listing(10_001))), "max_tools")
    assert_refused(capped("tools", source("--pages=endless", "--per-page=100")), "max_tools")


def test_declaration_size(tmp_path):
    agent = governed(tmp_path, p=json.dumps(puppet()).ljust(MIB))
    assert capped("check", agent).returncode == 0
    declaration = agent / "agent" / "mcp" / "p.yaml"
    with declaration.open("r+b") as sparse:
        sparse.truncate(8192 * MIB)
    assert_refused(capped("check", agent), "max_declaration_bytes", status=2)
    write(declaration, "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)))
    assert_refused(capped("check", agent), "max_declaration_bytes", status=2)


def run(source, folder, steps):
    return capped("run", source, "go", "--provider", "fake", "--fake-script", write(folder / "script.json", steps))


def step(name, **arguments):
    return {"tool_calls": [{"name": name, "arguments": arguments}]}


def test_steps_in_a_turn(source, tmp_path):
    assert run(source(), tmp_path, [step("p__echo", text=str(n)) for n in range(89)]).stdout == "88\n"
    assert_refused(run(source(), tmp_path, [step("p__echo", text=str(n)) for n in range(5000)]), "max_steps")


def test_result_sent_to_a_model(source, tmp_path):
    data = '{"jsonrpc":"2.0","id":@ID,"result":{"content":[{"type":"text","text":"@PAD"}]}}\n'
    # With no script left, the fake model repeats what it was sent.
    heard = run(source(), tmp_path, [step("p__raw", data=data, pad=60 * MIB)]).stdout
    assert 49_000 < len(heard) < 51_000


def test_wasm_memory(tmp_path):
    greedy = """(component
        (core module $m (memory 1) (func (export "f") (result i32)
            (loop $more (br_if $more (i32.ne (memory.grow (i32.const 1)) (i32.const -1))))
            (memory.fill (i32.const 0) (i32.const 1) (i32.shl (memory.size) (i32.const 16)))
            (memory.size)))
        (core instance $i (instantiate $m))
        (func (export "pages") (result u32) (canon lift (core func $i "f"))))"""
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools" / "greedy.wasm").write_bytes(wat2wasm(greedy))
    done = capped("call", tmp_path, "pages")
    assert done.stdout == f"{256 * MIB // 65536}\n", done.stderr
