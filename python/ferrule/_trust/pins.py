"""A tool's definition as a trust record pins it, and how a later one differs."""

from __future__ import annotations

import json
from collections.abc import Mapping

from ferrule._core import loads, scrub
from ferrule._trust.facts import Fact, Facts

Definitions = Mapping[str, bytes]


def tool_facts(definitions: Definitions) -> Facts:
    """`_meta` reaches no model, and may differ on every run."""
    texts = {
        name: json.dumps({key: value for key, value in loads(each).items() if key != "_meta"}, sort_keys=True)
        for name, each in definitions.items()
    }
    return {name: Fact(text, text) for name, text in texts.items()}


def tool_diff(pinned: Fact | None, offered: Fact) -> str:
    """Never abridged: what is not shown could not be judged."""
    from difflib import unified_diff

    def lines(fact: Fact | None) -> list[str]:
        if fact is None:
            return []
        try:
            return json.dumps(json.loads(scrub(fact.shown)), indent=2, ensure_ascii=False).split("\n")[1:-1]
        except ValueError:  # scrubbing took a quote or a number with it
            return [scrub(fact.shown)]

    diff = list(unified_diff(lines(pinned), lines(offered), lineterm="", n=2))[2:]
    body = "".join(f"\n  {line}" for line in diff if not line.startswith("@@"))
    return ("it is new" if pinned is None else "it has changed") + body
