"""The form that an answer must have: a Python type, or a JSON Schema."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from ferrule._core import dumps, loads, scrub
from ferrule._support.lenient import from_json
from ferrule.agent._errors import InputError

_MAX_ERRORS = 5
_LONGEST_ERROR = 300
_THINKING = re.compile(r"\A\s*<think>.*?</think>", re.DOTALL)
#: A schema that has none of these accepts anything.
_KEYWORDS = {"type", "properties", "required", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf", "not", "if"}
_FENCED = re.compile(r"^[ \t]*```[A-Za-z]*[ \t]*\r?\n(.*?)```", re.DOTALL | re.MULTILINE)


class OutputMismatch(Exception):
    """Says how a reply fails to be the answer."""


class OutputFormat(NamedTuple):
    schema: dict[str, Any]
    #: From JSON, as text and as parsed, to the answer's value. Raises OutputMismatch.
    validate: Callable[[str, Any], Any]

    @property
    def instructions(self) -> str:
        rule = "When you have the answer, reply with one JSON value that fits this JSON Schema, and no other text."
        return f"{rule}\n{dumps(self.schema).decode()}"

    def read(self, reply: str) -> tuple[str, Any]:
        """The JSON in a reply, and its value. Models like to put it in a code block; two would leave a doubt."""
        text = _THINKING.sub("", reply).strip()
        if text.count("```") == 2 and not text.startswith(("{", "[", '"')) and (fenced := _FENCED.search(text)):
            text = fenced[1].strip()
        try:
            dumps(value := from_json(text))  # NaN can be read, and not written
        except ValueError as error:
            # Where the answer is to be a string, models leave out the quotes.
            if not text or self.schema.get("type") != "string":
                raise OutputMismatch(f"it is not JSON ({error})") from None
            value, text = text, dumps(text).decode()
        return text, self.validate(text, value)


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

    def validate(text: str, _: Any) -> Any:
        try:
            return adapter.validate_json(text)
        except ValidationError as error:
            raise _mismatch((each["loc"], each["msg"]) for each in error.errors()) from None

    return OutputFormat(adapter.json_schema(), validate)


@lru_cache(maxsize=128)
def _of_schema(text: bytes) -> OutputFormat:
    from jsonschema_rs import ReferencingError, validator_for

    schema = loads(text)
    if schema.keys() & {"schema", "json_schema"} and "properties" not in schema:
        raise ValueError("give the schema itself, without the object around it")
    if schema and _KEYWORDS.isdisjoint(schema):
        raise ValueError('it has no `type`; write one such as {"type": "object", "properties": {...}}')
    try:
        validator = validator_for(schema, validate_formats=True, offline=True)
    except ReferencingError as error:
        raise ValueError(error) from None

    def validate(_: str, value: Any) -> Any:
        if not validator.is_valid(value):
            raise _mismatch((each.instance_path, each.message) for each in validator.iter_errors(value))
        return value

    return OutputFormat(schema, validate)


def _mismatch(errors: Iterable[tuple[Iterable[object], str]]) -> OutputMismatch:
    told = islice(errors, _MAX_ERRORS)
    return OutputMismatch("; ".join(f"at /{'/'.join(map(str, path))}: {_shortened(message)}" for path, message in told))


def _shortened(message: str) -> str:
    """It may start by quoting a long value, and says what is wrong at its end."""
    message = scrub(message)
    return message if len(message) <= _LONGEST_ERROR else f"…{message[-_LONGEST_ERROR:]}"
