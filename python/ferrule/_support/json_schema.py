"""Following references within a JSON Schema."""

from typing import Any
from urllib.parse import unquote

from ferrule._support.lenient import as_dict


def target_of(reference: object, root: dict[str, Any]) -> dict[str, Any] | None:
    """The schema that a `$ref` points to. None unless it is a JSON Pointer to an object within `root`."""
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return None
    target: Any = root
    for part in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = as_dict(target).get(part.replace("~1", "/").replace("~0", "~"))
    return target if isinstance(target, dict) else None
