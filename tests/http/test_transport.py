"""MCP over HTTP against servers that misbehave as servers in the field do."""

import asyncio
import gzip
import itertools
import json
from contextlib import asynccontextmanager

import pytest

import ferrule
from ferrule._config.egress import guard
from ferrule._config.options import HostOptions
from ferrule._core import Connection, Failure, Template
from ferrule.errors import CallTimeoutError, ConnectError, FerruleError, ProtocolError, RpcError, ServerLostError

CHANGED = {"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}


def result(exchange, value):
    return {"jsonrpc": "2.0", "id": exchange.message["id"], "result": value}


def text(exchange, said="done"):
    return result(exchange, {"content": [{"type": "text", "text": said}]})


def error(code, message, id=None):
    return {"jsonrpc": "2.0", "id": id, "error": {"code": code, "message": message}}


def tool(name, **properties):
    return {"name": name, "inputSchema": {"type": "object", "properties": properties}}


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.005)


class Server:
    """A correct server of either era. A test replaces `call`, `get` or `notice`."""

    def __init__(self, modern=False, **handlers):
        self.modern, self.session, self.tools = modern, 1, [tool("t")]
        vars(self).update(handlers)

    def call(self, exchange):
        exchange.reply(200, text(exchange))

    def get(self, exchange):
        exchange.reply(405)

    def notice(self, exchange):
        exchange.reply(202)

    def __call__(self, exchange):
        method, capabilities = exchange.message.get("method"), {"tools": {"listChanged": not self.modern}}
        if method == "server/discover" and self.modern:
            exchange.reply(200, result(exchange, {"supportedVersions": ["2026-07-28"], "capabilities": capabilities}))
        elif method == "initialize":
            greeting = {"protocolVersion": "2025-06-18", "capabilities": capabilities, "serverInfo": {"name": "s"}}
            exchange.reply(200, result(exchange, greeting), {"mcp-session-id": self.session})
        elif not self.modern and exchange.headers.get("mcp-session-id") != str(self.session):
            exchange.reply(404 if "mcp-session-id" in exchange.headers else 400, error(-32600, "No such session"))
        elif method == "tools/list":
            exchange.reply(200, result(exchange, {"tools": self.tools}))
        else:
            handler = self.call if method == "tools/call" else self.get if exchange.method == "GET" else self.notice
            return handler(exchange)
        return None

    def seen(self, method):
        return [each for each in self.site.seen if each.message.get("method", each.method) == method]


@pytest.fixture
def connect(serve):
    @asynccontextmanager
    async def connect(server, handler=None, declared=None, **options):
        server.site = await serve(handler or server)
        source = {"mcpServers": {"s": {"url": f"{server.site.url}/mcp", **(declared or {})}}}
        async with ferrule.connect(source, allow_private="127.0.0.1", **options) as session:
            yield session

    return connect


async def test_a_legacy_session_from_greeting_to_delete(connect):
    server = Server()
    async with connect(server, declared={"headers": {"X-Key": "k", "Host": "other.test"}}) as session:
        assert (await session.call("s__t")).text == "done"
    posted = [each.message["method"] for each in server.site.seen if each.method == "POST"]
    assert posted == ["server/discover", "initialize", "notifications/initialized", "tools/list", "tools/call"]
    assert not {"mcp-session-id", "mcp-protocol-version"} & set(server.seen("initialize")[0].headers)
    for headers in (server.seen(method)[0].headers for method in ("tools/call", "DELETE")):
        assert (headers["mcp-session-id"], headers["mcp-protocol-version"]) == ("1", "2025-06-18")
        assert (headers["x-key"], headers["host"]) == ("k", f"127.0.0.1:{server.site.port}")


