"""The guard, end to end: each way in is aimed at the test's own listener, which must accept nothing."""

import pytest

import ferrule
from ferrule._config.egress import check_url
from ferrule._config.options import HostOptions
from ferrule._mcp.http import HttpClient
from ferrule.errors import EgressError, UsageError

SPELLINGS = [
    "127.0.0.1",
    "127.0.0.1.",
    "127.1",
    "2130706433",
    "0x7f000001",
    "0177.0.0.01",
    "%31%32%37.0.0.1",
    "①②⑦。0。0。1",
    "[::ffff:127.0.0.1]",
    "[::ffff:7f00:1]",
    "localhost",
    "LocalHost.",
    "app.localhost",
    "mcp.test@127.0.0.1",
    "127.0.0.1\\@localhost",
    "127.0.0\t.1",
]


async def get(url, **options):
    return await HttpClient.guarded(HostOptions(**options)).request("GET", url, headers={}, timeout=10)


async def refusal(url, transport="http", **options):
    source = {"mcpServers": {"remote": {"type": transport, "url": url}}}
    with pytest.raises(EgressError) as caught:
        async with ferrule.connect(source, **options) as session:
            await session.call("remote__echo")
    assert caught.value.server == "remote"
    return str(caught.value)


@pytest.mark.parametrize("host", SPELLINGS)
async def test_no_spelling_reaches_loopback(serve, host):
    site = await serve()
    url = f"http://{host}:{site.port}/hush?hush"
    with pytest.raises(EgressError) as early:
        check_url(url, HostOptions())
    with pytest.raises(EgressError) as late:
        await get(url)
    assert "hush" not in f"{early.value} {late.value}"
    assert site.accepts == 0


@pytest.mark.parametrize("transport", ["http", "sse"])
async def test_a_refusal_of_localhost_names_the_flag_that_works(serve, transport):
    site = await serve()
    url = f"http://localhost:{site.port}/mcp"
    assert f"--allow-private localhost:{site.port}" in await refusal(url, transport)
    assert site.accepts == 0
    assert (await get(url, allow_private=(f"localhost:{site.port}",))).status == 200


async def test_a_name_is_judged_by_all_of_its_addresses(serve):
    site = await serve()
    url, resolve = f"http://mcp.test:{site.port}/", {"mcp.test": ["127.0.0.1", "::1"]}
    assert "resolves to ::1, a loopback" in await refusal(url, resolve=resolve, allow_private=["127.0.0.1"])
    assert site.accepts == 0


@pytest.mark.parametrize("transport", ["http", "sse"])
async def test_a_redirect_inward_is_refused(serve, transport):
    inner = await serve()
    outer = await serve(lambda exchange: exchange.reply(307, headers={"location": inner.url}))
    assert "loopback" in await refusal(outer.url, transport, allow_private=[f"127.0.0.1:{outer.port}"])
    assert (outer.accepts, inner.accepts) == (1, 0)


async def test_an_endpoint_event_cannot_name_another_origin(serve):
    other = await serve()
    site = await serve(lambda exchange: exchange.stream(f"event: endpoint\ndata: {other.url}/post\n\n"))
    assert "another origin" in await refusal(site.url, "sse", allow_private=["127.0.0.1"])
    assert other.accepts == 0


async def test_a_proxy_is_no_way_round_the_guard(serve, proxy):
    site = await serve()
    assert "loopback" in await refusal(site.url, proxy=proxy.url)
    assert (proxy.accepts, site.accepts) == (0, 0)


def test_an_allowance_that_could_match_nothing_is_an_error():
    with pytest.raises(UsageError, match="allow_private takes hosts"):
        check_url("https://mcp.test/", HostOptions(allow_private=("*.test",)))
