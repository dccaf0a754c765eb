"""Which provider an agent gets. Its folder may ask for one by name; endpoints and keys are the operator's alone."""

from __future__ import annotations

import os
from dataclasses import replace

from ferrule._config import ModelSpec
from ferrule._config.options import Endpoint, HostOptions
from ferrule._config.shapes import nearest
from ferrule.agent._provider import Provider
from ferrule.errors import DeclarationError, UsageError

_BUILT_IN = {"openai": Endpoint("openai"), "anthropic": Endpoint("anthropic")}
_OFFICIAL = {"openai": "https://api.openai.com/v1", "anthropic": "https://api.anthropic.com"}

# A list of what is allowed, because gateways take `api_base`, `api_key` and headers from a request's body, and APIs
# have options that would reach servers and tools without passing the gate.
_MODEL_OPTIONS = (
    *("temperature", "top_p", "top_k", "min_p", "typical_p", "seed", "stop", "stop_sequences", "logit_bias"),
    *("max_tokens", "max_completion_tokens", "frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("repeat_penalty", "reasoning", "reasoning_effort", "thinking", "verbosity", "response_format", "output_config"),
    *("tool_choice", "parallel_tool_calls", "cache_control"),
)


def choose_provider(model: ModelSpec, options: HostOptions) -> Provider:
    name = _provider_name(model, options)
    if options.fake_script and name != "fake":
        raise UsageError(f"a fake script is for the fake provider, and the provider is {name}; drop one of the two")
    if name == "fake":
        from ferrule.agent._fake import FakeProvider

        script = options.fake_script or model.fake_script
        return FakeProvider.from_file(script) if script else FakeProvider()

    endpoint = _endpoint(name, options)
    model_name = options.model or model.name
    if not model_name and endpoint.base_url == _OFFICIAL[endpoint.api]:
        raise UsageError(f"{name} needs a model: pass --model, or set model.model_name in agent.yaml")
    for key in model.options:
        if key not in _MODEL_OPTIONS:
            guess = nearest(key, _MODEL_OPTIONS)
            advice = f"did you mean '{guess}'?" if guess else f"it may set {', '.join(_MODEL_OPTIONS)}"
            raise DeclarationError(f"agent.yaml: model_options cannot set '{key}'; {advice}")

    from ferrule.agent._anthropic import AnthropicProvider
    from ferrule.agent._openai import OpenAIProvider

    kind = AnthropicProvider if endpoint.api == "anthropic" else OpenAIProvider
    # A server with one model, such as llama.cpp, takes any name.
    return kind(endpoint, model_name or "default", model.options, options)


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
        known = ", ".join(dict.fromkeys([*_BUILT_IN, "fake", *options.providers]))
        raise UsageError(f"no provider is named {name!r}; use one of {known}, or add it to `providers` in config.yaml")
    prefix = endpoint.api.upper()
    variable = endpoint.api_key_env or (None if endpoint.base_url else f"{prefix}_API_KEY")
    url = options.base_url or endpoint.base_url or os.environ.get(f"{prefix}_BASE_URL") or _OFFICIAL[endpoint.api]
    given = options.api_key if options.provider or name not in options.providers else None
    key = (given or endpoint.api_key or os.environ.get(variable or "", "")).strip()
    if not url.lower().startswith(("http://", "https://")):
        raise UsageError(f"{prefix}_BASE_URL must start with http:// or https://")
    if not key and (endpoint.api_key_env or url == _OFFICIAL[endpoint.api]):
        raise UsageError(f"{name} needs a key: set {variable or 'api_key in config.yaml'}")
    return Endpoint(endpoint.api, url, key, variable)