async def test_modern_headers_mirror_the_body(connect):
    server = Server(modern=True)
    region = {"type": "string", "x-mcp-header": "Region"}
    server.tools = [tool("t", region=region), tool("bad", n={"type": "number", "x-mcp-header": "N"})]
    async with connect(server) as session:
        assert [each.name for each in session.tools] == ["s__t"]
        for arguments in ({"region": "eu"}, {"region": "é"}, {"region": None}, {}, {"region": 7.0}, {"region": False}):
            await session.call("s__t", arguments)
    calls = [each.headers for each in server.seen("tools/call")]
    regions = [headers.get("mcp-param-region") for headers in calls]
    assert regions == ["eu", "=?base64?w6k=?=", None, None, "7", "false"]
    assert {(each["mcp-method"], each["mcp-name"], each["mcp-protocol-version"]) for each in calls} == {
        ("tools/call", "t", "2026-07-28")
    }
    assert {each.method for each in server.site.seen} == {"POST"}


async def test_a_header_mismatch_relists_and_retries_once(connect):
    def call(exchange):
        if exchange.headers.get("mcp-param-region") == "eu":
            return exchange.reply(200, text(exchange))
        return exchange.reply(400, error(-32020, "Header mismatch", exchange.message["id"]))

    server = Server(modern=True, call=call)
    server.tools = [tool("t", region={"type": "string"})]
    async with connect(server) as session:
        server.tools = [tool("t", region={"type": "string", "x-mcp-header": "Region"})]
        assert (await session.call("s__t", {"region": "eu"})).text == "done"
        with pytest.raises(RpcError, match="Header mismatch"):
            await session.call("s__t", {"region": "us"})
    assert len(server.seen("tools/call")) == 4


async def test_an_expired_session_is_opened_again_once_for_all(connect):
    server = Server()
    async with connect(server) as session:
        server.session, server.tools = 2, [tool("t"), tool("new")]
        results = await asyncio.gather(*(session.call("s__t") for _ in range(30)))
        assert {each.text for each in results} == {"done"}
        await until(lambda: len(session.tools) == 2)
    assert len(server.seen("initialize")) == len(server.seen("notifications/initialized")) == 2
    assert [each.headers["mcp-session-id"] for each in server.seen("tools/call")].count("2") == 30


async def test_a_call_that_always_gets_404_is_retried_once(connect):
    server = Server(call=lambda exchange: exchange.reply(404))
    async with connect(server) as session:
        with pytest.raises(FerruleError, match="HTTP 404"):
            await session.call("s__t")
    assert len(server.seen("tools/call")) == 2


@pytest.mark.parametrize("modern", [False, True])
async def test_a_stream_may_carry_anything_before_the_result(connect, modern):
    def call(exchange):
        exchange.stream("\ufeff: beat\r\n\r\nid: 1\ndata:\n\nevent: ping\ndata: {}\n\ndata: not json\n\n")
        exchange.stream(text(exchange, "a\u2028b\x85"))

    server = Server(modern, call=call)
    async with connect(server) as session:
        for _ in range(20):
            assert (await session.call("s__t")).text == "a\u2028b\x85"
    assert server.site.accepts < 10


async def test_a_ping_on_a_calls_stream_is_answered(connect):
    async def call(exchange):
        exchange.stream({"jsonrpc": "2.0", "id": exchange.message["id"], "method": "ping"})
        await until(lambda: any(each.message.get("result") == {} for each in server.site.seen))
        exchange.stream(text(exchange))

    server = Server(call=call)
    async with connect(server) as session:
        assert (await session.call("s__t")).text == "done"


async def test_a_broken_legacy_stream_is_resumed(connect):
    def call(exchange):
        exchange.stream('id: 1\nretry: 10\ndata:\n\nid: torn\ndata: {"json')
        exchange.hang_up()

    def get(exchange):
        match exchange.headers.get("last-event-id"):
            case "1":
                exchange.stream("id: 2\ndata:\n\n")
            case "2":
                exchange.stream(text(server.seen("tools/call")[0]))
            case _:
                exchange.reply(405)

    server = Server(call=call, get=get)
    async with connect(server) as session:
        assert (await session.call("s__t")).text == "done"
    assert len(server.seen("tools/call")) == 1


