import json
import sys

import pytest

from support import ROOT, cli, config, governed, puppet, write

NOTE = {"uri": "a://1", "name": "one"}


def canned(path, replies):
    return {
        "command": sys.executable,
        "args": ["-S", str(ROOT / "tests/protocol/canned.py"), str(write(path, replies))],
    }


@pytest.fixture
def source(tmp_path, everything):
    return write(tmp_path / "mcp.json", config(e=everything, other=puppet(f"--mark={tmp_path / 'other.pid'}")))


def test_resources_are_listed_with_templates(source):
    done = cli("resources", source)
    rows = [line.split()[:3] for line in done.stdout.splitlines()]
    assert done.returncode == 0
    assert ["e", "demo://resource/static/document/features.md", "text/markdown"] in rows
    assert ["e", "demo://resource/dynamic/text/{resourceId}", "text/plain"] in rows


def test_a_resource_is_read_and_saved_and_no_other_server_starts(source, tmp_path):
    assert cli("resources", source, "e", "demo://resource/dynamic/text/1").stdout.startswith("Resource 1: This is")
    done = cli("resources", source, "e", "demo://resource/dynamic/blob/2", "--save", tmp_path / "out", "--json")
    assert json.loads(done.stdout)[0]["uri"] == "demo://resource/dynamic/blob/2"
    [saved] = (tmp_path / "out").iterdir()
    assert saved.read_bytes().startswith(b"Resource 2: This is")
    assert not (tmp_path / "other.pid").exists()


def test_prompts_are_listed_and_filled_in(source):
    assert "e args-prompt city [state] A prompt" in " ".join(cli("prompts", source, "e").stdout.split())
    assert cli("prompts", source, "e", "args-prompt", "city=007").stdout == "What's weather in 007?\n"


def test_a_prompt_of_several_messages_keeps_their_roles_and_every_part(tmp_path):
    image = {"type": "image", "mimeType": "image/png", "data": "AQI="}
    messages = [{"role": "user", "content": image}, {"role": "assistant", "content": {"type": "text", "text": "\x1b"}}]
    source = write(
        tmp_path / "mcp.json", config(s=canned(tmp_path / "s.json", {"prompts/get": {"messages": messages}}))
    )
    done = cli("prompts", source, "s", "any")
    assert done.stdout == "user:\n[image image/png]\n\nassistant:\n\\x1b\n"
    assert "--save" in done.stderr
    assert json.loads(cli("prompts", source, "s", "any", "--json", "--save", tmp_path).stdout)["messages"] == messages
    assert (tmp_path / "part-1.png").read_bytes() == b"\1\2"


@pytest.mark.parametrize("fault", ["refuses", "does not start"])
def test_a_failure_hides_no_other_list_and_is_no_success(tmp_path, fault):
    refusal = {"error": {"code": -32603, "message": "no-such-thing"}}
    refuses = canned(tmp_path / "bad.json", {"resources/list": refusal, "resources/templates/list": refusal})
    bad = refuses if fault == "refuses" else {"command": "no-such-thing"}
    good = canned(tmp_path / "good.json", {"resources/list": {"resources": [NOTE | {"server": "forged"}]}})
    done = cli("resources", write(tmp_path / "mcp.json", config(bad=bad, good=good)), "--json")
    assert (done.returncode, json.loads(done.stdout)) == (1, [NOTE | {"server": "good"}])
    assert sum("no-such-thing" in line for line in done.stderr.splitlines()) == 1


def test_a_servers_text_cannot_forge_a_row(tmp_path):
    listed = {"resources/list": {"resources": [{"uri": "a://1\nb\x1b", "description": "c\nd\x1b"}]}}
    done = cli("resources", write(tmp_path / "mcp.json", config(s=canned(tmp_path / "s.json", listed))))
    assert [line.split() for line in done.stdout.splitlines()[1:]] == [["s", "a://1\\nb\\x1b", "c", "d\\x1b"]]


def test_a_list_passes_the_gate(tmp_path):
    done = cli("prompts", governed(tmp_path, grants=["mcp.connect:p"], p=puppet()), "--yes")
    assert (done.returncode, "mcp.call:p" in done.stderr) == (3, True)


def test_a_server_without_a_prefix_leaves_those_with_a_listing_unstarted(tmp_path):
    for name in ("a", "b"):
        server = puppet(f"--mark={tmp_path / name}", f"--tools={write(tmp_path / f'{name}.json', [{'name': name}])}")
        text = f'kind = "mcp-stdio"\ncommand = {json.dumps(server["command"])}\nargs = {json.dumps(server["args"])}\n'
        write(tmp_path / "connections" / f"{name}.toml", text)
    assert cli("prompts", tmp_path).returncode == cli("prompts", tmp_path, "a").returncode == 0
    assert [len((tmp_path / name).read_text().split()) for name in ("a", "b")] == [2, 1]


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["resources", "q"], "there are: p"),
        (["resources", "--save", "out"], "--save needs"),
        (["prompts", "p", "name", "city"], "KEY=VALUE, not 'city'"),
    ],
)
def test_a_mistake_starts_nothing(tmp_path, args, said):
    source = write(tmp_path / "mcp.json", config(p=puppet(f"--mark={tmp_path / 'pid'}")))
    done = cli(args[0], source, *args[1:], cwd=tmp_path)
    assert (done.returncode, said in done.stderr) == (2, True)
    assert list(tmp_path.iterdir()) == [source]
