"""The general client: what OAuth and the model providers stand on."""

import asyncio
import base64
import gzip
import socket

import pytest

from ferrule._config.options import HostOptions, Limits
from ferrule._mcp.http import HttpClient
from ferrule.errors import CallTimeoutError, ConnectError, EgressError, ProtocolError, UsageError


def guarded(**options):
    return HttpClient.guarded(HostOptions(**{"allow_private": ("127.0.0.1",)} | options))


def pinned(**options):
    return guarded(resolve={"mcp.test": ("127.0.0.1",)}, **options)


async def get(client, url, **keywords):
    return await client.request("GET", url, **{"headers": {}, "timeout": 10} | keywords)


async def post(client, url, **keywords):
    return await client.request("POST", url, **{"headers": {}, "body": b"hush", "timeout": 10} | keywords)


def redirect(status, location):
    def handle(exchange):
        exchange.reply(status, b"moved", {"location": location}) if exchange.path == "/mcp" else exchange.reply()

    return handle


async def test_requests_share_a_connection(serve):
    site = await serve(lambda exchange: exchange.reply(201, exchange.body, {"X-Seen": exchange.headers["x-a"]}))
    client = guarded()
    for _ in range(20):
        response = await post(client, site.url, headers={"X-A": "b"})
        assert (response.status, response.headers["x-seen"], response.body) == (201, "b", b"hush")
    assert site.accepts <= 3


async def test_slow_requests_do_not_queue(serve):
    everyone = asyncio.Barrier(300)

    async def handle(exchange):
        await everyone.wait()
        exchange.reply(200, exchange.path.encode())

    site, client = await serve(handle), HttpClient.trusted(HostOptions())
    responses = await asyncio.gather(*(get(client, f"{site.url}/{n}") for n in range(300)))
    assert [response.body for response in responses] == [b"/%d" % n for n in range(300)]


async def test_events_arrive_as_they_are_sent(serve):
    heard = asyncio.Event()

    async def handle(exchange):
        exchange.stream(": beat\n\nevent: a\r\nda", "ta: é\u2028\r\n\r\n")
        await heard.wait()
        exchange.stream("data: 1\ndata: 2\n\ndata: cut")

    site, events = await serve(handle), []
    async with guarded().stream("GET", site.url, headers={}, timeout=10) as response:
        assert (response.status, response.headers["content-type"]) == (200, "text/event-stream")
        async for event in response.events():
            events.append((event.event, event.data))
            heard.set()
    assert events == [("a", "é\u2028"), ("message", "1\n2")]


async def test_a_stream_can_be_read_whole(serve):
    site = await serve(lambda exchange: exchange.reply(429, b"later"))
    async with guarded().stream("POST", site.url, headers={}, timeout=10) as response:
        assert (response.status, await response.read()) == (429, b"later")


@pytest.mark.parametrize("how", ["cancel", "timeout", "leave", "stall"])
async def test_giving_up_closes_the_connection(serve, how):
    arrived, closed = asyncio.Event(), asyncio.Event()

    async def handle(exchange):
        arrived.set()
        if how in ("leave", "stall"):
            exchange.stream("data: 1\n\n")
        await exchange.abandoned()
        closed.set()

    site, client = await serve(handle), guarded()
    if how == "cancel":
        task = asyncio.create_task(get(client, site.url))
        await arrived.wait()
        task.cancel()
    elif how == "timeout":
        with pytest.raises(CallTimeoutError, match=r"0\.3 s"):
            await get(client, site.url, timeout=0.3)
    else:
        async with client.stream("GET", site.url, headers={}, timeout=0.5) as response:
            if how == "stall":
                with pytest.raises(CallTimeoutError):
                    await response.read()
    await asyncio.wait_for(closed.wait(), 5)


