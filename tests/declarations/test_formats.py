import json
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from ferrule._config import OAuthSpec, ServerSpec, Source, ToolFilter, json_syntax, toml_syntax, yaml_syntax
from ferrule._config.clients import Surroundings
from ferrule._config.files import Files
from ferrule._config.manifest import read_manifest
from ferrule._config.servers import read_json, read_toml, read_yaml
from ferrule.errors import DeclarationError, UsageError

AROUND = Surroundings(Files(2**20), None)
YAML, TOML, JSON = "agent/mcp/docs.yaml", "connections/docs.toml", "mcp.json"
SAMPLES = {
    YAML: "# café\ncommand: npx\nargs:\n  - é\nenv:\n  A: b\n",
    TOML: '# café\nkind = "mcp-stdio"\ncommand = "npx"\nargs = ["é"]\n[env]\nA = "b"\n',
    JSON: '{"mcpServers": {\n// café\n"docs": {"command": "npx", "args": ["é"],\n"env": {"A": "b"}}}}\n',
}
quick = settings(max_examples=150, deadline=None, derandomize=True, database=None)


def json_server(**entry):
    (spec,) = Source({"mcpServers": {"docs": entry}}).load().servers
    return spec


def test_demiurge_stdio_example(load):
    declarations = load(
        {
            YAML: """
            enabled: true
            transport: stdio
            command: npx
            args:
              - -y
              - "@modelcontextprotocol/server-filesystem"
              - /path/to/project
            env:
              API_TOKEN: "${DOCS_TOKEN}"
            tools:
              include:
                - search*
              exclude: []
            risk: medium
            approval_policy: prompt
            capability: mcp.call:docs
            connect_timeout_seconds: 30
            timeout_seconds: 60
            supports_parallel_tool_calls: false
            """,
            "agent.yaml": """
            capabilities:
              defaults:
                mcp.connect:docs:
                  scope: core
                mcp.call:docs:
                  scope: core
            """,
        }
    )
    assert declarations.servers == (
        ServerSpec(
            id="docs",
            path=declarations.root / YAML,
            command="npx",
            args=("-y", "@modelcontextprotocol/server-filesystem", "/path/to/project"),
            env={"API_TOKEN": "${DOCS_TOKEN}"},
            tools=ToolFilter(keep=("search*",)),
            capability="mcp.call:docs",
            parallel=False,
            always_gated=True,
        ),
    )
    assert declarations.manifest.grants == {"mcp.connect:docs", "mcp.call:docs"}


def test_demiurge_http_example(load):
    text = """
    enabled: true
    transport: streamable_http
    url: https://example.test/mcp
    headers:
      Authorization: "Bearer ${REMOTE_DOCS_TOKEN}"
    tools:
      include: []
      exclude: []
    risk: medium
    approval_policy: prompt
    capability: mcp.call:remote_docs
    connect_timeout_seconds: 30
    timeout_seconds: 60
    supports_parallel_tool_calls: false
    """
    (spec,) = load({"agent/mcp/remote_docs.yaml": text}).servers
    assert (spec.id, spec.transport, spec.url) == ("remote_docs", "streamable_http", "https://example.test/mcp")
    assert spec.headers == {"Authorization": "Bearer ${REMOTE_DOCS_TOKEN}"}
    assert "example.test" not in repr(spec)


def test_maiden_examples(load):
    calc, everything = load(
        {
            "connections/calc.toml": 'kind = "mcp-stdio"\ncommand = "./path/to/mcp-calc-server"\nargs = []\n',
            "connections/everything.toml": """
            kind = "mcp-stdio"
            command = "npx"
            args = ["-y", "@modelcontextprotocol/server-everything"]
            tools.allow = ["get-sum"]
            """,
        }
    ).servers
    assert (calc.command, calc.args) == ("./path/to/mcp-calc-server", ())
    assert (calc.required, calc.prefixed, calc.parallel, calc.always_gated) == (True, False, True, False)
    assert everything.tools == ToolFilter(keep=("get-sum",), wildcards=False)


def test_every_setting_reaches_the_spec(load):
    text = """
    command: x
    enabled: no
    cwd: sub
    risk: critical
    approval_policy: deny
    capability: docs.read
    connect_timeout_seconds: 1.5
    timeout_seconds: 2
    supports_parallel_tool_calls: yes
    url: https://unused.test
    """
    (spec,) = load({YAML: text}).servers
    assert (spec.enabled, spec.cwd, spec.risk, spec.approval_policy) == (False, "sub", "critical", "deny")
    assert (spec.capability, spec.connect_timeout_seconds, spec.timeout_seconds) == ("docs.read", 1.5, 2)
    assert (spec.parallel, spec.url, spec.lines["risk"]) == (True, None, 4)


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(load, name, encoding, newline):
    (spec,) = load({name: SAMPLES[name].replace("\n", newline).encode(encoding)}).servers
    assert (spec.id, spec.command, spec.args, spec.env) == ("docs", "npx", ("é",), {"A": "b"})


