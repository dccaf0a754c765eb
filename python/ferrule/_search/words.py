"""Puts spaces between words where writing has none: in identifiers, and in Chinese, Japanese, Korean and Thai."""

from __future__ import annotations

import re
import unicodedata
from itertools import pairwise

_HAN = "\u3005\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"
_KANA, _HANGUL, _THAI = "\u3041-\u3096\u30a1-\u30fa\u30fc", "\uac00-\ud7a3", "\u0e01-\u0e4e"
# Compiled on first use, since such wide ranges take milliseconds.
_UNSPACED = f"[{_HAN}{_KANA}{_HANGUL}{_THAI}]+"
_IDEOGRAPH = f"[{_HAN}]"

#: In `getHTTPStatus2`, before `HTTP`, `Status` and `2`. The `s` of `URLs` is no new word.
_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z0-9])|(?<=[A-Z])(?=[0-9]|[A-Z](?!s\b)[a-z])|(?<=[0-9])(?=[A-Za-z])")
_COMPOUND = re.compile(r"(?<![A-Za-z0-9])[A-Za-z0-9][a-z]*+[A-Z0-9][A-Za-z0-9]*+")


def split_name(name: str) -> str:
    """`fs__readFile` is `fs read File`."""
    return " ".join(_BOUNDARY.sub(" ", re.sub(r"[_-]", " ", name)).split())


def spaced(text: str) -> str:
    """A compound stands both whole and in parts, so that `github` and `hub` each find `GitHub`."""
    if not text.isascii():
        # Lone surrogates are replaced here, since the index takes only UTF-8.
        text = re.sub(_UNSPACED, _pairs, unicodedata.normalize("NFKC", text.encode(errors="replace").decode()))
    return _COMPOUND.sub(_with_parts, text)


def _with_parts(compound: re.Match[str]) -> str:
    whole = compound[0]
    return whole if (parts := _BOUNDARY.sub(" ", whole)) == whole else f"{whole} {parts}"


def _pairs(run: re.Match[str]) -> str:
    """Overlapping pairs of characters need no dictionary. An ideograph can also be a word by itself."""
    text = run[0]
    words = [*map("".join, pairwise(text)), *re.findall(_IDEOGRAPH, text)]
    return f" {' '.join(words) or text} "
