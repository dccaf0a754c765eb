"""Reading what servers send: a member that is null, or of the wrong type, counts as absent."""

import binascii
from typing import Any

from ferrule._core import loads


def as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else ""


def from_json(text: str) -> Any:
    """Raises ValueError."""
    return loads(text.encode(errors="replace"))


def from_base64(text: str) -> bytes:
    """In either alphabet, wrapped or unpadded. Raises ValueError at any other character, and skips none."""
    digits = "".join(text.split()).rstrip("=").replace("-", "+").replace("_", "/")
    return binascii.a2b_base64(digits + "=" * (-len(digits) % 4), strict_mode=True)
