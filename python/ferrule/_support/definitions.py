"""Tool definitions as a server lists them, whose schemas stay JSON until someone reads them."""

from typing import Any

from ferrule._core import loads


def expanded(definition: dict[str, Any]) -> dict[str, Any]:
    """The same definition, with the schemas that its listing left as JSON now converted."""
    for key, value in definition.items():
        if type(value) is bytes:
            definition[key] = loads(value)
    return definition
