"""Signing in: by callback, by command, for more scopes, and with client credentials."""

import asyncio
import http.client
import os
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest

import ferrule
from ferrule import ConnectError, Host, LoginRequiredError
from support import cli, config, governed, puppet, until, write

ROBOT = {"grant": "client_credentials", "client_id": "robot", "client_secret": "the-robots-secret"}


def get(url):
    """Follows no redirect."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=20)
    connection.request("GET", url.split(urlsplit(url).netloc, 1)[1])
    with connection.getresponse() as response:
        return response.status, response.getheader("Location")


async def failure(source, **options):
    async with ferrule.connect(source, **options) as session:
        [diagnostic] = session.diagnostics
        return diagnostic.error


def test_the_command_signs_in_to_one_server_for_later_runs(site, browse, tmp_path):
    other = {"command": sys.executable, "args": ["-c", f"open({str(tmp_path / 'started')!r}, 'w')"]}
    source = write(tmp_path / "my servers.json", config(s={"url": site.url}, other=other))
    command = [sys.executable, "-m", "ferrule", "login", source, "s", "--no-browser"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as login:
        assert "open:" in login.stderr.readline()
        browse(login.stderr.readline().strip())
        assert (login.stderr.read(), login.wait()) == ("signed in to s\n", 0)
    assert not (tmp_path / "started").exists()
    assert cli("call", source, "s__read").stdout == "done\n"

    assert cli("login", source, "s", "--forget").stderr == "signed out of s\n"
    assert site.refresh == {}
    refused = cli("call", source, "s__read")
    assert refused.returncode == 1
    assert f"run `ferrule login '{source}' s`" in refused.stderr


@pytest.mark.skipif(os.name == "nt", reason="for another OS")
@pytest.mark.parametrize("pasted", [True, False])
def test_at_a_terminal_the_last_address_can_be_pasted(site, source, browse, pasted):
    keyboard, terminal = os.openpty()
    command = [sys.executable, "-m", "ferrule", "login", source, "s", "--no-browser"]
    with subprocess.Popen(command, stdin=terminal, stderr=subprocess.PIPE, text=True) as login:
        login.stderr.readline()
        url = login.stderr.readline().strip()
        os.write(keyboard, f"{get(url)[1]}\n".encode()) if pasted else browse(url)
        assert "signed in to s" in login.stderr.read()
    os.close(keyboard)
    os.close(terminal)
    assert (login.returncode, site.grants) == (0, ["authorization_code"])


async def test_unattended_it_asks_the_issuer_nothing(site):
    error = await failure(config(s={"url": site.url}))
    assert (type(error), "pass login=" in str(error), site.requests) == (LoginRequiredError, True, ["/mcp"])


async def test_login_passes_the_connect_gate_first(site, browse, tmp_path):
    for grants, approve in (([], ferrule.approve_all), (["mcp.connect:s"], None)):
        agent = governed(tmp_path / "agent", grants, s={"transport": "streamable_http", "url": site.url})
        with pytest.raises(ferrule.DeniedError):
            await Host(login=browse, approve=approve).login(agent, "s")
    assert site.requests == []


async def test_mistakes_name_their_cause(site, browse):
    source = config(s={"url": site.url}, keyed={"url": site.url, "headers": {"authorization": "x"}}, local=puppet())
    for host, server, words in (
        (Host(login=browse), "local", "there are: s, keyed"),
        (Host(login=browse), "keyed", "credentials of its own"),
        (Host(), "s", "pass login="),
    ):
        with pytest.raises(ferrule.UsageError, match=words):
            await host.login(source, server)


async def test_a_person_is_under_no_connect_timeout(site, browse):
    async def slowly(url):
        await asyncio.sleep(0.7)
        await asyncio.to_thread(browse, url)

    async with ferrule.connect(config(s={"url": site.url, "connect_timeout_seconds": 0.5}), login=slowly) as session:
        assert (await session.call("s__read")).text == "done"


async def test_a_pasted_address_serves_and_a_strangers_visit_does_not(site, source):
    def elsewhere(url):
        callback = parse_qs(urlsplit(url).query)["redirect_uri"][0]
        assert get(f"{callback}?code=forged&state=guessed")[0] == 404
        return get(url)[1]

    await Host(login=elsewhere).login(source, "s")
    assert site.grants == ["authorization_code"]


async def test_an_empty_answer_is_no_address(site, source, browse):
    browsers = []

    async def press_enter(url):
        browsers.append(asyncio.create_task(asyncio.to_thread(browse, url)))
        return ""

    await Host(login=press_enter).login(source, "s")
    await asyncio.gather(*browsers)
    assert site.grants == ["authorization_code"]


async def test_a_failed_login_keeps_the_old_one(site, source, browse):
    await Host(login=browse).login(source, "s")
    site.consents = False
    for login, words in ((browse, "access_denied"), (lambda url: "nonsense", "state"), (lambda url: 1 / 0, "raised")):
        with pytest.raises(ConnectError, match=words):
            await Host(login=login).login(source, "s")
    async with ferrule.connect(source) as session:
        assert session.diagnostics == ()


async def test_leaving_closes_the_callback(site, source):
    opened = []
    connecting = asyncio.ensure_future(ferrule.connect(source, login=opened.append))
    await until(lambda: opened)
    port = urlsplit(parse_qs(urlsplit(opened[0]).query)["redirect_uri"][0]).port
    connecting.cancel()
    await asyncio.wait([connecting])

    def closed():
        with socket.socket() as visitor:
            return visitor.connect_ex(("127.0.0.1", port)) != 0

    await until(closed)


async def test_a_registered_client_with_its_own_callback(site, browse):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        uri = f"http://127.0.0.1:{taken.getsockname()[1]}/back"
        source = config(s={"url": site.url, "oauth": {"clientId": "mine", "redirectUri": uri, "scopes": "a b"}})
        assert "cannot listen on oauth.redirect_uri" in str(await failure(source, login=browse))
    await Host(login=browse).login(source, "s")
    assert [(each["client_id"], each["redirect_uri"], each["scope"]) for each in site.logins] == [("mine", uri, "a b")]
    assert "/registration" not in site.requests


async def test_many_calls_share_one_step_up_and_each_runs_once(site, source, browse):
    async with ferrule.connect(source, login=browse) as session:
        await asyncio.gather(*(session.call("s__write") for _ in range(20)))
    assert ([each["scope"] for each in site.logins], site.runs) == (["read", "read write"], ["write"] * 20)


async def test_an_unattended_step_up_names_the_scope_and_a_new_login_is_picked_up(site, source, browse):
    await Host(login=browse).login(source, "s")
    async with ferrule.connect(source) as session:
        with pytest.raises(LoginRequiredError, match="json' s --scope=write`"):
            await session.call("s__write")
        before = await session.read_resource("s", "who://ami")
        await Host(login=browse).login(source, "s", scopes=["write"])
        assert (await session.call("s__write")).text == "done"
        assert await session.read_resource("s", "who://ami") != before


async def test_a_scope_that_is_not_granted_is_asked_for_once(site, source, browse):
    site.withheld_scopes = {"write"}
    async with ferrule.connect(source, login=browse) as session:
        for _ in range(2):
            with pytest.raises(ConnectError, match=r"not granted the scope that it needs \(write\)"):
                await session.call("s__write")
    assert len(site.logins) == 2


async def test_a_server_that_refuses_every_token_is_given_up(site, source, browse):
    site.accepts_tokens = False
    assert "refuses even a new token" in str(await failure(source, login=browse))
    assert len(site.logins) == 2


@pytest.mark.parametrize("pointer", ["issuer", "token_endpoint", "registration_endpoint", "authorization_endpoint"])
async def test_metadata_cannot_lead_past_the_guard(site, source, browse, pointer):
    with socket.create_server(("127.0.0.1", 0)) as inside:
        address = f"http://127.0.0.1:{inside.getsockname()[1]}"
        if pointer == "issuer":
            site.issuer = address
        else:
            site.metadata = {pointer: address}
        error = await failure(source, login=browse, allow_private=[urlsplit(site.url).netloc])
        assert isinstance(error, ferrule.EgressError)
        inside.setblocking(False)
        with pytest.raises(BlockingIOError):
            inside.accept()


async def test_client_credentials_need_nobody(site):
    async with ferrule.connect(config(s={"url": site.url, "oauth": ROBOT})) as session:
        site.access.clear()
        await asyncio.gather(*(session.call("s__read") for _ in range(20)))
        assert site.grants == ["client_credentials"] * 2
        assert (await session.call("s__write")).text == "done"
    async with ferrule.connect(config(s={"url": site.url, "oauth": ROBOT | {"scopes": "read"}})) as session:
        with pytest.raises(ConnectError, match=r"write, which oauth\.scopes leaves out"):
            await session.call("s__write")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"client_secret": "another-secret"}, "invalid_client"),
        ({"private_key": "key.pem"}, "must be the key itself"),
        ({"issuer": "not a url"}, "OAuth failed"),
    ],
)
async def test_bad_credentials_are_a_diagnostic(site, change, words):
    assert words in str(await failure(config(s={"url": site.url, "oauth": ROBOT | change})))


async def test_a_secret_goes_only_to_its_issuer(site, sites, home):
    other, source = sites(), config(s={"url": site.url, "oauth": ROBOT})
    await Host().login(source, "s")
    site.issuer = other.origin
    site.access.clear()
    assert "no longer names the issuer" in str(await failure(source))
    async with ferrule.connect(config(s={"url": site.url, "oauth": ROBOT | {"issuer": site.origin}})) as session:
        assert session.diagnostics == ()
    assert other.requests == []
    assert not any(b"the-robots-secret" in path.read_bytes() for path in home.rglob("*") if path.is_file())


def test_a_server_and_issuer_that_others_wrote(home, browse):
    script = Path(__file__).with_name("fastmcp_server.py")
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True) as server:
        try:
            source = config(s={"url": server.stdout.readline().strip()})
            with ferrule.connect_sync(source, login=browse, allow_private=["127.0.0.1"]) as session:
                first = session.call("s__expire").text
            with ferrule.connect_sync(source, allow_private=["127.0.0.1"]) as session:
                assert session.call("s__expire").text != first
        finally:
            server.kill()
