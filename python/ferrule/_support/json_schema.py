"""Following references within a JSON Schema."""

from typing import Any
from urllib.parse import unquote

from ferrule._support.lenient import as_dict


def pointer_path(root: dict[str, Any], reference: object) -> list[Any]:
    """Each value that a pointer such as `#/$defs/a` passes, from the root to its target. Empty if it has no target."""
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return []
    passed: list[Any] = [root]
    for part in unquote(reference).split("/")[1:]:
        if isinstance(value := passed[-1], list):
            value = {str(index): item for index, item in enumerate(value)}
        passed.append(as_dict(value).get(part.replace("~1", "/").replace("~0", "~")))
    return [] if passed[-1] is None else passed


def target_of(reference: object, root: dict[str, Any]) -> dict[str, Any] | None:
    """The schema that a `$ref` points to. None unless it is a JSON Pointer to an object within `root`."""
    passed = pointer_path(root, reference)
    return passed[-1] if passed and isinstance(passed[-1], dict) else None
