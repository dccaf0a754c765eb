"""Puts a streamed chat completion together. Servers differ in how they cut one up, and some repeat pieces."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import Any

from ferrule._support.lenient import as_dict, as_text, from_json
from ferrule.agent._apis.failures import generation_failed
from ferrule.agent._apis.settings import Json

#: Strings that come whole, however often.
_LABEL = re.compile(r"id|type|format|role|name|.*signature")
#: The members by which a list's item can go on in the next chunk.
_GROWING = frozenset(("text", "summary", "thinking", "signature"))


def joined(pieces: list[Any], key: str = "") -> Any:
    """The value that one member's pieces add up to, whatever the member is."""
    if all(type(piece) is str for piece in pieces):
        return next(filter(None, reversed(pieces)), "") if _LABEL.fullmatch(key) else "".join(pieces)
    if all(type(piece) is dict for piece in pieces):
        members: dict[str, list[Any]] = defaultdict(list)
        for name, value in chain.from_iterable(map(dict.items, pieces)):
            members[name] += [] if value is None else [value]
        return {name: joined(values, name) if values else None for name, values in members.items()}
    if key == "content":  # text, among parts such as thinking
        pieces = [[{"type": "text", "text": piece}] if type(piece) is str else piece for piece in pieces]
    if all(type(piece) is list for piece in pieces):
        runs: list[list[Any]] = []
        for item in chain.from_iterable(pieces):
            if runs and _continues(as_dict(runs[-1][-1]), as_dict(item)):
                runs[-1].append(item)
            else:
                runs.append([item])
        return [joined(run) for run in runs]
    return pieces[-1]


def _continues(last: Json, item: Json) -> bool:
    is_same = all(item.get(key) in (None, last.get(key)) for key in ("type", "index", "id"))
    return is_same and bool(last.keys() & _GROWING and item.keys() & _GROWING) and not last.get("signature")


@dataclass(slots=True)
class _Call:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    fragments: list[Json] = field(default_factory=list)

    def text(self) -> str:
        """Its arguments: the pieces in a row or, if that is no object, the one other reading that they have."""
        pieces = self.arguments
        if len(pieces) < 2:
            return "".join(pieces)
        return next(filter(_is_object, _readings(pieces)), None) or "".join(pieces)

    def whole(self, *, cut: bool) -> Json:
        """At the token limit, pieces that make no object are just unfinished."""
        function = {"name": self.name, "arguments": "".join(self.arguments) if cut else self.text()}
        return as_dict(joined(self.fragments)) | {"id": self.id, "function": function}

    def repeats(self, earlier: _Call) -> bool:
        """Whether it is that call again under a new index: after its bare name, or whole."""
        is_same = bool(self.id) and (self.id, self.name) == (earlier.id, earlier.name)
        return is_same and earlier.text() in ("", self.text())

    def has_arguments(self) -> bool:
        return bool(self.arguments) and self.arguments[-1].rstrip().endswith("}") and bool(_parsed(self.text()))


class StreamedCalls:
    """A fragment should name its call by index. Where servers leave a doubt, no call is made up."""

    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._by_index: dict[str, _Call] = {}
        self._by_id: dict[str, _Call] = {}

    def add(self, fragment: Json) -> None:
        function, index = as_dict(fragment.get("function")), str(fragment.get("index"))
        call_id, name, piece = str(fragment.get("id") or ""), as_text(function.get("name")), function.get("arguments")
        piece = "" if piece is None else piece if isinstance(piece, str) else json.dumps(piece)
        call = self._by_index.get(index)
        if call is None or (call_id and call.id and call_id != call.id):
            call = None if name else self._by_id.get(call_id, call)
        if call is None or (name and call.name and _starts_another(call, name, piece)):
            self._calls.append(call := _Call())
        self._by_index[index] = call
        if call_id and not call.id:
            call.id, self._by_id[call_id] = call_id, call
        if name:
            call.name = name if name.startswith(call.name) else call.name + name
        if piece:
            call.arguments.append(piece)
        call.fragments.append({key: value for key, value in fragment.items() if key != "function"})

    def lacks_arguments(self) -> bool:
        return bool(self._calls) and not self._calls[-1].arguments

    def whole(self, *, cut: bool) -> list[Json]:
        """Arguments that came under no name are those of the one earlier call that has none."""
        calls: list[_Call] = []
        for call in self._calls:
            if calls and call.repeats(calls[-1]):
                calls.pop()
            if call.name or (call.id and all(map(_Call.has_arguments, calls)) and call.arguments):
                calls.append(call)
            elif "".join(call.arguments).strip() not in ("", "{}"):
                waiting = [each for each in calls if not each.has_arguments()]
                if len(waiting) != 1:
                    raise generation_failed("it streamed arguments that belong to no one call")
                waiting[0].arguments += call.arguments
        return [call.whole(cut=cut) for call in calls]


def _readings(pieces: list[str]) -> Iterator[str]:
    yield "".join(pieces)
    # Without an empty object that only held the place.
    for rest in (pieces, pieces[pieces[0] == "{}" : len(pieces) - (pieces[-1] == "{}")] or ["{}"]):
        is_cumulative = all(later.startswith(earlier) for earlier, later in pairwise(rest))
        is_repeated_whole = _is_object(rest[-1]) and _parsed("".join(rest[:-1])) == _parsed(rest[-1])
        yield rest[-1] if is_cumulative or is_repeated_whole else "".join(rest)


def _starts_another(call: _Call, name: str, piece: str) -> bool:
    """For a named fragment that the index or the id gives to a named call. Some servers give all calls the same."""
    if name != call.name:
        return bool(call.arguments)
    return piece.lstrip().startswith("{") and call.has_arguments() and _parsed(piece) not in ({}, _parsed(call.text()))


def _parsed(text: str) -> Any:
    try:
        return from_json(text)
    except ValueError:
        return None


def _is_object(text: str) -> bool:
    return isinstance(_parsed(text), dict)
