"""The columns by which a row sets up its own run, as the keywords of `session.run` do."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Mapping, Set
from contextlib import suppress
from pathlib import Path
from typing import Any

from ferrule._support.lenient import from_json
from ferrule.agent._apis.settings import overlaid
from ferrule.agent._task import read_task

Options = dict[str, Any]

MEANINGS = {
    "system": "is added to the agent's instructions",
    "messages": "are the conversation so far",
    "images": "go with the prompt",
    "tools": "are the only ones that the model may use",
    "model_options": "are sent to the model",
    "output_schema": "is what the answer must fit",
}
_NEAR_MISSES = {"image": "images", "image_url": "images", "system_prompt": "system", "history": "messages"}
_NEAR_MISSES |= dict.fromkeys(("temperature", "max_tokens", "tool_choice", "response_format"), "model_options")
#: The columns that a job speaks of as it starts, by each spelling in lower case, such as `model options`.
NOTABLE = {name.replace("_", gap): name for name in (*MEANINGS, *_NEAR_MISSES) for gap in ("", " ", "-", "_")}


def read_cells(cells: Mapping[str, Any], prompt: str | None, folder: Path) -> Options:
    """Checked, and with its images read: a row then needs no file. Raises InputError or ValueError."""
    options = {name: _value(name, cell) for name, cell in cells.items()}
    task = read_task(prompt, options, folder)
    if task.tools is not None:
        options["tools"] = sorted(task.tools)
    if task.prompt and "images" in task.prompt:
        options["images"] = task.prompt["images"]
    return options


def with_defaults(options: Options, defaults: Mapping[str, Any]) -> Options:
    """A row's own setting replaces the job's."""
    merged = {**defaults, **options}
    if "output_schema" in options:
        merged.pop("output_type", None)
    if "model_options" in options and "model_options" in defaults:
        merged["model_options"] = overlaid(defaults["model_options"], options["model_options"])
    return merged


def identity(cells: Mapping[str, Any]) -> bytes:
    """The same however the file is saved. An image counts by its path, so that a missing one can be supplied."""
    values = dict(cells)
    with suppress(ValueError):
        values = {name: _value(name, cell) for name, cell in cells.items()}
    return json.dumps(values, skipkeys=True, default=_as_json).encode()


def explanations(columns: Collection[str], in_template: Collection[str]) -> Iterator[str]:
    """`columns` are the NOTABLE ones that hold anything, and that the template does not take."""
    if said := [f"`{name}` {meaning}" for name, meaning in MEANINGS.items() if name in columns]:
        yield f"note: columns set up each row's run: {'; '.join(said)}. Rename a column to have it ignored"
    if "images" in in_template:
        yield "warning: the template takes `images` as text, so no image is sent; leave {images} out of it to send them"
    for name, meant in _NEAR_MISSES.items():
        if name in columns:
            yield f"warning: the column `{name}` is ignored; it would count as, or within, `{meant}`"


def _as_json(value: object) -> object:
    return sorted(map(str, value)) if isinstance(value, Set) else repr(value)


def _value(name: str, cell: object) -> object:
    """A table's cell holds JSON as text, or else one image, or names with commas between."""
    if name == "system" or not isinstance(cell, str):
        return cell
    if name in ("images", "tools") and not cell.lstrip().startswith("["):
        return [cell.strip()] if name == "images" else cell.replace(",", " ").split()
    try:
        return from_json(cell)
    except ValueError as error:
        raise ValueError(f"its {name} must be JSON: {error}") from None
