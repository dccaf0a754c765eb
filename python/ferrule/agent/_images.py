"""Images for a model. Their type is judged by their bytes: a wrong label would have every later request refused."""

from __future__ import annotations

import binascii
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ferrule._support.lenient import from_base64
from ferrule.agent._errors import InputError
from ferrule.agent._messages import Image

#: A file's path, its bytes, a `data:` or `https:` URL, or an image from an earlier message.
ImageSource = str | os.PathLike[str] | bytes | Mapping[str, Any]

# The four types that every API takes.
_TYPES = re.compile(
    rb"(?P<png>\x89PNG\r\n\x1a\n)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF.{4}WEBP)", re.DOTALL
)
_MAX_BYTES = 20 << 20
_URL = re.compile(r"https?://|data:", re.IGNORECASE)


def image_of(content: bytes) -> Image | None:
    if not (found := _TYPES.match(content)):
        return None
    return {"media_type": f"image/{found.lastgroup}", "data": binascii.b2a_base64(content, newline=False).decode()}


def read_image(source: object, place: str, folder: Path | None) -> Image:
    """Without a `folder` no file is read: a conversation may be a stranger's. An endpoint fetches a URL itself."""
    try:
        if isinstance(source, Mapping):
            url = source.get("url")
            source, folder = url or from_base64(str(source.get("data"))), None
        if isinstance(source, str) and _URL.match(source):
            if not source.lower().startswith("data:"):
                return {"url": source}
            source = from_base64(source.partition(",")[2])
    except ValueError:
        raise InputError(f"{place} is not valid Base64") from None
    if folder and isinstance(source, str | os.PathLike):
        path = folder / os.path.expanduser(source)
        source, place = _read_file(path, place), f"{place}, {path},"
    if not isinstance(source, bytes):
        raise InputError(f"{place} must be {'a path, bytes, ' if folder else ''}a data: URL or an https: URL")
    if len(source) > _MAX_BYTES:
        raise InputError(f"{place} is larger than {_MAX_BYTES >> 20} MiB")
    if (image := image_of(source)) is None:
        raise InputError(f"{place} is not a PNG, JPEG, GIF or WebP image")
    return image


def _read_file(path: Path, place: str) -> bytes:
    if not os.path.isfile(path):
        raise InputError(f"{place}: there is no file {str(path)[:300]}")
    try:
        with path.open("rb") as file:
            return file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{place}: cannot read {path}: {error.strerror}") from None
