from uuid import uuid4

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ferrule._config.redaction import shown_args, shown_url
from ferrule._core import scrub
from ferrule._support.credentials import is_credential_name
from ferrule._support.secrets import register, register_args


@pytest.mark.parametrize(
    "name",
    [
        *("API_KEY", "apiKey", "APIKey", "X-Api-Key", "apikey", "GITHUB_PAT", "SENTRY_DSN", "Authorization", "Cookie"),
        *(
            "authToken",
            "PGPASSWORD",
            "API_KEYS",
            "client_secret",
            "--token",
            "TOKEN2",
            "PASSWORD_DB",
            "API_TOKEN_USER",
            "DBPASS",
            "API_TOKENS",
        ),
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


RANDOM = "Zq7w8Lr2Vt9Xk4Mb7Np"


@pytest.mark.parametrize(
    "args",
    [
        ["--pwd", "SECRET"],
        ["--credentials", "SECRET"],
        ["--oauth2Bearer", "SECRET"],
        ["Server=db;Uid=u;Pwd=SECRET;"],
        ["PWD=SECRET;UID=u"],
        ["u:SECRET@tcp(db:3306)/x"],
        ["--dsn=u:SECRET@tcp(db)/x"],
        ["-u", "me:SECRET"],
        ["https://SECRET@git.example/x.git"],
        ["https://hooks.example/services/T0/B0/SECRET"],
        ["-y", "some-server", "SECRET"],
        ["--licence", "SECRET"],
    ],
)
@pytest.mark.parametrize("look", ["mixed", "hex", "uuid"])
def test_a_secret_is_known_by_its_place_or_its_look(args, look):
    secret = {"mixed": RANDOM + uuid4().hex[:6], "hex": uuid4().hex, "uuid": str(uuid4())}[look]
    args = [arg.replace("SECRET", secret) for arg in args]
    assert secret not in " ".join(shown_args(args))
    register_args(args)
    assert scrub(f"refused {secret}.") == "refused [redacted]."


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("AUTH_MODE", "disabled"),
        ("PRIMARY_KEY", "customer_account_id"),
        ("USE_AUTH", "true"),
        ("AUTH_USER", "administrator7"),
        ("COOKIE_DOMAIN", "app.shop.example"),
        ("JWT_ALGORITHM", "HS256"),
        ("S3_KEY_PREFIX", "uploads/2026"),
        ("AIRTABLE_BASE", "appK3x9Qm2Lr7Vt4Z"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/etc/keys/service.json"),
        ("TOKEN_URL", "https://auth.example/oauth/token"),
        ("TENANT_ID", "3f2b8c1e-9d4a-4e6f-8a7b-5c0d1e2f3a4b"),
        ("GIT_COMMIT", "9fceb02d0ae598e95dc970b74767f19372d61af8"),
        ("SOURCE", "git+https://a.test/org/repo@9fceb02d0ae598e95dc970b74767f19372d61af8"),
        ("RUN", "ghcr.io/org/tool@sha256:" + "9fceb02d0ae598e9" * 4),
        ("WEIGHTS", "Qwen2.5-72B-Instruct-Q4_K_M"),
        ("HANDLER", "getCustomerOrdersByDate2"),
        ("CACHE", "/var/folders/zz/zyxvpxvq6csfxvn9n0000000000000/T"),
        ("PACKAGE", "npm:some-server@1.2.3"),
    ],
)
def test_what_only_resembles_a_secret_is_left_alone(name, value):
    register(name, value)
    register_args([f"{name}={value}"])
    assert scrub(f"{name}={value}") == f"{name}={value}"


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("DB_PASSWORD", "purple-elephant", None),
        ("DB_PASSWORD", "MonkeyDishwasher", None),
        ("DB_PASSWORD", "/Summer2024", None),
        ("API_KEYS", "Aa11Bb22Cc33,Dd44Ee55Ff66", "Dd44Ee55Ff66"),
        ("SQL", "Server=x;User Id=sa;Password=My Str0ng!Pw;Port=1", "My Str0ng!Pw"),
    ],
)
def test_a_password_that_people_chose_is_hidden_wherever_it_stands(name, value, secret):
    register(name, value)
    assert scrub(f"saw {secret or value}.") == "saw [redacted]."


def test_a_password_that_is_a_word_is_hidden_only_as_a_password():
    register("POSTGRES_PASSWORD", "mariadb")
    text = "image: mariadb:11\nUSER: mariadb\nPOSTGRES_PASSWORD: {0}\nurl: mariadb://mariadb:{0}@db\n"
    assert scrub(text.format("mariadb")) == text.format("[redacted]")


def test_the_secret_part_of_a_key_file_is_hidden_and_its_layout_is_not():
    line = "MIIEvQIBADANBgkqhkiG9w0BAQEFAASC" + uuid4().hex
    register("PRIVATE_KEY", f"-----BEGIN PRIVATE KEY-----\n{line}\n-----END PRIVATE KEY-----")
    assert scrub(f"-----BEGIN PRIVATE KEY----- {line}") == "-----BEGIN PRIVATE KEY----- [redacted]"
