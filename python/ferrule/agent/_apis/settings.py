"""`model_options`: which there are, and each API's own name for those that several have. The rest go as written."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ferrule._config.shapes import nearest
from ferrule._support.lenient import as_dict

Settings = Mapping[str, Any]
Json = dict[str, Any]

#: Those that OpenAI has only in Chat Completions.
CHAT_ONLY = ("seed", "stop", "stop_sequences", "logit_bias", "frequency_penalty", "presence_penalty")
_LENGTH = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_STOP = ("stop", "stop_sequences")
# A list of what is allowed, because gateways take `api_base`, `api_key` and headers from a request's body, and APIs
# have options that would reach servers and tools without passing the gate.
_ALLOWED = (
    *("temperature", "top_p", "top_k", "min_p", "typical_p", "repetition_penalty", "repeat_penalty", *CHAT_ONLY),
    *(*_LENGTH, "reasoning", "reasoning_effort", "thinking", "verbosity", "response_format", "output_config"),
    *("tool_choice", "parallel_tool_calls", "cache_control", "logprobs", "top_logprobs"),
)


def why_refused(settings: Settings) -> str | None:
    for key in settings:
        if key not in _ALLOWED:
            guess = nearest(str(key), _ALLOWED)
            advice = f"did you mean '{guess}'?" if guess else f"it may set {', '.join(_ALLOWED)}"
            return f"model_options cannot set '{key}'; {advice} (the operator can send any with extra_body)"
    for names in (_LENGTH, _STOP):
        given = [name for name in names if name in settings]
        if any(settings[name] != settings[given[0]] for name in given):
            return f"model_options has both {' and '.join(given)}, which are one setting; keep one"
    return None


def overlaid(settings: Settings, changes: Settings) -> Settings:
    """A change replaces a setting under any of its names."""
    replaced = {name for names in (_LENGTH, _STOP) if changes.keys() & names for name in names}
    return {key: value for key, value in settings.items() if key not in replaced} | dict(changes)


def unforced(settings: Settings) -> Settings:
    """For the steps after a call: a model that must call a tool at every step can never answer."""
    choice = settings.get("tool_choice")
    if as_dict(choice).get("type", choice) in (None, "auto", "none"):
        return settings
    if as_dict(choice).get("type") == "allowed_tools":  # which tools it may use still holds
        limit, auto = as_dict(choice), {"mode": "auto"}
        nested = {"allowed_tools": as_dict(limit["allowed_tools"]) | auto} if "allowed_tools" in limit else auto
        return {**settings, "tool_choice": limit | nested}
    if "disable_parallel_tool_use" in as_dict(choice):
        return {**settings, "tool_choice": {"type": "auto", **_picked(as_dict(choice), "disable_parallel_tool_use")}}
    return {key: value for key, value in settings.items() if key != "tool_choice"}


def names_tools(settings: Settings) -> bool:
    choice = settings.get("tool_choice")
    return bool(_chosen_tool(choice)) or as_dict(choice).get("type") == "allowed_tools"


def without_tool_settings(fields: Json) -> Json:
    """The APIs refuse these where no tool is offered."""
    return {key: value for key, value in fields.items() if key not in ("tool_choice", "parallel_tool_calls")}


def for_chat(settings: Settings) -> Json:
    return _renamed(settings, max_completion_tokens=("max_output_tokens",), stop=_STOP)


def for_responses(settings: Settings) -> Json:
    fields = _renamed(settings, max_output_tokens=_LENGTH)
    _nest(fields, "reasoning_effort", "reasoning", "effort")
    _nest(fields, "verbosity", "text", "verbosity")
    for key, inner in (("response_format", "json_schema"), ("tool_choice", "function")):
        if inner in (outer := as_dict(fields.get(key))):
            fields[key] = {"type": outer.get("type"), **as_dict(outer[inner])}
    _nest(fields, "response_format", "text", "format")
    if fields.pop("logprobs", None):
        fields["include"] = ["message.output_text.logprobs"]
    return fields


def for_anthropic(settings: Settings) -> Json:
    fields = _with_common_names(settings) | _picked(settings, "cache_control")
    _nest(fields, "reasoning_effort", "output_config", "effort")
    if schema := as_dict(as_dict(fields.get("response_format")).get("json_schema")):
        fields["response_format"] = {"type": "json_schema", **_picked(schema, "schema")}
        _nest(fields, "response_format", "output_config", "format")
    if isinstance(choice := fields.get("tool_choice"), str):
        fields["tool_choice"] = {"type": "any" if choice == "required" else choice}
    elif "function" in as_dict(choice):
        fields["tool_choice"] = {"type": "tool", "name": _chosen_tool(choice)}
    if fields.pop("parallel_tool_calls", None) is False and fields.get("tool_choice") != {"type": "none"}:
        fields["tool_choice"] = {
            "type": "auto",
            **as_dict(fields.get("tool_choice")),
            "disable_parallel_tool_use": True,
        }
    return fields


def for_pydantic_ai(settings: Settings) -> Json:
    fields = _with_common_names(settings)
    if "reasoning_effort" in fields:
        fields["thinking"] = False if (effort := fields.pop("reasoning_effort")) == "none" else effort
    if name := _chosen_tool(fields.get("tool_choice")):
        fields["tool_choice"] = [name]
    return fields


def _with_common_names(settings: Settings) -> Json:
    fields = _renamed(settings, max_tokens=_LENGTH, stop_sequences=_STOP)
    if isinstance(fields.get("stop_sequences"), str):
        fields["stop_sequences"] = [fields["stop_sequences"]]
    return fields


def _chosen_tool(choice: object) -> object:
    return as_dict(as_dict(choice).get("function", choice)).get("name")


def _renamed(settings: Settings, **names: tuple[str, ...]) -> Json:
    """Null unsets an option."""
    given = ((key, value) for key, value in settings.items() if value is not None)
    return {next((new for new, old in names.items() if key in old), key): value for key, value in given}


def _nest(fields: Json, key: str, outer: str, inner: str) -> None:
    if key in fields:
        fields[outer] = as_dict(fields.get(outer)) | {inner: fields.pop(key)}


def _picked(fields: Settings, key: str) -> Json:
    return {key: fields[key]} if key in fields else {}
