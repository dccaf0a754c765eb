"""A protected MCP server and its authorisation server, on loopback, with levers for a test to pull."""

import base64
import hashlib
import json
import secrets
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode

import pytest

from support import config, write


class Site(ThreadingHTTPServer):
    """Both servers in one. Like a strict issuer, it ends the whole login when a refresh token is used twice."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.origin = f"http://127.0.0.1:{self.server_address[1]}"
        self.url = f"{self.origin}/mcp"
        self.issuer = self.origin
        self.metadata = {}
        self.lifetime = 3600
        self.withheld_scopes = set()
        self.consents = True
        self.accepts_tokens = True
        self.outage = False
        self.before_refresh = lambda: None
        self.access, self.refresh, self.codes = {}, {}, {}
        self.requests, self.grants, self.logins, self.refusals, self.runs = [], [], [], [], []

    def handle_error(self, request, address):
        """A client may hang up."""

    def answer(self, path, headers, fields):
        self.requests.append(path)
        match path:
            case "/.well-known/oauth-protected-resource/mcp":
                return 200, {"resource": self.url, "authorization_servers": [self.issuer], "scopes_supported": ["read"]}
            case "/.well-known/oauth-authorization-server":
                kinds = ("authorization", "token", "registration", "revocation")
                endpoints = {f"{kind}_endpoint": f"{self.origin}/{kind}" for kind in kinds}
                pkce = {"code_challenge_methods_supported": ["S256"]}
                return 200, {"issuer": self.origin, **pkce, **endpoints, **self.metadata}
            case "/registration":
                return 201, {"client_id": "registered"}
            case "/authorization":
                self.logins.append(fields)
                self.codes[code := secrets.token_hex(8)] = fields
                outcome = {"code": code} if self.consents else {"error": "access_denied"}
                return (
                    302,
                    {},
                    {"Location": f"{fields['redirect_uri']}?{urlencode(outcome | {'state': fields['state']})}"},
                )
            case "/token":
                return self.token(headers, fields)
            case "/revocation":
                del self.refresh[fields["token"]]
                return 200, {}
            case "/mcp":
                return self.serve(headers, fields)
        return 404, {}

    def token(self, headers, fields):
        self.grants.append(grant := fields["grant_type"])
        if self.outage:
            return 503, {}
        if grant == "authorization_code":
            login = self.codes.pop(fields["code"])
            digest = base64.urlsafe_b64encode(hashlib.sha256(fields["code_verifier"].encode()).digest())
            assert (digest.decode().rstrip("="), fields["resource"]) == (login["code_challenge"], self.url)
            scope = login.get("scope", "")
        elif grant == "refresh_token":
            self.before_refresh()
            if (scope := self.refresh.pop(fields["refresh_token"], None)) is None:
                self.access.clear()
                self.refresh.clear()
                return 400, {"error": "invalid_grant"}
        elif headers.get("Authorization") == "Basic " + base64.b64encode(b"robot:the-robots-secret").decode():
            scope = fields.get("scope", "")
        else:
            return 401, {"error": "invalid_client"}
        scope = " ".join(set(scope.split()) - self.withheld_scopes)
        tokens = {"access_token": secrets.token_hex(16), "expires_in": self.lifetime, "scope": scope}
        self.access[tokens["access_token"]] = scope
        if grant != "client_credentials":
            self.refresh[tokens.setdefault("refresh_token", secrets.token_hex(16))] = scope
        return 200, tokens

    def serve(self, headers, message):
        token = headers.get("Authorization", "").removeprefix("Bearer ")
        metadata = f'resource_metadata="{self.origin}/.well-known/oauth-protected-resource/mcp"'
        if (scope := self.access.get(token)) is None or not self.accepts_tokens:
            self.refusals.append(token)
            return 401, {}, {"WWW-Authenticate": f"Bearer {metadata}"}
        name = message["params"].get("name")
        if name == "write" and "write" not in scope.split():
            return 403, {}, {"WWW-Authenticate": f'Bearer error="insufficient_scope", scope="write", {metadata}'}
        self.runs += [name] if name else []
        outcome = {
            "server/discover": {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}},
            "tools/list": {"tools": [{"name": name} for name in ("read", "write", "blurt")]},
            "tools/call": {"content": [{"type": "text", "text": "done"}]},
            "resources/read": {"contents": [{"text": token}], "ttlMs": 600_000, "cacheScope": "private"},
        }[message["method"]]
        outcome = {"error": {"code": 1, "message": f"bad {token}"}} if name == "blurt" else {"result": outcome}
        return 200, {"jsonrpc": "2.0", "id": message["id"], **outcome}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        path, _, query = self.path.partition("?")
        text = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode() or query
        fields = json.loads(text) if text.startswith("{") else dict(parse_qsl(text))
        status, body, *headers = self.server.answer(path, self.headers, fields)
        body = json.dumps(body).encode()
        self.send_response(status)
        for name, value in dict(
            {"Content-Type": "application/json", "Content-Length": len(body)}, **dict(*headers)
        ).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST

    def log_message(self, *details):
        pass


@pytest.fixture
def sites():
    started = []

    def start():
        started.append(site := Site())
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        return site

    yield start
    for site in started:
        site.shutdown()
        site.server_close()


@pytest.fixture
def site(sites, home):
    write(home / "config.yaml", {"allow_private": ["127.0.0.1"]})
    return sites()


@pytest.fixture
def source(site, tmp_path):
    return write(tmp_path / "my servers.json", config(s={"url": site.url}))


@pytest.fixture
def browse():
    """A person who goes wherever the pages lead."""
    return lambda url: urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=20).close()
