"""A server's tools and instructions as a trust record pins them, and how later ones differ."""

from __future__ import annotations

import json
from collections.abc import Mapping

from ferrule._core import loads, scrub
from ferrule._trust.facts import Fact, Facts

Definitions = Mapping[str, bytes]

INSTRUCTIONS = "instructions"


def tool_facts(definitions: Definitions) -> Facts:
    """`_meta` reaches no model, and may differ on every run."""
    texts = {
        name: json.dumps({key: value for key, value in loads(each).items() if key != "_meta"}, sort_keys=True)
        for name, each in definitions.items()
    }
    return {name: Fact(text, text) for name, text in texts.items()}


def instruction_facts(instructions: str) -> Facts:
    return {INSTRUCTIONS: Fact(instructions, instructions)} if instructions else {}


def tool_diff(pinned: Fact | None, offered: Fact) -> str:
    def lines(fact: Fact | None) -> list[str]:
        if fact is None:
            return []
        try:
            return json.dumps(json.loads(scrub(fact.shown)), indent=2, ensure_ascii=False).split("\n")[1:-1]
        except ValueError:  # scrubbing took a quote or a number with it
            return [scrub(fact.shown)]

    return ("it is new" if pinned is None else "it has changed") + _diff(lines(pinned), lines(offered))


def instructions_diff(pinned: Fact | None, offered: Fact) -> str:
    before, after = (scrub(fact.shown).split("\n") if fact else [] for fact in (pinned, offered))
    return ("they are not pinned yet" if pinned is None else "they have changed") + _diff(before, after)


def _diff(before: list[str], after: list[str]) -> str:
    """Never abridged: what is not shown could not be judged."""
    from difflib import unified_diff

    diff = list(unified_diff(before, after, lineterm="", n=2))[2:]
    return "".join(f"\n  {line}" for line in diff if not line.startswith("@@"))
