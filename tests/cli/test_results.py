"""No part of a result is dropped without a word."""

import base64
import json
import os
import subprocess
import sys

import click
import pytest

from ferrule._cli import main
from support import cli, config, puppet, write

DATA = base64.b64encode(b"\x89PNG bytes").decode()
CONTENT = [
    {"type": "text", "text": "fetched"},
    {"type": "resource", "resource": {"uri": "repo://notes.txt", "text": "the body"}},
    {"type": "resource_link", "uri": "repo://more.txt", "name": "more"},
    {"type": "image", "mimeType": "image/png", "data": DATA},
    {"type": "resource", "resource": {"uri": "file:///a/../../report.pdf", "blob": DATA}},
]
TEXT = """fetched
[resource repo://notes.txt]
the body
[resource_link repo://more.txt name="more"]
[image image/png]
[resource file:///a/../../report.pdf]"""
ARGUMENTS = {"value": {"content": CONTENT, "structuredContent": {"pages": 3}}}


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "mcp.json", config(p=puppet()))


def test_call_prints_every_block_and_says_what_it_cannot(source):
    done = cli("call", source, "p__result", "--args", json.dumps(ARGUMENTS))
    assert done.stdout == TEXT + "\n"
    assert "--save" in done.stderr and "structured content" in done.stderr


@pytest.mark.parametrize(
    ("data", "saved"), [("-__-AQID", [b"\xfb\xff\xfe\1\2\3"]), ("AQ\nI", [b"\1\2"]), ("A*QID", [])]
)
def test_save_writes_the_right_bytes_or_fails(source, tmp_path, data, saved):
    arguments = {"value": {"content": [{"type": "audio", "data": data}]}}
    done = cli("call", source, "p__result", "--args", json.dumps(arguments), "--save", tmp_path / "out")
    assert [path.read_bytes() for path in tmp_path.glob("out/*")] == saved and done.returncode == (not saved)


@pytest.mark.skipif(os.name != "posix", reason="for another OS")
def test_output_that_a_full_disk_cuts_short_is_a_failure(source, tmp_path):
    script = 'ulimit -f 8; "$0" -u -m ferrule call "$1" p__echo "text=$2" > out'
    done = subprocess.run(["sh", "-c", script, sys.executable, source, "x" * 20_000], cwd=tmp_path, capture_output=True)
    assert done.returncode != 0 and 0 < (tmp_path / "out").stat().st_size < 20_000


def test_save_writes_the_binary_parts_and_replaces_nothing(source, tmp_path):
    mine = write(tmp_path / "out" / "report.pdf", "mine")
    assert cli("call", source, "p__result", "--args", json.dumps(ARGUMENTS), "--save", mine.parent).returncode == 0
    saved = {path.name: path.read_bytes() for path in mine.parent.iterdir()}
    assert saved == {"report.pdf": b"mine", "part-1.png": b"\x89PNG bytes", "report-2.pdf": b"\x89PNG bytes"}


def test_a_batch_keeps_them_all(source, tmp_path):
    rows = write(tmp_path / "rows.jsonl", json.dumps({"tool": "p__result", "arguments": ARGUMENTS}))
    cli("batch", source, rows, "-o", tmp_path / "out.jsonl")
    record = json.loads((tmp_path / "out.jsonl").read_text())
    assert (record["output"], record["content"], record["structured"]) == (TEXT, CONTENT, {"pages": 3})


def test_on_windows_arguments_arrive_as_typed(tmp_path, monkeypatch):
    file = tmp_path / "mcp.json"
    monkeypatch.setenv("DEMO_TOKEN", "the real one")
    monkeypatch.setattr("sys.argv", ["ferrule", "add", str(file), "s", "--", "server", "${DEMO_TOKEN}", "*"])
    monkeypatch.setattr(click.core, "os", type("Windows", (), {**vars(click.core.os), "name": "nt"}))
    main(standalone_mode=False)
    assert json.loads(file.read_text())["mcpServers"]["s"]["args"] == ["${DEMO_TOKEN}", "*"]
