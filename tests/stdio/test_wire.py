"""Whatever a server writes, each call gets its own answer or a typed error."""

import asyncio
import json
import os
import signal

import pytest

import ferrule
from support import until


def line(result='{"content":[{"type":"text","text":"ok"}]}', id="@ID"):
    return f'{{"jsonrpc":"2.0","id":{id},"result":{result}}}\n'


def text_line(text):
    return line(f'{{"content":[{{"type":"text","text":"{text}"}}]}}')


async def raw(session, data, **more):
    return await session.call("p__raw", {"data": data, **more}, timeout=20)


@pytest.mark.parametrize(
    "data",
    [
        line(id='"@ID"'),
        line(id="@ID.0"),
        line().replace("\n", "\r\n"),
        f"[{line().strip()}]\n",
        "debug: something\n" + line(),
        line('{"content":[]}', id="999") + line(),
        line() + line('{"content":[]}'),
        '{"level":"warn","id":@ID,"error":"a log line"}\n' + line(),
        "upstream said " + text_line("someone else's") + line(),
        '{"jsonrpc":"2.0","method":7,"params":[]}\n' + line(),
        '{"jsonrpc":"2.0","method":"notifications/progress","params":{"progressToken":@ID}}\n' + line(),
        "[" * 100_000 + "\n" + line(),
    ],
    ids=lambda data: data[:40],
)
async def test_oddities_around_a_reply(session, data):
    assert (await raw(session, data)).text == "ok"
    assert (await session.call("p__echo", {"text": "next"})).text == "next"


@pytest.mark.parametrize(
    ("sent", "read"),
    [("it\x92s", "it\ufffds"), ("half \\ud83d", "half \ufffd"), ("a\tb", "a\tb"), ("\\u2028", "\u2028")],
)
async def test_broken_text_is_mended(session, sent, read):
    assert (await raw(session, text_line(sent))).text == read


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (line('{"content":[tru]}'), "not valid JSON"),
        (line()[:40] + "\n", "not valid JSON"),
        (line("null"), "not a JSON object"),
        ('{"jsonrpc":"2.0","id":@ID}\n', "neither"),
        (line('{"a":' + "[" * 300 + "]" * 300 + "}"), "max_json_depth"),
        (line('{"resultType":"mystery"}'), "mystery"),
        (line('{"a":' + "9" * 5000 + "}"), "not valid JSON"),
    ],
    ids=lambda value: value[-30:],
)
async def test_a_malformed_reply_fails_its_call_alone(session, data, cause):
    with pytest.raises(ferrule.ProtocolError, match=cause):
        await raw(session, data)
    assert (await session.call("p__echo", {"text": "next"})).text == "next"


@pytest.mark.parametrize(
    "error", ['{"code":-32602,"message":"bad","data":[1]}', '"bad"', '{"code":"x","message":["bad"]}']
)
async def test_an_rpc_error_of_any_shape(session, error):
    with pytest.raises(ferrule.RpcError, match="bad") as caught:
        await raw(session, f'{{"jsonrpc":"2.0","id":@ID,"error":{error}}}\n')
    assert (caught.value.code, caught.value.data) == ((-32602, [1]) if "data" in error else (0, None))


NULL_ID_ERROR = '{"jsonrpc":"2.0","id":null,"error":{"code":-32700,"message":"cannot parse"}}\n'


async def test_an_error_without_an_id_goes_to_the_only_call_it_can_belong_to(session):
    with pytest.raises(ferrule.RpcError, match="cannot parse"):
        await raw(session, NULL_ID_ERROR)


async def test_among_several_calls_it_goes_to_none_and_explains_the_timeout(session):
    waiting = asyncio.create_task(session.call("p__hang", timeout=1.5))
    await asyncio.sleep(0)
    assert (await raw(session, NULL_ID_ERROR + line())).text == "ok"
    with pytest.raises(ferrule.CallTimeoutError, match=r"matched no request.*cannot parse"):
        await waiting


async def test_large_messages_both_ways_never_interleave(session):
    texts = [f'{n}"é😀\n' * 100_000 for n in range(8)]
    results = await asyncio.gather(*(session.call("p__echo", {"text": text}) for text in texts))
    assert [result.text for result in results] == texts