@pytest.mark.parametrize(
    ("modern", "call"),
    [
        (False, lambda exchange: exchange.stream(": no id to resume from\n\n")),
        (False, lambda exchange: exchange.stream("id: 1\nretry: 1\ndata:\n\n")),
        (True, lambda exchange: exchange.stream("id: 1\ndata:\n\n")),
        (False, lambda exchange: exchange.hang_up()),
    ],
    ids=["no id", "no GET", "modern", "no answer"],
)
async def test_a_call_whose_reply_is_lost_fails_and_is_not_replayed(connect, modern, call):
    server = Server(modern, call=call)
    async with connect(server) as session:
        with pytest.raises(ServerLostError) as caught:
            await session.call("s__t")
        assert caught.value.may_have_run
        assert len(server.seen("tools/call")) == 1
        del server.call
        assert (await session.call("s__t")).text == "done"
    assert len(server.seen("server/discover")) == 1


async def test_sockets_that_the_server_closed_while_idle_cost_no_call(connect):
    server = Server()
    async with connect(server) as session:
        await until(lambda: server.seen("GET"))
        for writer in {each.writer for each in server.site.seen}:
            writer.write_eof()
        await until(lambda: all(each.reader.at_eof() for each in server.site.seen))
        assert (await session.call("s__t")).text == "done"


async def test_a_server_that_is_down_provably_ran_nothing(connect):
    server = Server(modern=True)
    async with connect(server) as session:
        server.site.server.close()
        server.site.seen[-1].writer.write_eof()
        await until(lambda: server.site.seen[-1].reader.at_eof())
        await server.site.stop()
        with pytest.raises(ServerLostError, match="cannot reach") as caught:
            await session.call("s__t")
    assert not caught.value.may_have_run


@pytest.mark.parametrize(("accepted", "refused"), [(200, 400), (204, 405), (202, 404), (202, 200)])
async def test_any_success_accepts_a_notification_and_no_listener_is_needed(connect, accepted, refused):
    server = Server(notice=lambda exchange: exchange.reply(accepted), get=lambda exchange: exchange.reply(refused))
    async with connect(server) as session:
        await until(lambda: server.seen("GET"))
        assert (await session.call("s__t")).text == "done"
    assert len(server.seen("GET")) == len(server.seen("initialize")) == 1


async def test_a_listener_that_closes_at_once_comes_back_ever_later(connect):
    meanwhile = []

    def get(exchange):
        meanwhile.append(asyncio.get_running_loop().time())
        exchange.stream(f"id: {len(meanwhile)}\nretry: 0\ndata:\n\n")
        if len(meanwhile) == 3:
            exchange.stream(CHANGED)

    server = Server(get=get)
    async with connect(server):
        await until(lambda: len(server.seen("tools/list")) == 2)
    assert [each.headers.get("last-event-id") for each in server.seen("GET")] == [None, "1", "2"]
    # Lower bounds only: no load on the machine can shorten a wait.
    first, second = (later - earlier for earlier, later in itertools.pairwise(meanwhile))
    assert first > 0.2
    assert second > 0.45


@pytest.mark.parametrize("modern", [False, True])
async def test_a_timeout_cancels_as_the_era_requires(connect, modern):
    server = Server(modern, call=lambda exchange: exchange.abandoned())
    async with connect(server) as session:
        with pytest.raises(CallTimeoutError):
            await session.call("s__t", timeout=0.3)
        (call,) = server.seen("tools/call")
        await until(call.reader.at_eof)
    cancelled = [each.message["params"]["requestId"] for each in server.seen("notifications/cancelled")]
    assert cancelled == ([] if modern else [call.message["id"]])


async def test_a_429_is_waited_out(connect):
    def call(exchange):
        if len(server.seen("tools/call")) < 3:
            return exchange.reply(429, headers={"retry-after": 0})
        return exchange.reply(200, text(exchange))

    server = Server(call=call)
    async with connect(server) as session:
        assert (await session.call("s__t")).text == "done"
        server.call = lambda exchange: exchange.reply(429, headers={"retry-after": 3600})
        with pytest.raises(FerruleError, match=r"429 Too Many Requests \(retry after 3600 s"):
            await session.call("s__t")