@pytest.mark.parametrize(
    ("name", "text", "args"),
    [
        (YAML, "command: x\nargs: [1.10, no, 010, null, 2024-01-02]\nenv: {A: 1}", "1.10 no 010 null 2024-01-02"),
        (TOML, 'kind = "mcp-stdio"\ncommand = "x"\nargs = [1.10, true, 8]\nenv.A = 1', "1.10 true 8"),
        (JSON, '{"servers": {"a": {"command": "x", "args": [1.10, true], "env": {"A": 1, "B": null}}}}', "1.10 true"),
    ],
)
def test_scalars_reach_the_server_as_typed(load, name, text, args):
    (spec,) = load({name: text}).servers
    assert (spec.args, spec.env) == (tuple(args.split()), {"A": "1"})
    assert {type(arg) for arg in spec.args} == {str}


def test_yaml_nulls_aliases_and_merges(load):
    text = "---\ncommand: &c x\nargs:\ncwd: null\nheaders: &h {A: one, B: two}\nenv: {B: *c, <<: *h, C: }\n---\n"
    (spec,) = load({YAML: text}).servers
    assert (spec.args, spec.cwd, spec.env) == ((), None, {"A": "one", "B": "x", "C": ""})


def test_json_comments_and_trailing_commas(load):
    text = '/* a\n "b" */ {"servers": {\n"a": {"command": "x//y", "args": ["/*,]", /* , */ ], // }\n},},}'
    (spec,) = load({JSON: text}).servers
    assert (spec.command, spec.args, spec.line) == ("x//y", ("/*,]",), 3)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda servers: {"mcpServers": servers, "globalShortcut": "x"},
        lambda servers: {"servers": servers, "inputs": []},
        lambda servers: {"mcp": {"servers": servers}, "editor.fontSize": 12},
        lambda servers: servers,
    ],
)
def test_json_layouts(wrap):
    assert [spec.id for spec in Source(wrap({"a": {"command": "x"}})).load().servers] == ["a"]


@pytest.mark.parametrize(
    ("entry", "transport"),
    [
        *[({"type": t, "url": "https://a.test"}, "streamable_http") for t in ("http", "streamableHttp", "HTTP")],
        *[({key: "https://a.test"}, "streamable_http") for key in ("url", "serverUrl", "httpUrl")],
        ({"transport": "streamable-http", "url": "https://a.test"}, "streamable_http"),
        ({"type": "sse", "url": "https://a.test"}, "sse"),
    ],
)
def test_json_remote_dialects(entry, transport):
    spec = json_server(**entry)
    assert (spec.transport, spec.url) == (transport, "https://a.test")


def test_json_honours_its_own_keys_and_ignores_other_programs():
    foreign = ["autoApprove", "alwaysAllow", "description", "timeout", "trust", "dev", "gallery", "version", "name"]
    foreign += ["icon", "source", "transportType", "watchPaths", "initTimeout"]
    spec = json_server(command="x", disabled=True, disabledTools=["rm"], tools=["a*"], envFile=".env")
    assert (spec.enabled, spec.tools, spec.env_file) == (False, ToolFilter(("a*",), ("rm",)), ".env")
    assert json_server(command="x", **dict.fromkeys(foreign, 1)) == json_server(command="x")


def test_oauth(load):
    text = """
    transport: streamable_http
    url: https://a.test
    oauth: {grant: client_credentials, client_id: me, client_secret: "${SECRET}", scopes: read write}
    """
    expected = OAuthSpec("client_credentials", "me", "${SECRET}", scopes=("read", "write"))
    assert load({YAML: text}).servers[0].oauth == expected
    spec = json_server(url="https://a.test", oauth={"clientId": "me", "callbackPort": 1})
    assert spec.oauth == OAuthSpec(client_id="me", redirect_uri="http://localhost:1/callback")


def one_server(body):
    return '{"mcpServers": {\n"a": {\n' + body + "}}}"


