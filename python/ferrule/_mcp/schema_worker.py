"""Runs the JSON Schema validator. It is also a program, for checks of unknown cost, and so imports none of ferrule."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from jsonschema_rs import FancyRegexOptions, RegexOptions, Validator

SECONDS = 2
UNCHECKED = "the result could not be checked against the tool's output schema"


class UnusableSchemaError(Exception):
    """It is malformed, or refers to a document that is not in it."""


def compiled(schema: Any, patterns: RegexOptions | FancyRegexOptions) -> Validator:
    import jsonschema_rs

    try:
        return jsonschema_rs.validator_for(schema, validate_formats=False, pattern_options=patterns, offline=True)
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        raise UnusableSchemaError(getattr(error, "message", error)) from None


def first_fault(validator: Validator, data: Any) -> str:
    """Empty if there is none."""
    from jsonschema_rs import ValidationError

    try:
        if not validator.is_valid(data):
            validator.validate(data)
    except ValidationError as error:
        place = "".join(f"/{step}" for step in error.instance_path) or "its root"
        return f"the result breaks the tool's output schema at {place}: {error.message}"
    except ValueError as error:
        return f"{UNCHECKED}: {error}"
    return ""


def _main() -> None:
    import faulthandler
    import json
    from functools import lru_cache

    lines = iter(sys.stdin.buffer)
    sys.path[:] = json.loads(next(lines))
    from jsonschema_rs import FancyRegexOptions

    validator_for = lru_cache(maxsize=32)(lambda schema: compiled(json.loads(schema), FancyRegexOptions()))
    for schema, data in zip(lines, lines, strict=False):
        # This needs neither the interpreter's lock nor a living parent.
        faulthandler.dump_traceback_later(SECONDS, exit=True)
        try:
            fault = first_fault(validator_for(schema), json.loads(data))
        except UnusableSchemaError as error:
            fault = f"{UNCHECKED}, which is unusable: {error}"
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(fault), flush=True)


if __name__ == "__main__":
    _main()
