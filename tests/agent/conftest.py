import pytest

from agent.model_server import ModelServer


@pytest.fixture(autouse=True)
def no_real_endpoints(monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr("ferrule.agent._recovery._FIRST_WAIT", 0.001)


@pytest.fixture(params=["openai", "openai-responses", "anthropic"])
def model(request):
    with ModelServer(request.param) as server:
        yield server


@pytest.fixture
def local_model():
    """Like Ollama or llama.cpp: OpenAI's API, and no key."""
    with ModelServer("openai", key=None) as server:
        server.strict = False
        yield server
