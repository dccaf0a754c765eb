import json
from pathlib import Path

import pytest
import yaml

from ferrule._config import json_syntax
from ferrule._config.clients import Surroundings
from ferrule._config.editing import with_grants, with_server
from ferrule._config.files import Files
from ferrule._config.servers import read_json
from ferrule.errors import DeclarationError, UsageError

AROUND = Surroundings(Files(2**20), None)
GRANTS = ["mcp.connect:a", "mcp.call:a"]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "# note",
        "---\n# note\n",
        "agent:\n  summary: |\n    café\n# note\n",
        "capabilities: # note\nui: x\n",
        "capabilities:\n  defaults: null # note\n",
        "capabilities:\n  defaults:\n",
        "capabilities: {} # note\n",
        "capabilities: {defaults: } # note\n",
        "capabilities:\n  slots: {}\n",
        "capabilities:\n    defaults:\n        old:\n            scope: core # note\n\n# note\nui: x",
        "capabilities:\n  defaults:\n    old:\nui: x\n",
        "capabilities:\n  defaults: {old: {scope: core}} # note\n",
        "capabilities:\n  defaults: [old]\n",
        "capabilities:\n  defaults:\n  - old # note\n",
        '{"ui": "x"}',
    ],
)
def test_grants_are_added_and_nothing_is_lost(text):
    edited = with_grants(text, Path("agent.yaml"), GRANTS)
    before, after = yaml.safe_load(text) or {}, yaml.safe_load(edited)
    old = (before.pop("capabilities", None) or {}).get("defaults") or []
    assert set(after.pop("capabilities")["defaults"]) == {*old, *GRANTS}
    assert after == before
    assert edited.count("# note") == text.count("# note")


def test_a_grant_that_was_turned_off_is_not_turned_on():
    with pytest.raises(DeclarationError, match="set to false"):
        with_grants("capabilities:\n  defaults:\n    mcp.call:a: false\n", Path("agent.yaml"), GRANTS)


OLD = '{"old": {"command": "x"}}'


@pytest.mark.parametrize(
    "text",
    [
        *("", "// note\n", "{}", '{"mcpServers": null}', '{"servers": { /* note */ }}', OLD),
        *(f'// note {{\n{{"servers": /* {{ */ {OLD},}}', f'{{"mcp": {{"servers": {OLD}}}}}'),
    ],
)
def test_a_server_is_added_and_nothing_is_lost(text):
    edited = with_server(text, "new", {"command": "y"})
    document = json_syntax.parse(edited, Path("mcp.json"))
    assert [spec.id for spec in read_json(document, AROUND)[0]] == ["new", *["old"] * text.count("old")]
    assert (document.problems, edited.count("note")) == ([], text.count("note"))


def test_json_keeps_its_indentation():
    def dump(servers):
        return json.dumps({"mcpServers": servers}, indent=4)

    old = json.loads(OLD)
    assert with_server(dump(old), "new", {"command": "y"}) == dump({"new": {"command": "y"}, **old})


@pytest.mark.parametrize(
    ("name", "text", "client"),
    [
        (None, '{"mcp": {"old": {"type": "local", "command": ["x"]}}}', "opencode"),
        ("opencode.jsonc", "", "opencode"),
        (None, '{"context_servers": {}}', "Zed"),
        (".zed/settings.json", "{}", "Zed"),
    ],
)
def test_a_layout_that_is_only_read_is_not_written(name, text, client):
    with pytest.raises(UsageError, match=f"{client}'s format"):
        with_server(text, "new", {"command": "y"}, name and Path(name))


@pytest.mark.parametrize(
    ("name", "text", "spelling"),
    [
        ("cline_mcp_settings.json", "", "streamableHttp"),
        ("a.json", '{"mcpServers": {"old": {"transport": {"command": "x"}}}}', "streamableHttp"),
        (".roo/mcp.json", "", "streamable-http"),
        (".claude.json", '{"projects": {}}', "http"),
    ],
)
def test_a_remote_server_is_written_as_its_client_spells_it(name, text, spelling):
    edited = with_server(text, "new", {"type": "http", "url": "https://a.test"}, Path(name))
    assert json.loads(edited)["mcpServers"]["new"] == {"type": spelling, "url": "https://a.test"}