async def test_errors_name_only_the_origin():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{bound.getsockname()[1]}"
        with pytest.raises(ConnectError, match=f"cannot reach http://{place}: ") as caught:
            await get(guarded(), f"http://hush:hush@{place}/hush?hush")
    assert "hush" not in str(caught.value)


async def test_a_header_cannot_smuggle_another(serve):
    site = await serve()
    with pytest.raises(UsageError, match="X-Key") as caught:
        await get(guarded(), site.url, headers={"X-Key": "hush\r\nX-Other: 1"})
    assert "hush" not in str(caught.value)
    assert site.accepts == 0


async def test_credentials_in_a_url_become_basic_authorization(serve):
    site = await serve()
    await get(guarded(), f"http://me:p%40ss@127.0.0.1:{site.port}/")
    assert site.seen[0].headers["authorization"] == "Basic " + base64.b64encode(b"me:p@ss").decode()


async def test_only_a_harmless_request_is_replayed(serve):
    site = await serve(lambda exchange: exchange.hang_up())
    for send in (get, post):
        with pytest.raises(ConnectError, match="gave no answer"):
            await send(guarded(), site.url)
    assert [exchange.method for exchange in site.seen] == ["GET", "GET", "POST"]


async def test_an_http_1_0_connection_is_not_reused(serve):
    site = await serve(lambda exchange: exchange.writer.write(b"HTTP/1.0 200 OK\r\ncontent-length: 0\r\n\r\n") and None)
    client = guarded()
    assert [(await post(client, site.url)).status for _ in range(3)] == [200] * 3
    assert site.accepts == 3


async def test_gzip_is_offered_and_decoded(serve):
    site = await serve(lambda exchange: exchange.reply(200, gzip.compress(b"x" * 10**6), {"content-encoding": "gzip"}))
    assert (await get(guarded(), site.url)).body == b"x" * 10**6
    assert site.seen[0].headers["accept-encoding"] == "gzip"


@pytest.mark.parametrize(
    ("body", "encoding", "reason"),
    [
        (b"x" * 100_001, "identity", "larger than 100000 bytes"),
        (gzip.compress(bytes(10**7)), "gzip", "larger than 100000 bytes"),
        (gzip.compress(b"x" * 1000)[:-6], "gzip", "not valid gzip"),
        (b"?", "br", '"br"'),
    ],
    ids=["large", "bomb", "cut", "brotli"],
)
async def test_an_unreadable_body_names_the_cause(serve, body, encoding, reason):
    site = await serve(lambda exchange: exchange.reply(200, body, {"content-encoding": encoding}))
    with pytest.raises(ProtocolError, match=reason):
        await get(guarded(limits=Limits(max_message_bytes=100_000)), site.url)


@pytest.mark.parametrize("status", [307, 308])
async def test_a_redirect_within_the_origin_keeps_everything(serve, status):
    site = await serve(redirect(status, "/mcp/"))
    assert (await post(guarded(), f"{site.url}/mcp", headers={"X-Key": "k"})).status == 200
    last = site.seen[-1]
    assert (last.method, last.path, last.body, last.headers["x-key"]) == ("POST", "/mcp/", b"hush", "k")
    assert (await post(guarded(), f"{site.url}/mcp", follow_redirects=False)).status == status


async def test_a_redirect_that_would_lose_the_body_is_explained(serve):
    site = await serve(redirect(301, "/mcp/"))
    with pytest.raises(EgressError, match="POST into a GET; try the URL with a final slash"):
        await post(guarded(), f"{site.url}/mcp")


async def test_a_redirect_loop_ends(serve):
    site = await serve(redirect(307, "/mcp"))
    with pytest.raises(ConnectError, match="redirects more than 10 times"):
        await get(guarded(), f"{site.url}/mcp")