@pytest.mark.parametrize(
    ("name", "text", "line", "says"),
    [
        (YAML, "\n# x\ncomand: x", 2, "comand: unknown key; did you mean 'command'?"),
        (YAML, "command: x\ntools:\n  allow: [a]", 3, "tools.allow: unknown key; the keys here are include, exclude"),
        (YAML, 'command: x\nenabled: "false"', 2, "true or false"),
        (YAML, "command: x\napproval_policy: never", 2, "auto, prompt or deny"),
        (YAML, "command: x\ntimeout_seconds: 0", 2, "above 0"),
        (YAML, "command: x\ntimeout_seconds: nan", 2, "above 0"),
        (YAML, "command: x\nargs: -y pkg", 2, "must be a list"),
        (YAML, "command: x\nargs:\n  - a\n  - b: c", 4, "args[1]: must be text"),
        (YAML, "command: x\nenv:\n  - TOKEN=hunter2", 2, "must be a mapping"),
        (YAML, "command: x\nenv: {TOKEN=hunter2}", 2, "cannot have '='"),
        (YAML, "command: x\ntools: {exclude: [a]}\ntools: {}", 3, "already set on line 2"),
        (YAML, "command: x\nargs:\n  - @scope/pkg", 3, "quote text that starts with @"),
        (YAML, "command: x\nenv:\n\tA: hunter2", 3, "spaces, not tabs"),
        (YAML, 'command: x\ncwd: "C:\\Users"', 2, "single quotes"),
        (YAML, "command: x\ntools:\n  include: [*_file]", 3, "starts with '*'"),
        (YAML, "command: !!python/object/apply:os.getcwd []", 1, "tags are not supported"),
        (YAML, "command: x\n---\ncommand: y", 2, "second YAML document"),
        (YAML, "command: x\nargs: [\x1b]", 2, "control character"),
        (YAML, 'command: "x\\0"', 1, "NUL"),
        (YAML, b"command: x\ncwd: caf\xe9", 2, "save the file as UTF-8"),
        (YAML, "", 1, "needs a 'command'"),
        (YAML, "url: https://a.test", 1, "set the transport to streamable_http"),
        (YAML, "transport: streamable_http\nurl: a.test/hunter2", 2, "http:// or https://"),
        (YAML, "transport: sse\nurl: http://a.test\nheaders: {a b: c}", 3, "not a valid header name"),
        (YAML, "transport: sse\nurl: http://a.test\noauth: {grant: client_credentials}", 3, "needs a client_id"),
        (TOML, 'command = "x"', 1, 'kind = "mcp-stdio"'),
        (TOML, 'command = "x"\nkind = "mcp-http"', 2, "must be mcp-stdio"),
        (TOML, 'kind = "mcp-stdio"\ncommand = "x"\n\n[tools]\nblok = []', 5, "did you mean 'block'?"),
        (TOML, 'kind = "mcp-stdio"\ncommand = "C:\\dir"\n', 2, "single quotes"),
        (JSON, one_server('"command": "x",\n"disabled": "true"'), 4, "true or false"),
        (JSON, one_server('"command": "x",\n"disabledTool": []'), 4, "did you mean 'disabledTools'?"),
        (JSON, one_server('"command": "x",\n"arg": []'), 4, "did you mean 'args'?"),
        (JSON, one_server('"command": "x"\n"args": []'), 4, "Expecting ','"),
        (JSON, one_server('"command": "C:\\dir\\foo"'), 3, "each backslash"),
        (JSON, one_server('"command": "x", "url": "https://a.test"'), 2, "both a command and a url"),
        (JSON, one_server('"description": "x"'), 2, "needs a 'command'"),
        (JSON, one_server('"type": "htpp", "url": "https://a.test"'), 3, "stdio, streamable_http or sse"),
        (JSON, one_server('"command": "x"},\n"a": {"url": "https://a.test"'), 4, "already set on line 2"),
        (JSON, '{"mcpServers": {\n"a": null}}', 2, "needs a 'command'"),
        (JSON, '{\n"mcp_servers": {}}', 2, "did you mean 'mcpServers'?"),
        (JSON, '{"theme": "dark"}', 1, "no servers here"),
        (JSON, one_server('"command": "x",\n"exclude": ["rm"]'), 4, 'belongs inside "tools"'),
        (JSON, "```json\n{}\n```", 1, "Markdown fence"),
        (JSON, "{\u201cservers\u201d: {}}", 1, "curly quotes"),
        (YAML, "command:\xa0x\nargs: []", 2, "no-break space"),
        (JSON, "[]", 1, "must be a mapping"),
    ],
)
def test_a_mistake_is_reported_once_with_its_line_and_fix(problems, name, text, line, says):
    (problem,) = problems({name: text})
    assert problem.startswith(f"{name.split('/')[-1]}:{line}: ")
    assert says in problem
    assert "hunter2" not in problem


