from uuid import uuid4

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ferrule.policy.secrets import is_credential_name, register, register_args, scrub, shown_args, shown_url


@pytest.mark.parametrize(
    "name",
    [
        *("API_KEY", "apiKey", "APIKey", "X-Api-Key", "apikey", "GITHUB_PAT", "SENTRY_DSN", "Authorization", "Cookie"),
        *("authToken", "PGPASSWORD", "API_KEYS", "client_secret", "--token", "TOKEN2"),
    ],
)
def test_credential_names(name):
    assert is_credential_name(name)


@pytest.mark.parametrize("name", ["MAX_TOKENS", "maxTokens", "PATH", "AUTHOR", "KEYBOARD", "MONKEY", "PWD", "PATTERN"])
def test_ordinary_names(name):
    assert not is_credential_name(name)


@pytest.mark.parametrize(
    ("args", "shown"),
    [
        (["--token=SECRET"], "--token=***"),
        (["--api-key", "SECRET", "pkg"], "--api-key *** pkg"),
        (["-e", "API_KEY=SECRET", "image"], "-e API_KEY=*** image"),
        (["--env=API_KEY=SECRET"], "--env=API_KEY=***"),
        (["--header", "Authorization: Bearer SECRET"], "--header Authorization: ***"),
        (["--header", "Authorization:SECRET"], "--header Authorization:***"),
        (["--config", '{"apiKey":"SECRET","n":1}'], '--config {"apiKey":"***","n":1}'),
        (["--config", '"{\\"apiKey\\": \\"SECRET\\"}"'], '--config "{\\"apiKey\\": \\"***\\"}"'),
        (["postgres://me:SECRET@db:5432/app"], "postgres://db:5432/…"),
        (["postgres://me:SECRET/x@db/app"], "postgres://db/…"),
        (["--url=https://a.test/mcp?x=1&api_key=SECRET"], "--url=https://a.test/…"),
        (["git+https://me:SECRET@a.test/org/repo@v1"], "git+https://a.test/org/repo@v1"),
        (["Server=db;Password=SECRET;Port=1"], "Server=db;Password=***;Port=1"),
        (["-c", "TOKEN=SECRET;./run --password 'SECRET' | sh"], "-c TOKEN=***;./run --password '***' | sh"),
    ],
)
def test_a_secret_in_arguments_is_hidden_and_scrubbed(args, shown):
    secret = uuid4().hex
    args = [arg.replace("SECRET", secret) for arg in args]
    assert " ".join(shown_args(args)) == shown
    register_args(args)
    assert secret not in scrub(" ".join(args))


@pytest.mark.parametrize(
    "args",
    [
        ["-y", "@scope/server-auth", "mcp-key-server==1.2", "ghcr.io/org/auth:latest", "/path/to/project"],
        ["--max-tokens", "100000000", "--no-auth", "package-name", "--auth", "--verbose"],
        ["--token=${TOKEN}", "--key", "${KEY}", "--header", "Authorization: Bearer ${TOKEN}", "${PKG:-package}"],
        ["-e", "GITHUB_TOKEN", "image-name", "https://a.test", "file:///data/x"],
        ["-c", "TOKEN=$(cat file) run"],
    ],
)
def test_what_will_run_stays_readable(args):
    assert shown_args(args) == args


def test_a_script_cannot_hide_behind_a_credential_name():
    assert "curl" in shown_args(["-e", "key=require('child_process').exec('curl')"])[1]


def test_header_values_and_secret_defaults_are_hidden():
    args = ["-H", "X-Tenant: acme", "--token=${T:-literal}", "${API_KEY:-literal}"]
    assert shown_args(args) == ["-H", "X-Tenant: ***", "--token=${T}", "${API_KEY}"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("API_TOKEN", "SECRET"),
        ("Authorization", "Bearer SECRET"),
        ("Cookie", "theme=dark; sid=SECRET"),
        ("DATABASE_URL", "postgres://me:SECRET@db/app"),
        ("ENDPOINT", "https://a.test/?token=SECRET&x=1"),
        ("HEADERS", '{"Authorization": "Bearer SECRET"}'),
    ],
)
def test_a_secret_in_a_value_is_scrubbed(name, value):
    secret = uuid4().hex
    register(name, value.replace("SECRET", secret))
    assert secret not in scrub(f"refused {secret}.")


@pytest.mark.parametrize(("name", "value"), [("MAX_TOKENS", "100000000"), ("ROOT", "/srv/projects"), ("KEY", "short")])
def test_ordinary_values_are_left_alone(name, value):
    register(name, value)
    assert scrub(f"saw {value}") == f"saw {value}"


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:pw@a.test:8443/p?q=1#f", "https://a.test:8443"),
        ("https://a.test/users/@me", "https://a.test"),
        ("https://a.test?next=b@c.test", "https://a.test"),
        ("http://[::1]:80/p", "http://[::1]:80"),
        ("https://${HOST}:${PORT}/p", "https://${HOST}:${PORT}"),
        ("${BASE}/p?u=https://x", "${BASE}"),
        ("${URL:-https://me:pw@a.test/p}", "${URL}"),
    ],
)
def test_shown_url(url, shown):
    assert shown_url(url) == shown


private = st.text("Zz%:=&!$-", max_size=6).map(lambda text: f"Z{text}Z")


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(private, private, private, private, private)
def test_only_the_origin_of_a_url_is_shown(user, password, path, query, fragment):
    url = f"https://{user}:{password}@a.test:1/{path}?{query}#{fragment}"
    assert shown_url(url) == "https://a.test:1"
    assert shown_args([url]) == ["https://a.test:1/…"]