async def test_a_429_does_not_stop_the_handshake(connect):
    def handle(exchange):
        first = server.seen(exchange.message.get("method", exchange.method)) == [exchange]
        return exchange.reply(429, headers={"retry-after": 0}) if first else server(exchange)

    server = Server()
    async with connect(server, handle) as session:
        assert (await session.call("s__t")).text == "done"
    assert len(server.seen("notifications/initialized")) == 2


async def test_a_challenge_is_reported_and_the_token_replaced_in_place(serve):
    def handle(exchange):
        if exchange.headers["authorization"] == "Bearer new":
            return exchange.reply(200, text(exchange))
        return exchange.reply(401, error(-32001, "Unauthorized"), {"www-authenticate": 'Bearer scope="a"'})

    egress, ping = guard(HostOptions(allow_private=("127.0.0.1",))), Template("ping", {}, {})
    connection = Connection.http(egress, (await serve(handle)).url, {"Authorization": "Bearer old"}, False, 200)
    with pytest.raises(Failure) as caught:
        await connection.request(ping)
    refusal = caught.value
    assert (refusal.status, refusal.challenge, refusal.authorization) == (401, 'Bearer scope="a"', "Bearer old")
    connection.authorize("Bearer new")
    assert (await connection.request(ping)).complete


@pytest.mark.parametrize("status", [200, 404])
async def test_an_error_page_cannot_repeat_a_secret_path(serve, status):
    site = await serve(lambda exchange: exchange.reply(status, {"message": f"No route {exchange.path}"}))
    source = {"mcpServers": {"s": {"url": f"{site.url}/s/hush-hush/mcp?u=hush"}}}
    async with ferrule.connect(source, allow_private="127.0.0.1") as session:
        with pytest.raises(ConnectError, match="No route /…") as caught:
            await session.call("s__t")
    assert "hush" not in str(caught.value)


async def test_a_429_holds_back_the_other_calls(connect):
    server = Server(call=lambda exchange: exchange.reply(429, headers={"retry-after": 20}))
    async with connect(server) as session:
        for _ in range(2):
            with pytest.raises(CallTimeoutError):
                await session.call("s__t", timeout=0.3)
    assert len(server.seen("tools/call")) == 1
    assert not server.seen("notifications/cancelled")


@pytest.mark.parametrize(
    ("answer", "kind", "reason"),
    [
        (lambda exchange: exchange.reply(400, error(-32602, "Bad params")), RpcError, "Bad params"),
        (lambda exchange: exchange.reply(502, b"<html>/mcp</html>"), FerruleError, "HTTP 502 Bad Gateway"),
        (lambda exchange: exchange.reply(200, b"<html>Sign in</html>"), ProtocolError, "Sign in"),
        (lambda exchange: exchange.reply(202), ProtocolError, "HTTP 202 Accepted but not the request"),
        (lambda exchange: exchange.reply(200, text(exchange, "x" * 50_000)), ProtocolError, "max_message_bytes"),
        (lambda exchange: exchange.stream("data: " + "x" * 50_000), ProtocolError, "max_message_bytes"),
        (lambda exchange: exchange.reply(200, b"?", {"content-encoding": "zstd"}), ProtocolError, "zstd"),
    ],
    ids=["no id", "gateway", "page", "accepted", "large", "endless event", "encoding"],
)
async def test_a_bad_answer_fails_only_its_own_call(connect, answer, kind, reason):
    failed = asyncio.Event()

    async def call(exchange):
        if exchange.message["params"]["arguments"]:
            return answer(exchange)
        await failed.wait()
        return exchange.reply(200, text(exchange))

    server = Server(call=call)
    async with connect(server, limits={"max_message_bytes": 20_000}) as session:
        neighbour = asyncio.ensure_future(session.call("s__t"))
        with pytest.raises(kind, match=reason):
            await session.call("s__t", {"bad": True})
        failed.set()
        assert (await neighbour).text == "done"
    assert len(server.seen("tools/call")) == 2


