"""The columns by which a row sets up its own run, as the keywords of `session.run` do."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ferrule._core import loads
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


def read_options(cells: Mapping[str, Any], prompt: str | None, folder: Path) -> Options:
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


def explanation(columns: Collection[str]) -> str:
    said = "; ".join(f"`{name}` {meaning}" for name, meaning in MEANINGS.items() if name in columns)
    return f"note: columns set up each row's run: {said}. Rename a column to have it ignored"


def _value(name: str, cell: object) -> object:
    """A table's cell holds JSON as text, or else one image, or names with commas between."""
    if name == "system" or not isinstance(cell, str):
        return cell
    if name in ("images", "tools") and not cell.lstrip().startswith("["):
        return [cell.strip()] if name == "images" else cell.replace(",", " ").split()
    try:
        return loads(cell.encode(errors="replace"))
    except ValueError as error:
        raise ValueError(f"its {name} must be JSON: {error}") from None
