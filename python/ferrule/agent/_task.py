"""What one run is asked to do, checked before any of it is done."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from ferrule._calls.tool import Tool
from ferrule._config.shapes import nearest
from ferrule._core import dumps
from ferrule._support.lenient import as_dict
from ferrule.agent._apis.settings import why_refused
from ferrule.agent._errors import InputError
from ferrule.agent._history import History, read_history
from ferrule.agent._images import ImageSource, read_image
from ferrule.agent._messages import Message
from ferrule.agent._output import OutputFormat, of_schema, of_type


class TaskOptions(TypedDict, total=False):
    """None means not given."""

    #: Follows the agent's own instructions.
    system: str | None
    #: The conversation so far, as an earlier `answer.messages` or in OpenAI's shape. `history` is the same.
    messages: Sequence[Message | Mapping[str, Any]] | None
    history: Sequence[Message | Mapping[str, Any]] | None
    images: Sequence[ImageSource] | None
    #: The only ones that the model may use: tools, or names, which can have `*` in them.
    tools: Iterable[Tool | str] | None
    model_options: Mapping[str, Any] | None


_KNOWN = (*TaskOptions.__annotations__, "output_type", "output_schema")


@dataclass(slots=True)
class Task:
    prompt: Message | None = None
    history: History | None = None
    system: str = ""
    tools: frozenset[str] | None = None
    model_options: Mapping[str, Any] | None = None
    output: OutputFormat | None = None


def read_task(prompt: object, given: Mapping[str, Any], folder: Path = Path()) -> Task:
    """`given` are TaskOptions, with `output_type` or `output_schema`. The paths of images start from `folder`."""
    task = read_options(given) if given else Task()
    if prompt is not None or not (task.history and task.history.messages):
        if not isinstance(prompt, str) or not prompt.strip():
            raise InputError("the prompt is empty" if isinstance(prompt, str | None) else "the prompt must be a string")
        task.prompt = {"role": "user", "content": prompt}
    elif task.history.is_answered:
        raise InputError("there is nothing to answer: remove the assistant's last message, or add a prompt")
    if given and (sources := _listed(given.get("images"), "images", (str, bytes, os.PathLike, Mapping))):
        if task.prompt is None:
            raise InputError("images go with a prompt; give one, or put them in a message")
        task.prompt["images"] = [read_image(each, f"images[{n}]", folder) for n, each in enumerate(sources)]
    return task


def read_options(given: Mapping[str, Any]) -> Task:
    """A task without its prompt and images."""
    for name in given.keys() - _KNOWN:
        guess = nearest(name, _KNOWN)
        raise InputError(f"a run has no option '{name}'" + (f"; did you mean '{guess}'?" if guess else ""))
    given = {name: value for name, value in given.items() if value is not None}
    for one, other in (("messages", "history"), ("output_type", "output_schema")):
        if one in given and other in given:
            raise InputError(f"give {one} or {other}, not both")
    task = Task()
    if not isinstance(system := given.get("system", ""), str):
        raise InputError("system must be a string")
    for name in given.keys() & ("messages", "history"):
        task.history = read_history(given[name], name)
    task.system = "\n\n".join(filter(None, [system, *(task.history.system if task.history else ())]))
    if "tools" in given:
        task.tools = frozenset(map(_tool_name, _listed(given["tools"], "tools", (str, Tool))))
    if "model_options" in given:
        task.model_options = _model_options(given["model_options"])
    if "output_type" in given:
        task.output = of_type(given["output_type"])
    if "output_schema" in given:
        task.output = of_schema(given["output_schema"])
    return task


def _listed(value: object, name: str, single: tuple[type, ...]) -> list[object]:
    if value is None or isinstance(value, single):
        return [] if value is None else [value]
    if not isinstance(value, Iterable) or isinstance(value, Mapping):
        raise InputError(f"{name} must be a list, not {type(value).__name__}")
    return list(value)


def _tool_name(tool: object) -> str:
    """A definition in OpenAI's shape counts by its name."""
    name = tool.name if isinstance(tool, Tool) else as_dict(as_dict(tool).get("function", tool)).get("name", tool)
    if not isinstance(name, str):
        advice = "; a Python function becomes a tool with connect(tools=...)" if callable(tool) else ""
        raise InputError(f"tools must be names of the session's tools, not {type(tool).__name__}{advice}")
    return name


def _model_options(given: object) -> Mapping[str, Any]:
    if not isinstance(given, Mapping):
        raise InputError(f"model_options must be a mapping, not {type(given).__name__}")
    try:
        dumps(options := dict(given))
    except (TypeError, ValueError) as error:
        raise InputError(f"model_options must be JSON values: {error}") from None
    if reason := why_refused(options):
        raise InputError(reason)
    return options
