"""Which provider an agent gets. Its folder may ask for one by name; endpoints and keys are the operator's alone."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import cast
from urllib.parse import urlsplit

from ferrule._config import ModelSpec
from ferrule._config.options import APIS, Endpoint, HostOptions
from ferrule.agent._apis.settings import CHAT_ONLY, why_refused
from ferrule.agent._provider import Provider
from ferrule.errors import DeclarationError, UsageError

_BRIDGE = "pydantic-ai"
#: Those that a manifest may ask for. Some others start a program, or read another program's login.
_BRIDGED_APIS = ("google", "google-cloud", "bedrock", "azure", "mistral", "groq", "cohere", "xai")
_BUILT_IN: dict[str, Endpoint] = {api: Endpoint(api) for api in APIS}
_OFFICIAL = {"openai": "https://api.openai.com/v1", "anthropic": "https://api.anthropic.com"}


def choose_provider(model: ModelSpec, options: HostOptions, given: object = None) -> Provider:
    """`given` is the operator's own object: a provider, or a Pydantic AI model."""
    if hasattr(given, "complete"):
        if options.extra_body or options.extra_headers:
            raise UsageError("extra_body and extra_headers are for ferrule's own providers; leave them out")
        return cast("Provider", given)
    name = _BRIDGE if given else _provider_name(model, options)
    if options.fake_script and name != "fake":
        raise UsageError(f"a fake script is for the fake provider, and the provider is {name}; drop one of the two")
    if name == "fake":
        from ferrule.agent._fake import FakeProvider

        script = options.fake_script or model.fake_script
        return FakeProvider.from_file(script) if script else FakeProvider()
    if reason := why_refused(model.options):
        raise DeclarationError(f"agent.yaml: {reason}")
    if name == _BRIDGE and name not in options.providers:
        return _bridge(given or options.model, model.name, options)

    endpoint, model_name = _endpoint(name, options), options.model or model.name
    if not model_name and endpoint.base_url in _OFFICIAL.values():
        raise UsageError(f"{name} needs a model: pass --model, or set model.model_name in agent.yaml")

    from ferrule.agent._apis.anthropic import AnthropicProvider
    from ferrule.agent._apis.chat import ChatProvider
    from ferrule.agent._apis.responses import ResponsesProvider

    api = _api(endpoint, model)
    kind = AnthropicProvider if api == "anthropic" else ChatProvider if api == "openai-chat" else ResponsesProvider
    # A server with one model, such as llama.cpp, takes any name.
    return kind(endpoint, model_name or "default", options)


def inherit(model: ModelSpec, parent: ModelSpec) -> ModelSpec:
    """A subagent that names no provider uses its parent's, but never its parent's script."""
    if model.provider:
        return model
    base = model if model.name else replace(parent, options={**parent.options, **model.options})
    return replace(base, provider=parent.provider, fake_script=model.fake_script)


def _provider_name(model: ModelSpec, options: HostOptions) -> str:
    if options.provider:
        return options.provider
    if options.fake_script:
        return "fake"
    # An operator who names a model or an endpoint does not expect a script to answer.
    if model.provider and not (model.provider == "fake" and (options.model or options.base_url)):
        return model.provider
    if options.base_url:
        return "openai"
    if name := options.model or model.name:
        api = "anthropic" if name.startswith("claude") else "openai"
        if os.environ.get(f"{api.upper()}_API_KEY") or os.environ.get(f"{api.upper()}_BASE_URL"):
            return api
    raise UsageError(
        "no model provider is chosen: pass --provider openai or anthropic with --model, or --base-url for a local "
        "server, or set model.provider in agent.yaml. To try the agent without a model, pass --provider fake"
    )


def _endpoint(name: str, options: HostOptions) -> Endpoint:
    """With its URL and key filled in. A configured endpoint is never sent a key that was meant for another."""
    endpoint = options.providers.get(name) or _BUILT_IN.get(name)
    if endpoint is None:
        known = ", ".join(dict.fromkeys([*_BUILT_IN, _BRIDGE, "fake", *options.providers]))
        raise UsageError(f"no provider is named {name!r}; use one of {known}, or add it to `providers` in config.yaml")
    vendor = endpoint.api.partition("-")[0]
    prefix, official = vendor.upper(), _OFFICIAL[vendor]
    variable = endpoint.api_key_env or (None if endpoint.base_url else f"{prefix}_API_KEY")
    url = options.base_url or endpoint.base_url or os.environ.get(f"{prefix}_BASE_URL") or official
    is_operators = bool(options.provider) or name not in options.providers
    key = ((is_operators and options.api_key) or endpoint.api_key or os.environ.get(variable or "", "")).strip()
    if not url.lower().startswith(("http://", "https://")):
        raise UsageError(f"{prefix}_BASE_URL must start with http:// or https://")
    if not key and (endpoint.api_key_env or url == official):
        raise UsageError(f"{name} needs a key: set {variable or 'api_key in config.yaml'}")
    if options.extra_headers and not is_operators:
        raise UsageError(f"extra_headers may be meant for another endpoint: pass --provider {name}, or put them there")
    headers = {name.lower(): value for name, value in {**endpoint.extra_headers, **options.extra_headers}.items()}
    return Endpoint(endpoint.api, url, key, variable, {**endpoint.extra_body, **options.extra_body}, headers)


def _api(endpoint: Endpoint, model: ModelSpec) -> str:
    """OpenAI's current models use tools only through Responses. Other servers all speak Chat Completions."""
    if endpoint.api != "openai":
        return endpoint.api
    url = urlsplit(endpoint.base_url or "")
    is_openai = f".{url.hostname}".endswith(".api.openai.com") and not url.path.endswith("/chat/completions")
    needs_chat = any(name in CHAT_ONLY for name in (*model.options, *endpoint.extra_body))
    return "openai-responses" if url.path.endswith("/responses") or (is_openai and not needs_chat) else "openai-chat"


def _bridge(model: object, asked_for: str | None, options: HostOptions) -> Provider:
    """`model` is the operator's choice, and `asked_for` the manifest's."""
    if not model:
        if not asked_for:
            raise UsageError(f"{_BRIDGE} needs a model: pass --model PROVIDER:NAME, such as google:NAME")
        has_own = options.api_key or options.base_url or options.extra_headers
        if has_own or asked_for.partition(":")[0] not in _BRIDGED_APIS:
            raise UsageError(f"the manifest cannot choose the model {asked_for!r} by itself; name it with --model")
        model = asked_for
    from ferrule.agent._apis.pydantic_ai import PydanticAIProvider

    extras = options.extra_body, options.extra_headers
    return PydanticAIProvider(model, Endpoint("openai", options.base_url, options.api_key, None, *extras))