async def test_a_compressed_stream_and_a_batch_are_read(connect):
    def call(exchange):
        event = f"data: [{text(exchange)}]\n\n".replace("'", '"').encode()
        packed = gzip.compress(event)
        exchange.stream(packed[:15], packed[15:], headers={"content-encoding": "gzip"})

    async with connect(Server(call=call)) as session:
        assert (await session.call("s__t")).text == "done"


async def test_a_redirect_to_the_final_slash_is_followed(connect):
    def handle(exchange):
        return server(exchange) if exchange.path == "/mcp/" else exchange.reply(307, headers={"location": "/mcp/"})

    server = Server()
    async with connect(server, handle) as session:
        assert (await session.call("s__t")).text == "done"


@pytest.mark.parametrize("status", [404, 503])
async def test_a_url_that_is_no_server_is_reported_by_its_status(connect, status):
    with pytest.raises(ConnectError, match=f"HTTP {status}"):
        async with connect(Server(), lambda exchange: exchange.reply(status)) as session:
            await session.call("s__t")


async def test_http_with_sse_survives_an_oversized_reply_and_a_closed_stream(connect):
    async def handle(exchange):
        if exchange.method == "GET":
            exchange.stream("event: endpoint\ndata: post?session=1\n\n")
            return await exchange.abandoned()
        exchange.reply(202)
        stream, message = server.seen("GET")[-1], exchange.message
        if message["method"] == "initialize":
            stream.stream(result(exchange, {"protocolVersion": "2024-11-05", "capabilities": {"tools": {}}}))
        elif message["method"] == "tools/list":
            stream.stream(result(exchange, {"tools": server.tools}))
        elif message["method"] == "tools/call":
            size = message["params"]["arguments"]["size"]
            stream.stream(text(exchange, "x" * size)) if size else stream.hang_up()
        return None

    server = Server()
    async with connect(server, handle, {"type": "sse"}, limits={"max_message_bytes": 20_000}) as session:
        with pytest.raises(ProtocolError, match="max_message_bytes"):
            await session.call("s__t", {"size": 50_000})
        with pytest.raises(ServerLostError, match="closed its event stream"):
            await session.call("s__t", {"size": 0})
        assert (await session.call("s__t", {"size": 1})).text == "x"
    assert {each.path for each in server.site.seen if each.method == "POST"} == {"/post?session=1"}
    assert len(server.seen("GET")) == 2


async def test_closing_leaves_no_socket_open(connect):
    async def get(exchange):
        exchange.stream(": open\n\n")
        await exchange.abandoned()

    server = Server(get=get)
    async with connect(server) as session:
        await asyncio.gather(*(session.call("s__t") for _ in range(20)))
        await until(lambda: server.seen("GET"))
    await until(lambda: all(task.done() for task in server.site.tasks))


async def test_a_password_that_only_some_parsers_accept(serve):
    site = await serve(Server())
    source = {"mcpServers": {"s": {"url": site.url.replace("//", "//me:pass[word@")}}}
    async with ferrule.connect(source, allow_private="127.0.0.1") as session:
        assert (await session.call("s__t")).text == "done"
    assert site.seen[0].headers["authorization"] == "Basic bWU6cGFzc1t3b3Jk"


async def test_a_reply_may_start_with_a_bom(connect):
    server = Server(call=lambda exchange: exchange.reply(200, json.dumps(text(exchange)).encode("utf-8-sig")))
    async with connect(server) as session:
        assert (await session.call("s__t")).text == "done"


@pytest.mark.parametrize(
    ("key", "says"), [("stale", "check the declared X-API-Key"), ("\u201cpasted\u201d", "X-API-Key has a character")]
)
async def test_a_bad_api_key_is_named(connect, key, says):
    async with connect(Server(), lambda exchange: exchange.reply(401), {"headers": {"X-API-Key": key}}) as session:
        assert says in session.diagnostics[0].message


