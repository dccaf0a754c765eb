"""A Python function as a tool. Its type hints give the schema, and its docstring the description."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from inspect import Parameter
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_jsonable_python

from ferrule._calls.call import Arguments, Call
from ferrule._calls.tool import LocalTool
from ferrule._config.names import safe_name
from ferrule._core import dumps, scrub
from ferrule._mcp.results import ToolResult
from ferrule._policy.authority import Requirement
from ferrule._support import background
from ferrule._tools.deadline import within
from ferrule._tools.threads import off_loop
from ferrule.errors import UsageError


class PythonTool(LocalTool):
    kind = "python"

    def __init__(self, function: Callable[..., Any], seconds: float) -> None:
        self._deadline = seconds, "python_timeout_seconds"
        named = function.func if isinstance(function, partial) else function
        given_name: str = getattr(named, "__name__", type(named).__name__)
        if not callable(function) or given_name == "<lambda>":
            raise UsageError(f"each of tools= must be a function with a name, not {given_name}")
        self._function = function
        self._is_async = any(map(inspect.iscoroutinefunction, (function, type(named).__call__)))
        try:
            parameters = inspect.signature(function, eval_str=True).parameters.values()
            # What a partial has bound is the operator's choice: the model neither sees nor replaces it.
            bound = function.keywords if isinstance(function, partial) else {}
            self._parameters = [each for each in parameters if each.name not in bound and not _is_variadic(each)]
            takes_more = not bound and any(each.kind is Parameter.VAR_KEYWORD for each in parameters)
            self._model = _model(safe_name(given_name), self._parameters, takes_more)
            schema = self._model.model_json_schema(schema_generator=_Schema)
        except (PydanticUserError, NameError, TypeError, ValueError) as error:
            reason = str(error).partition("\n")[0].partition(". Set `arbitrary")[0]
            raise UsageError(f"no schema can be made from the type hints of {given_name}: {reason}") from None
        schema.pop("title", None)
        requirement, origin = Requirement(f"tool.call:{safe_name(given_name)}"), f"the Python function {given_name}"
        super().__init__(requirement, given_name, origin, inspect.getdoc(named) or "", schema)

    async def _run(self, call: Call) -> ToolResult:
        return await within(call.timeout, self._deadline, self.name, self._call, call.arguments)

    async def _call(self, arguments: Arguments) -> ToolResult:
        try:
            call = self._bind(self._model.model_validate(arguments))
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:10])
            return ToolResult.of(scrub(f"invalid arguments: {'; '.join(faults)}"), is_error=True)
        except Exception as error:  # from a validator in a hint
            return _failure(error)
        outcome = call() if self._is_async else await off_loop(partial(_called, call))
        if isinstance(outcome, ToolResult):
            return outcome
        result: ToolResult = await background.call_back(_awaited, outcome)
        return result

    def _bind(self, valid: BaseModel) -> Callable[[], Any]:
        keywords = {each.name: value for each, value in zip(self._parameters, vars(valid).values(), strict=True)}
        positional = [keywords.pop(each.name) for each in self._parameters if each.kind is Parameter.POSITIONAL_ONLY]
        return partial(self._function, *positional, **keywords, **(valid.model_extra or {}))


class _Schema(GenerateJsonSchema):
    """Without titles that repeat the names, and without warnings about defaults that are not JSON."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _is_variadic(parameter: Parameter) -> bool:
    return parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def _model(name: str, parameters: list[Parameter], takes_more: bool) -> type[BaseModel]:
    # Fields go by aliases, since a model reserves names that a parameter may have, such as `schema` and `_id`.
    fields: dict[str, Any] = {
        f"parameter_{index}": (
            Annotated[Any if each.annotation is Parameter.empty else each.annotation, Field(alias=each.name)],
            ... if each.default is Parameter.empty else each.default,
        )
        for index, each in enumerate(parameters)
    }
    return create_model(name, __config__=ConfigDict(extra="allow" if takes_more else "forbid"), **fields)


def _called(call: Callable[[], Any]) -> ToolResult | Awaitable[Any]:
    """In a thread. The result is made here too, since that runs the body of a generator."""
    try:
        value = call()
        return value if inspect.isawaitable(value) else _result(value)
    except BaseException as error:
        return _failure(error)


async def _awaited(value: Awaitable[Any]) -> ToolResult:
    try:
        return _result(await value)
    except (Exception, SystemExit) as error:
        return _failure(error)
    except asyncio.CancelledError as error:
        # Something that the function awaited may have been cancelled, though nobody cancelled the call.
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        return _failure(error)


def _failure(error: BaseException) -> ToolResult:
    return ToolResult.of(scrub(f"{type(error).__name__}: {error}".removesuffix(": ")), is_error=True)


def _result(value: Any) -> ToolResult:
    if isinstance(value, ToolResult):
        return value
    plain = value if type(value) is str else to_jsonable_python(value, bytes_mode="base64", inf_nan_mode="strings")
    if plain is None or isinstance(plain, str):
        return ToolResult.of(plain or "")
    return ToolResult.of(dumps(plain).decode(), structured=plain)