LAUGHS = "a0: &a0 lol\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))
PAST_A_LIMIT = {
    "size": (YAML, "#" * (2**20 + 1), "larger than 1,048,576 bytes"),
    "aliases": (YAML, LAUGHS, "aliases expand"),
    "cycle": (YAML, "args: &a [*a]", "no anchor above it"),
    "yaml-depth": (YAML, "- " * 500_000, "levels deep"),
    "json-depth": (JSON, "[" * 500_000, "levels deep"),
    "toml-depth": (TOML, "a = " + "[" * 500_000, "levels deep"),
    "toml-dots": (TOML, "a." * 400_000 + "a = 1", "levels deep"),
    "json-comments": (JSON, "[" + ",/* " * 200_000, "not valid JSON"),
}


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_past_a_limit(problems, case):
    name, text, says = PAST_A_LIMIT[case]
    (problem,) = problems({name: text})
    assert says in problem


texts = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=12)


@quick
@given(st.lists(texts), st.dictionaries(st.from_regex(r"[A-Za-z_]{1,5}", fullmatch=True), texts))
def test_what_a_serialiser_writes_is_what_the_server_gets(args, env):
    entry = {"command": "x", "args": args, "env": env}
    from_yaml = read_yaml(yaml_syntax.parse(yaml.safe_dump(entry), Path("a.yaml"), 2**20), "a")
    text = json.dumps({"servers": {"a": entry}}, indent=1).replace("\n", ' /* ",] */ // "\n')
    (from_json,), _ = read_json(json_syntax.parse(text, Path("a.json")), AROUND)
    assert (from_yaml.args, from_yaml.env) == (tuple(args), env)
    assert replace(from_json, path=from_yaml.path, parallel=False, always_gated=True) == from_yaml


KEYS = "command args env url tools include oauth scopes type kind mcpServers servers mcp inputs id capabilities"
KEYS += " defaults approval risks model options slots soul metadata context_servers projects transport timeout auth"
KEYS += " permissions deny allowed permission agent allowedMcpServers serverUrl mcp_servers"
PIECES = [*KEYS.split(), *"{}[],:=\"'\n\t#&*!-?|\\1é", ": ", "\n  ", "- ", "//", "/*", "<<", "null", "&a ", "*a"]
trees = st.recursive(
    st.none() | st.booleans() | st.integers() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=4),
    max_leaves=8,
)


@quick
@given(st.lists(st.sampled_from(PIECES), max_size=20).map("".join) | trees.map(json.dumps))
def test_any_text_loads_or_is_refused_with_a_line(text):
    path = Path("a")
    for parse, read in (
        (lambda: yaml_syntax.parse(text, path, 2**20), lambda document: read_yaml(document, "a")),
        (lambda: yaml_syntax.parse(text, path, 2**20), lambda document: read_manifest(document, path)),
        (lambda: toml_syntax.parse(text, path), lambda document: read_toml(document, "a")),
        (lambda: json_syntax.parse(text, path), lambda document: read_json(document, AROUND)),
    ):
        try:
            document = parse()
            result, found = read(document), document.problems
        except DeclarationError as error:
            result, found = None, error.problems
        assert result or found
        assert all(1 <= problem.line <= text.count("\n") + 1 for problem in found)


@pytest.mark.parametrize("stray", ['{"command": "y", "args": []}', '{"url": "https://b.test/mcp"}'])
@pytest.mark.parametrize(
    "layout", ['{"mcpServers": {"a": {"command": "x"}},\n"b": %s}', '{"servers": {"a": {"command": "x",\n"b": %s}}}']
)
def test_a_server_outside_its_braces_is_not_dropped_silently(problems, layout, stray):
    (problem,) = problems({JSON: layout % stray})
    assert problem.startswith("mcp.json:2: ")
    assert "b: looks like a server in the wrong place" in problem


def test_other_programs_settings_are_not_taken_for_servers():
    server = {"command": "x", "tags": ["a"], "toolsets": "all", "repository": {"url": "https://a.test/code"}}
    settings = {"statusLine": {"type": "command", "command": "x", "args": []}, "mcpServers": {"a": server}}
    assert [spec.id for spec in Source(settings).load().servers] == ["a"]


def test_a_top_level_server_may_have_any_name():
    entries = {"my-server": {"command": "x"}, "input": {"serverUrl": "https://a.test"}}
    assert [spec.id for spec in Source(entries).load().servers] == list(entries)


def test_a_command_written_as_a_list_says_where_the_rest_goes(problems):
    assert "move the rest of the list into args" in problems({YAML: "command: [npx, -y, x]"})[0]


@pytest.mark.parametrize(
    "source", ["https://a.test/mcp?key=hunter2", '{\n"mcpServers": {"a": {"env": {"KEY": "hunter2"']
)
def test_a_url_or_text_given_as_the_source_is_not_repeated(source):
    with pytest.raises(UsageError, match="the source is a path") as caught:
        Source(source)
    assert "hunter2" not in str(caught.value)
