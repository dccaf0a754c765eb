import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ferrule.agent import Completion, Usage
from support import config, puppet, write


class Scripted:
    """A model whose prompt is its script: a JSON list of [tool, arguments]. It answers with all of the results."""

    async def complete(self, request):
        steps = json.loads(request.messages[0]["content"])
        results = [message["content"] for message in request.messages if message["role"] == "tool"]
        message = {"role": "assistant", "content": json.dumps(results)}
        if len(results) < len(steps):
            name, arguments = steps[len(results)]
            message["tool_calls"] = [{"id": "", "name": name, "arguments": arguments}]
        return Completion(message, Usage(10, 1))


@pytest.fixture
def scripted():
    return Scripted()


@pytest.fixture
def agent(tmp_path):
    return write(tmp_path / "agent" / "mcp.json", config(p=puppet())).parent


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def records(out):
    return lambda: [json.loads(line) for line in out.read_bytes().splitlines()]


class Endpoint(ThreadingHTTPServer):
    """An OpenAI endpoint that repeats the prompt, unless `refuse(prompt)` gives a status and headers."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests = []
        self.refuse = lambda prompt: None

    def handle_error(self, request, client_address):
        """Clients are killed on purpose."""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append(request)
        prompt = request["messages"][-1]["content"]
        status, headers = self.server.refuse(prompt) or (200, {})
        choice = {"message": {"role": "assistant", "content": prompt}, "finish_reason": "stop"}
        reply = {"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 3}}
        body = json.dumps(reply if status == 200 else {"error": {"message": "no"}}).encode()
        self.send_response(status)
        for name, value in {"content-length": len(body), "connection": "close", **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def endpoint():
    with Endpoint() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
