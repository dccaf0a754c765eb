import json
import signal
import sys

import pexpect
import pytest

import ferrule
from ferrule._cli.common import host_options
from ferrule._cli.output import show_json
from ferrule._cli.values import typed
from support import ROOT, alive, cli, config, governed, puppet, wait_until, write


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "mcp.json", config(p=puppet()))


def test_the_example_works_from_any_directory(tmp_path):
    done = cli("call", ROOT / "examples" / "calc", "multiply", "a=6", "b=7", cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, "42\n", "")


def test_tools_as_json_warns_of_filter_entries_and_skipped_servers(tmp_path):
    servers = config(p=puppet(tools={"include": ["echo", "ecko"]}), gone={"command": "no-such-command"})
    done = cli("tools", write(tmp_path / "mcp.json", servers), "--json")
    listed = [{"name": "p__echo", "server": "p", "description": "echo", "input_schema": {"type": "object"}}]
    assert (done.returncode, json.loads(done.stdout)) == (0, listed)
    assert "'ecko' matches no tool" in done.stderr
    assert "skipped gone: command not found" in done.stderr


def test_server_text_is_inert(tmp_path):
    nasty = "\x1b[2J\x9b[bold]x\r\u202e"
    tools = write(tmp_path / "tools.json", [{"name": "echo", "description": nasty}])
    source = write(tmp_path / "mcp.json", config(p=puppet(f"--tools={tools}")))
    call = ("call", source, "p__echo", "--args", json.dumps({"text": nasty}))
    for shown in (cli("tools", source).stdout, cli(*call).stdout, as_json := cli(*call, "--json").stdout):
        assert "[bold]x" in shown
        assert not set(shown) & set("\x1b\x9b\u202e")
    assert json.loads(as_json)["text"] == nasty


@pytest.mark.parametrize(
    ("args", "code", "said"),
    [
        (["p__result", 'value={"isError": true}'], 1, ""),
        (["p__crash", "last_words=oops"], 1, "oops"),
        (["p__hang", "--timeout", "0.05"], 1, "no reply"),
        (["p__ecko"], 1, "did you mean p__echo"),
        (["p__echo", "text"], 2, "KEY=VALUE"),
        (["p__echo", "text=a", "text=b"], 2, "text is given twice"),
        (["p__echo", "--args", "[]"], 2, "JSON object"),
        (["p__echo", "--limit", "max_tool=1"], 2, "max_tools"),
    ],
)
def test_failures_have_an_exit_code_and_no_traceback(source, args, code, said):
    done = cli("call", source, *args)
    assert done.returncode == code
    assert said in done.stderr
    assert "Traceback" not in done.stderr


def test_yes_answers_prompts_and_grants_nothing(tmp_path):
    call = ("call", tmp_path, "p__echo", "text=hi")
    governed(tmp_path, p=puppet())
    assert cli(*call).returncode == 3
    assert cli(*call, "--yes").stdout == "hi\n"
    governed(tmp_path, grants=["mcp.connect:p"])
    done = cli(*call, "--yes")
    assert (done.returncode, "mcp.call:p" in done.stderr) == (3, True)


@pytest.mark.parametrize(("answer", "code"), [("y", 0), ("", 3), (signal.SIGINT, 130)])
def test_the_prompt_at_a_terminal(tmp_path, answer, code):
    agent = governed(tmp_path / "agent", p=puppet(f"--mark={tmp_path / 'pid'}"))
    terminal = pexpect.spawn(sys.executable, ["-m", "ferrule", "call", str(agent), "p__echo", "text=hi"], timeout=60)
    terminal.expect(r"(?s)Connect to p\?.*puppet\.py.*\[N\]o: ")
    assert not (tmp_path / "pid").exists()
    terminal.sendline("y")
    terminal.expect(r'(?s)Call p__echo\?.*"text": "hi".*\[N\]o: ')
    terminal.sendintr() if answer is signal.SIGINT else terminal.sendline(answer)
    assert b"Traceback" not in terminal.read()
    assert terminal.wait() == code
    wait_until(lambda: not alive(int((tmp_path / "pid").read_text())))


@pytest.mark.parametrize(
    ("text", "schema", "value"),
    [
        ("007", {"type": "string"}, "007"),
        ("6", {"type": "number"}, 6),
        ("1e3", {"type": "number"}, 1000.0),
        ("False", {"type": "boolean"}, False),
        ("[1]", {"type": "array"}, [1]),
        ("null", {"anyOf": [{"type": "integer"}, {"type": "null"}]}, None),
        ("1", {"$ref": "#/$defs/a", "$defs": {"a": {"enum": ["1", "2"]}}}, "1"),
        ("1", {"$ref": "#"}, 1),
        ("NaN", {}, "NaN"),
        ("12e4567", {}, "12e4567"),
    ],
)
def test_values_are_typed_by_the_schema(text, schema, value):
    assert repr(typed("a", text, schema)) == repr(value)


def test_a_value_of_the_wrong_type_is_refused():
    with pytest.raises(ferrule.UsageError, match="a must be of type integer, not 'six'"):
        typed("a", "six", {"type": "integer"})


def test_every_command_has_help_with_an_example():
    from ferrule._cli import main

    for name in main.list_commands(None):
        assert f"ferrule {name}" in main.get_command(None, name).epilog
    assert cli("--version").stdout == f"ferrule {ferrule.__version__}\n"


def test_shell_completion(monkeypatch):
    for name, value in {"_FERRULE_COMPLETE": "bash_complete", "COMP_WORDS": "ferrule to", "COMP_CWORD": "1"}.items():
        monkeypatch.setenv(name, value)
    assert cli().stdout == "plain,tools\n"


@pytest.mark.parametrize(("encoding", "shown"), [("utf-8-sig", "café\n"), ("utf-16", "café\n"), ("latin-1", "")])
def test_arguments_from_a_file_arrive_whole_or_not_at_all(source, tmp_path, encoding, shown):
    (tmp_path / "args").write_text('{"text": "café"}', encoding)
    with (tmp_path / "args").open("rb") as saved:
        done = cli("call", source, "p__echo", "--args", "-", stdin=saved)
    assert (done.returncode, done.stdout) == (0 if shown else 2, shown)


def test_json_output_is_json_even_if_the_result_was_not(capsys):
    show_json({"a": [float("nan"), float("inf"), 1.5]})
    assert capsys.readouterr().out == '{"a": [null, null, 1.5]}\n'


def test_resolve_flags_keep_their_ports_and_add_up():
    flags = {"resolve": ("a.test:443:10.0.0.1", "a.test:80:10.0.0.2", "b.test=10.0.0.3", "b.test=10.0.0.4")}
    wanted = {"a.test:443": ["10.0.0.1"], "a.test:80": ["10.0.0.2"], "b.test": ["10.0.0.3", "10.0.0.4"]}
    assert host_options(flags) == {"resolve": wanted}
