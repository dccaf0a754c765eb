"""The flags by which `run`, `chat` and `batch` set up a run, as the keywords of `session.run` do."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import click

from ferrule._cli.common import flag_group
from ferrule._cli.values import split_pairs, typed


class JsonArgument(click.ParamType[Any]):
    """JSON, or the name of a file that holds it."""

    name = "FILE|JSON"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return json.loads(value if value.lstrip().startswith(("{", "[")) else Path(value).read_bytes())
        except OSError as error:
            self.fail(f"cannot read {value}: {error.strerror}", param, ctx)
        except (ValueError, RecursionError) as error:
            self.fail(f"it is not valid JSON: {error}", param, ctx)


def _settings(ctx: click.Context, param: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any] | None:
    return {key: typed(key, text, {}) for key, text in split_pairs(pairs).items()} or None


#: The command receives `system` and `model_options`.
task_flags = flag_group(
    click.option("--system", metavar="TEXT", help="Add this to the agent's instructions."),
    click.option(
        "--model-option",
        "model_options",
        multiple=True,
        callback=_settings,
        metavar="KEY=VALUE",
        help="One of model_options, such as max_tokens=500.",
    ),
)
schema_flag = click.option("--output-schema", type=JsonArgument(), help="A JSON Schema that the answer must fit.")
