"""Content blocks other than text, put into words."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from typing import Any

from ferrule._support.lenient import as_dict, from_base64

Block = dict[str, Any]

_NAMING = ("type", "mimeType", "uri")
_FOR_THE_HOST = ("annotations", "icons", "_meta")
#: The members that hold the content itself, when they are of this type.
_CONTENT: dict[str, type] = {"resource": dict, "text": str, "data": str, "blob": str}
_TEXT_TYPE = re.compile(r"text/|application/([\w.-]+\+)?(json|xml|yaml)\b")


def describe(block: Block) -> str:
    """Its heading, and then an embedded document's text."""
    return f"{heading(block)}\n{text}" if (text := document(block)) else heading(block)


def heading(block: Block, remark: str = "") -> str:
    """One line, with all that the block says of itself."""
    details = (f" {key}={json.dumps(value, ensure_ascii=False)}" for key, value in _details(block).items())
    return f"[{label(block)}{''.join(details)}{remark and '; '}{remark}]"


def label(block: Block) -> str:
    """Such as `image image/png`."""
    members = as_dict(block.get("resource")) | block
    return " ".join(str(members[key]) for key in _NAMING if members.get(key))


def document(block: Block) -> str | None:
    """An embedded resource's text, also where it came as a blob."""
    resource = as_dict(block.get("resource"))
    if isinstance(text := resource.get("text"), str):
        return text
    if _TEXT_TYPE.match(str(resource.get("mimeType"))) and (data := binary(block)):
        with suppress(ValueError):
            return from_base64(data).decode()
    return None


def binary(block: Block) -> str | None:
    """Its binary data, in Base64."""
    part = as_dict(block.get("resource")) or block
    return data if isinstance(data := part.get("data", part.get("blob")), str) else None


def _details(block: Block) -> dict[str, Any]:
    """Such as a link's name, title, description and size, or the members of a kind of block that we do not know."""
    modified = as_dict(block.get("annotations")).get("lastModified")
    members = as_dict(block.get("resource")) | block | ({"lastModified": modified} if modified else {})
    return {
        key: value
        for key, value in members.items()
        if key not in _NAMING + _FOR_THE_HOST and type(value) is not _CONTENT.get(key) and value not in (None, "")
    }
