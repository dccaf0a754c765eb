"""Loopback servers whose every byte a test controls, a proxy, and a test CA."""

import asyncio
import json
import ssl
from contextlib import suppress
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
import trustme


@dataclass
class Exchange:
    """One request, and the means to answer it."""

    method: str
    path: str
    headers: dict
    body: bytes
    reader: asyncio.StreamReader = field(repr=False)
    writer: asyncio.StreamWriter = field(repr=False)
    streaming: bool = False

    @property
    def message(self):
        return json.loads(self.body) if self.body else {}

    def head(self, status, headers):
        lines = [f"HTTP/1.1 {status} X", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
        self.writer.write("\r\n".join(lines).encode())

    def reply(self, status=200, body=b"", headers=None):
        if not isinstance(body, bytes):
            body, headers = json.dumps(body).encode(), {"content-type": "application/json"} | (headers or {})
        self.head(status, {"content-length": len(body)} | (headers or {}))
        self.writer.write(body)

    def stream(self, *pieces, headers=None):
        """Send text as it is and anything else as an event. The stream ends when the handler returns."""
        if not self.streaming:
            self.streaming = True
            self.head(200, {"content-type": "text/event-stream", "transfer-encoding": "chunked"} | (headers or {}))
        for piece in pieces:
            if not isinstance(piece, str | bytes):
                piece = f"data: {json.dumps(piece, ensure_ascii=False)}\n\n"
            piece = piece.encode() if isinstance(piece, str) else piece
            self.writer.write(b"%x\r\n%b\r\n" % (len(piece), piece))

    def hang_up(self):
        self.writer.close()

    async def abandoned(self):
        with suppress(ConnectionError):
            await self.reader.read()


class Site:
    def __init__(self, handler, tls):
        self.handler, self.tls = handler, tls
        self.accepts = 0
        self.seen = []
        self.tasks = set()

    async def start(self):
        self.server = await asyncio.start_server(self.converse, "127.0.0.1", 0, ssl=self.tls, backlog=4096)
        self.port = self.server.sockets[0].getsockname()[1]
        self.url = f"{'https' if self.tls else 'http'}://127.0.0.1:{self.port}"
        return self

    async def converse(self, reader, writer):
        self.accepts += 1
        self.tasks.add(asyncio.current_task())
        with suppress(asyncio.IncompleteReadError, asyncio.CancelledError, OSError):
            while not writer.is_closing():
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
                headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
                body = await reader.readexactly(int(headers.get("content-length", 0)))
                exchange = Exchange(*first.split()[:2], headers, body, reader, writer)
                self.seen.append(exchange)
                if (pending := self.handler(exchange)) is not None:
                    await pending
                if exchange.streaming and not writer.is_closing():
                    writer.write(b"0\r\n\r\n")
        writer.close()

    async def stop(self):
        self.server.close()
        for task in self.tasks:
            task.cancel()
        await asyncio.gather(*self.tasks)


@pytest.fixture
async def serve():
    """`await serve(handler)` gives a listening Site. A handler is sync or async, and takes an Exchange."""
    sites = []

    async def serve(handler=Exchange.reply, tls=None):
        sites.append(site := await Site(handler, tls).start())
        return site

    yield serve
    for site in sites:
        await site.stop()


@pytest.fixture
async def proxy(serve):
    """Tunnels CONNECT to the loopback port that it names, whatever the host, and answers other requests itself."""

    async def pipe(reader, writer):
        try:
            while data := await reader.read(65536):
                writer.write(data)
        finally:
            writer.close()

    async def handle(exchange):
        if exchange.method != "CONNECT":
            return exchange.reply(200, b"from the proxy")
        reader, writer = await asyncio.open_connection("127.0.0.1", int(exchange.path.rpartition(":")[2]))
        exchange.head(200, {})
        return await asyncio.gather(pipe(exchange.reader, writer), pipe(reader, exchange.writer))

    return await serve(handle)


@pytest.fixture
def pki(tmp_path):
    """A private CA (`bundle`), and a certificate for mcp.test (`pem`, `context`) that notes each SNI (`names`)."""
    authority = trustme.CA()
    certificate = authority.issue_cert("mcp.test")
    pki = SimpleNamespace(bundle=tmp_path / "ca.pem", pem=tmp_path / "server.pem", names=[])
    authority.cert_pem.write_to_path(pki.bundle)
    certificate.private_key_and_cert_chain_pem.write_to_path(pki.pem)
    pki.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    pki.context.sni_callback = lambda _socket, name, _context: pki.names.append(name)
    certificate.configure_cert(pki.context)
    return pki


@pytest.fixture(autouse=True)
def no_proxy_variables(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
