import asyncio
import json
import sys

import pexpect
import pytest

from ferrule import Progress
from ferrule._cli import call_progress
from ferrule._cli.call_progress import ProgressView
from ferrule._cli.output import status_line
from support import cli, config, puppet, until, write

KEY = "sk-0123456789abcdefghij"
SLOW = ("e__trigger-long-running-operation", "duration=0.6", "steps=3")


@pytest.fixture
def source(tmp_path, everything):
    return write(tmp_path / "mcp.json", config(e=everything, p=puppet(env={"API_KEY": KEY})))


def at_a_terminal(*args, columns=80):
    return pexpect.spawn(sys.executable, ["-m", "ferrule", *map(str, args)], dimensions=(24, columns), encoding="utf-8")


def screen(output):
    """What a terminal is left showing."""
    lines = []
    for line in output.split("\r\n"):
        shown = ""
        for part in line.split("\r"):
            shown = part + shown[len(part) :]
        lines.append(shown.rstrip())
    return lines


def test_without_a_terminal_reports_are_plain_lines_on_stderr(source):
    done = cli("call", source, *SLOW, "--json")
    assert json.loads(done.stdout)["text"].startswith("Long running operation completed")
    assert f"{SLOW[0]}: 1/3 (33%)" in done.stderr.split("\n")


def test_a_flood_of_reports_is_a_few_lines(source):
    done = cli("call", source, "p__count", "to=2000")
    assert done.stdout == "counted\n"
    assert 1 <= len(done.stderr.splitlines()) <= 5


def test_at_a_terminal_one_line_is_rewritten_and_then_erased(source):
    output = at_a_terminal("call", source, *SLOW).read()
    assert output.count(f"\r{SLOW[0]}: ") >= 2
    assert screen(output)[-2:] == ["Long running operation completed. Duration: 0.6 seconds, Steps: 3.", ""]
    assert not any("/3" in line for line in screen(output))


def test_the_servers_text_is_inert_scrubbed_and_fits_the_line(source):
    report = json.dumps({"progress": 1, "message": f"\x1b[2J\n{KEY} " + "字" * 500})
    terminal = at_a_terminal("call", source, "p__hang", f"progress={report}", columns=41)
    terminal.expect("…")
    assert terminal.before == "\rp__hang: 1 \\x1b[2J [redacted] 字字字字 "
    terminal.sendintr()
    assert "interrupted" in terminal.read()
    assert terminal.wait() == 130


async def test_calls_share_a_view_and_a_report_that_had_to_wait_is_shown(capsys, monkeypatch):
    monkeypatch.setattr(call_progress, "_REPEAT", 0.01)
    view, said = ProgressView(), []
    with view.following("a") as first, view.following("a") as second:
        first(Progress(1, 0))
        first(Progress(2))
        first(Progress(1_500_000, 3e6))
        second(Progress("half", message="way"))
        await until(lambda: said.extend(capsys.readouterr().err.splitlines()) or len(said) > 1)
    assert said == ["a: 1", "a: 1,500,000/3,000,000 (50%)", "a: way"]


async def test_nothing_is_written_over_a_question(capsys, monkeypatch):
    monkeypatch.setattr(call_progress, "_REPEAT", 0)
    with ProgressView().following("a") as report:
        with status_line.held():
            report(Progress(1))
            await asyncio.sleep(0)
            assert capsys.readouterr().err == ""
        assert await until(lambda: capsys.readouterr().err) == "a: 1\n"