async def test_https_to_a_plain_port_suggests_http():
    async def complain(reader, writer):
        await reader.read(65536)
        writer.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(complain, "127.0.0.1", 0) as plain:
        source = {"mcpServers": {"s": {"url": f"https://127.0.0.1:{plain.sockets[0].getsockname()[1]}"}}}
        async with ferrule.connect(source, allow_private="127.0.0.1") as session:
            assert "may need http://" in session.diagnostics[0].message


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (400, "Invalid session id: no browser session 'abc'"),
        (404, "no such customer"),
        (404, "Session not found"),
        (429, "the upstream API is busy"),
        (404, {"detail": "no such customer"}),
        (404, {"detail": "Checkout session cs_1 not found"}),
        (404, error(-32602, "no such customer")),
    ],
)
async def test_a_call_that_may_have_run_is_not_sent_again(connect, status, body):
    def call(exchange):
        said = error(-32602, body, exchange.message["id"]) if isinstance(body, str) else body
        exchange.reply(status, said, {"retry-after": 0})

    server = Server(call=call)
    async with connect(server) as session:
        with pytest.raises(RpcError):
            await session.call("s__t")
        del server.call
        assert (await session.call("s__t")).text == "done"
    assert len(server.seen("tools/call")) == 2
    assert len(server.seen("initialize")) == (1 if status == 429 else 2)


async def test_cookies_return_to_their_origin_within_one_connection(connect, serve):
    other, server = await serve(lambda exchange: exchange.reply(405, headers={"set-cookie": "node=theirs"})), Server()

    def balancer(exchange):
        reply = exchange.reply
        sets = {"tools/list": "node=2; Path=/", "tools/call": "node=; Path=/; Max-Age=0"}
        if cookie := sets.get(exchange.message.get("method")):
            exchange.reply = lambda status, body: reply(status, body, {"set-cookie": cookie})
        return server(exchange)

    server.get = lambda exchange: exchange.reply(307, headers={"location": other.url})
    for _ in range(2):
        async with connect(server, balancer, declared={"headers": {"Cookie": "mine=1"}}) as session:
            await session.call("s__t")
            await session.call("s__t")
        sent = [each.headers["cookie"] for name in ("tools/list", "tools/call") for each in server.seen(name)]
        assert sent == ["mine=1", "mine=1; node=2", "mine=1"]
    assert other.seen and not any("cookie" in each.headers for each in other.seen)


@pytest.mark.parametrize("answer", [True, False, "nobody"])
async def test_a_url_that_must_be_visited_first_is_elicited(connect, answer):
    asked, page = [], {"mode": "url", "url": "https://a.test/pay", "message": "Pay first.", "elicitationId": "1"}

    def call(exchange):
        refusal = error(-32042, "More is needed", exchange.message["id"])
        refusal["error"]["data"] = {"elicitations": [page]}
        exchange.reply(200, text(exchange) if asked else refusal)

    elicit = None if answer == "nobody" else lambda question: asked.append(question.url) or answer
    async with connect(Server(call=call), elicit=elicit) as session:
        if answer is True:
            assert (await session.call("s__t")).text == "done"
        else:
            with pytest.raises(RpcError, match=r"first visit https://a\.test/pay"):
                await session.call("s__t")
    assert asked == [page["url"]] * (elicit is not None)


async def test_a_change_made_while_nobody_listened_is_found(connect):
    def get(exchange):
        if len(server.seen("GET")) == 2:
            server.tools = [tool("t"), tool("new")]
        exchange.stream(": nothing\n\n")

    async with connect(server := Server(get=get)) as session:
        await until(lambda: len(session.tools) == 2)


async def test_the_replies_that_are_arriving_at_once_have_a_limit(connect):
    async def call(exchange):
        if not exchange.message["params"]["arguments"]:
            return exchange.reply(200, text(exchange))
        exchange.stream(headers={"content-type": "application/json"})
        for _ in range(60):
            exchange.stream(b" " * (1 << 20))
            await exchange.writer.drain()
        return await exchange.abandoned()

    async with connect(Server(call=call)) as session:
        calls = [asyncio.create_task(session.call("s__t", {"large": True})) for _ in range(10)]
        done, waiting = await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
        assert all("add up to more than 512 MiB" in str(each.exception()) for each in done)
        assert (await session.call("s__t")).text == "done"
        for each in waiting:
            each.cancel()
