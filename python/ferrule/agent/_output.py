"""The form that an answer must have: a Python type, or a JSON Schema."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from ferrule._core import dumps, loads
from ferrule.agent._errors import InputError

_FAULTS_TOLD = 5
_LONGEST_FAULT = 300
_FENCED = re.compile(r"^[ \t]*```[A-Za-z]*[ \t]*\r?\n(.*?)```", re.DOTALL | re.MULTILINE)


class Misfit(Exception):
    """Says how a reply fails to be the answer."""


class OutputFormat(NamedTuple):
    schema: dict[str, Any]
    #: From JSON, as text and as parsed, to the answer's value. Raises Misfit.
    validate: Callable[[bytes, Any], Any]

    @property
    def instructions(self) -> str:
        rule = "When you have the answer, reply with one JSON value that fits this JSON Schema, and no other text."
        return f"{rule}\n{dumps(self.schema).decode()}"

    def read(self, reply: str) -> tuple[str, Any]:
        """The JSON in a reply, and its value. Models like to put it in a code block; two would leave a doubt."""
        text = reply.strip()
        if text.count("```") == 2 and not text.startswith(("{", "[", '"')) and (fenced := _FENCED.search(text)):
            text = fenced[1].strip()
        try:
            dumps(value := loads(encoded := text.encode(errors="replace")))  # NaN can be read, and not written
        except ValueError as error:
            raise Misfit(f"it is not JSON: {error}") from None
        return text, self.validate(encoded, value)


def of_type(output_type: Any) -> OutputFormat:
    """Any type that pydantic can validate."""
    from pydantic import PydanticUserError

    try:
        return _of_type(output_type)
    except (PydanticUserError, TypeError) as error:
        advice = "a JSON Schema goes in output_schema" if isinstance(output_type, dict) else str(error).split("\n")[0]
        raise InputError(f"cannot use {output_type!r:.100} as output_type: {advice}") from None


def of_schema(schema: object) -> OutputFormat:
    if not isinstance(schema, Mapping):
        raise InputError(f"output_schema must be a JSON Schema, as a mapping, not {type(schema).__name__}")
    try:
        return _of_schema(dumps(dict(schema)))
    except (TypeError, ValueError) as error:
        raise InputError(f"output_schema is not a usable JSON Schema: {getattr(error, 'message', error)}") from None


@lru_cache(maxsize=128)
def _of_type(output_type: Any) -> OutputFormat:
    from pydantic import TypeAdapter, ValidationError

    adapter = TypeAdapter(output_type)

    def validate(text: bytes, _: Any) -> Any:
        try:
            return adapter.validate_json(text)
        except ValidationError as error:
            raise _misfit((each["loc"], each["msg"]) for each in error.errors()) from None

    return OutputFormat(adapter.json_schema(), validate)


@lru_cache(maxsize=128)
def _of_schema(text: bytes) -> OutputFormat:
    from jsonschema_rs import ReferencingError, validator_for

    schema = loads(text)
    # One that is still in an API's wrapper would accept anything.
    if schema.keys() & {"schema", "json_schema"} and "properties" not in schema:
        raise ValueError("give the schema itself, without the object around it")
    try:
        validator = validator_for(schema, validate_formats=True, offline=True)
    except ReferencingError as error:
        raise ValueError(error) from None

    def validate(_: bytes, value: Any) -> Any:
        if not validator.is_valid(value):
            raise _misfit((each.instance_path, each.message) for each in validator.iter_errors(value))
        return value

    return OutputFormat(schema, validate)


def _misfit(faults: Iterable[tuple[Iterable[object], str]]) -> Misfit:
    told = islice(faults, _FAULTS_TOLD)
    return Misfit("; ".join(f"at /{'/'.join(map(str, path))}: {_shortened(message)}" for path, message in told))


def _shortened(message: str) -> str:
    """It may start by quoting a long value, and says what is wrong at its end."""
    return message if len(message) <= _LONGEST_FAULT else f"…{message[-_LONGEST_FAULT:]}"