async def test_no_header_or_body_crosses_origins(serve):
    other = await serve()
    site = await serve(redirect(307, other.url))
    url, headers = f"http://me:hush@127.0.0.1:{site.port}/mcp", {"X-Key": "hush", "Accept": "a/b"}
    with pytest.raises(EgressError, match="another origin"):
        await post(guarded(), url, headers=headers)
    assert other.accepts == 0
    await get(guarded(), url, headers=headers)
    assert set(other.seen[0].headers) == {"accept", "accept-encoding", "host", "user-agent"}


async def test_https_never_redirects_to_http(serve, pki):
    plain = await serve()
    site = await serve(redirect(307, f"http://mcp.test:{plain.port}/mcp/"), pki.context)
    with pytest.raises(EgressError, match="from HTTPS to plain HTTP; try the URL with a final slash"):
        await get(pinned(ca_bundle=pki.bundle), f"https://mcp.test:{site.port}/mcp")
    assert plain.accepts == 0


async def test_host_and_sni_keep_the_name_of_a_pinned_address(serve, pki):
    site = await serve(tls=pki.context)
    await get(pinned(ca_bundle=pki.bundle), f"https://mcp.test:{site.port}/")
    assert (pki.names, site.seen[0].headers["host"]) == (["mcp.test"], f"mcp.test:{site.port}")
    with pytest.raises(ConnectError, match="not valid for name"):
        await get(pinned(ca_bundle=pki.bundle), site.url)


async def test_a_private_ca_must_be_named(serve, pki, monkeypatch):
    url = f"https://mcp.test:{(await serve(tls=pki.context)).port}/"
    with pytest.raises(ConnectError, match="--ca-bundle"):
        await get(pinned(), url)
    pki.bundle.with_name("empty.pem").touch()
    with pytest.raises(ConnectError, match=r"empty\.pem: it holds no PEM certificate"):
        await get(pinned(ca_bundle=pki.bundle.with_name("empty.pem")), url)
    monkeypatch.setenv("SSL_CERT_FILE", str(pki.bundle))
    assert (await get(pinned(), url)).status == 200


async def test_the_operators_proxy_is_told_the_vetted_address(serve, proxy, pki):
    site = await serve(tls=pki.context)
    client = pinned(ca_bundle=pki.bundle, proxy=f"http://me:pw@127.0.0.1:{proxy.port}")
    await get(client, f"https://mcp.test:{site.port}/")
    assert [(seen.method, seen.path) for seen in proxy.seen] == [("CONNECT", f"127.0.0.1:{site.port}")]
    assert proxy.seen[0].headers["proxy-authorization"] == "Basic bWU6cHc="
    assert pki.names == ["mcp.test"]
    assert "proxy-authorization" not in site.seen[0].headers


async def test_a_proxy_that_refuses_is_named(serve):
    site, proxy = await serve(), await serve(lambda exchange: exchange.reply(407))
    with pytest.raises(ConnectError, match=r"proxy .* HTTP 407"):
        await get(guarded(proxy=proxy.url), site.url)
    assert site.accepts == 0


async def test_only_trusted_traffic_honours_proxy_variables(serve, proxy, pki, monkeypatch):
    plain, secure = await serve(), await serve(tls=pki.context)
    for name in ("HTTP_PROXY", "HTTPS_PROXY"):
        monkeypatch.setenv(name, f"http://me:pw@127.0.0.1:{proxy.port}")
    await get(guarded(), plain.url)
    assert proxy.accepts == 0

    trusted = HttpClient.trusted(HostOptions(ca_bundle=pki.bundle, resolve={"mcp.test": ("127.0.0.1",)}))
    assert (await get(trusted, f"{plain.url}/v1")).body == b"from the proxy"
    await get(trusted, f"https://mcp.test:{secure.port}/")
    assert [seen.path for seen in proxy.seen] == [f"{plain.url}/v1", f"mcp.test:{secure.port}"]
    assert {seen.headers["proxy-authorization"] for seen in proxy.seen} == {"Basic bWU6cHc="}

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert (await get(HttpClient.trusted(HostOptions()), plain.url)).body == b""