@pytest.mark.parametrize(
    "data", [text_line("@PAD"), '{"result":{"a":"@PAD"},"jsonrpc":"2.0","id":@ID}\n', text_line("@PAD")[:-6]]
)
async def test_an_oversized_reply_fails_at_once_even_if_it_never_ends(start, data):
    session = await start(limits={"max_message_bytes": 10_000})
    with pytest.raises(ferrule.ProtocolError, match="max_message_bytes"):
        await raw(session, data, pad=500_000)
    assert (await raw(session, "\n" + line())).text == "ok"


async def test_an_endless_line_ends_the_server(start):
    session = await start(limits={"max_message_bytes": 10_000})
    with pytest.raises(ferrule.ServerLostError, match="endless line"):
        await session.call("p__flood", {"data": "x" * 1024, "times": 1000})


async def test_a_flood_of_notifications_and_requests_holds_up_no_call(session):
    messages = [{"method": "notifications/message"}, {"method": "notifications/x"}, {"id": 0, "method": "x"}]
    data = "".join(json.dumps({"jsonrpc": "2.0", **message}) + "\n" for message in messages)
    assert (await session.call("p__flood", {"data": data, "times": 10})).text == "flooded"


@pytest.mark.parametrize(("method", "member"), [("ping", "result"), ("roots/list", "error"), ("nonsense", "error")])
async def test_every_request_from_the_server_is_answered(session, method, member):
    answer = (await session.call("p__ask", {"method": method})).structured
    assert answer[member] == {} if member == "result" else answer[member]["code"] == -32601


async def test_the_host_sends_no_ping(session, about):
    assert "ping" not in [message["method"] for message in (await about(session))["received"]]


async def test_a_deadline_covers_a_server_that_has_stopped_reading(session, about):
    pid = (await about(session))["pid"]
    os.kill(pid, signal.SIGSTOP)
    calls = [session.call("p__echo", {"text": "x" * 3_000_000}, timeout=0.3) for _ in range(2)]
    begun, unsent = await asyncio.gather(*calls, return_exceptions=True)
    os.kill(pid, signal.SIGCONT)
    assert isinstance(begun, ferrule.CallTimeoutError)
    assert "never sent" in str(unsent)
    assert (await session.call("p__echo", {"text": "whole"})).text == "whole"


async def test_stderr_is_drained_live_labelled_private_and_rotated(session, home):
    log = home / "logs" / "mcp-stderr.log"
    await session.call("p__stderr", {"parts": ["x" * 9999 + "\n"], "times": 1000})
    await session.call("p__stderr", {"parts": ["\x1b[31mlast\n"]})
    await until(lambda: log.exists() and log.read_text().endswith("[p] \ufffd[31mlast\n"))
    assert log.stat().st_mode & 0o777 == 0o600
    assert log.with_suffix(".log.1").exists()


async def test_a_secret_reaches_the_direct_caller_and_nothing_else(start, about, home, monkeypatch):
    secret = "sk-wire-0123456789"
    monkeypatch.setenv("API_TOKEN", secret)
    session = await start(keys={"env": {"T": "${API_TOKEN}", "PLACE": "/ordinary/path"}})
    assert (await about(session))["env"]["T"] == secret
    await session.call("p__stderr", {"parts": [secret[:9], secret[9:] + " /ordinary/path\n"]})
    with pytest.raises(ferrule.ServerLostError) as caught:
        await session.call("p__crash", {"last_words": secret})
    assert caught.value.stderr == "[redacted] /ordinary/path\n[redacted]"
    assert not any(secret in path.read_text() for path in (home / "logs").iterdir())


async def test_only_a_sample_of_stray_output_is_logged(session, home):
    assert (await raw(session, "x\n" * 100_000 + line())).text == "ok"
    assert 0 < (home / "logs" / "mcp-stderr.log").read_text().count("[p stdout] x") < 10_000


async def test_calls_cancelled_behind_a_stalled_server_are_never_sent(session, about):
    pid = (await about(session))["pid"]
    os.kill(pid, signal.SIGSTOP)
    blocker = asyncio.create_task(session.call("p__echo", {"text": "x" * 3_000_000}))
    calls = [asyncio.create_task(session.call("p__echo", {"text": str(n)})) for n in range(20_000)]
    await asyncio.sleep(0)
    for call in reversed(calls[1:-1]):
        call.cancel()
    os.kill(pid, signal.SIGCONT)
    await asyncio.gather(blocker, calls[0], calls[-1])
    sent = [m["params"].get("arguments") for m in (await about(session))["received"][-3:-1]]
    assert sent == [{"text": "0"}, {"text": "19999"}]
