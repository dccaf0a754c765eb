"""Applies what a client's file says about a server elsewhere than in the server's own entry. It only tightens."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from ferrule._config.document import Document, Place
from ferrule._config.files import Files
from ferrule._config.spec import Policy, ServerSpec, rule_spelling
from ferrule.errors import DeclarationError

#: A pattern over tool names, with `*` and `?`, and what the tools that match it get. The last match decides.
Rule = tuple[str, Policy]
Restrict = Callable[[list[ServerSpec], Document], list[ServerSpec]]


def disabled(spec: ServerSpec, document: Document, place: Place) -> ServerSpec:
    if spec.enabled:
        document.note(place, f"turns off {spec.id}")
    return replace(spec, enabled=False)


def refused(spec: ServerSpec, reason: str) -> ServerSpec:
    return replace(spec, unsupported=spec.unsupported or reason)


def unprefixed(prefix: str, rules: Iterable[Rule]) -> list[Rule]:
    """Rules over a client's names for tools, which start with `prefix`, as rules over the server's own names."""
    found = []
    for pattern, policy in rules:
        rests = [rule_spelling(pattern)]
        for character in rule_spelling(prefix):
            rests = list(dict.fromkeys(rest for each in rests for rest in _after(character, each)))
        found += [(rest, policy) for rest in rests if rest]
    return found


def _after(character: str, pattern: str) -> Iterator[str]:
    """What may be left of `pattern` once it has matched one character."""
    if pattern.startswith("*"):
        yield pattern
        pattern = pattern.lstrip("*")
    if pattern.startswith((character, "?")):
        yield pattern[1:]


def apply_rules(spec: ServerSpec, rules: list[Rule], document: Document, place: Place) -> ServerSpec:
    """A server has one approval policy, so if any of its tools must ask, they all do."""
    rules = rules[max((index for index, (pattern, _) in enumerate(rules) if pattern == "*"), default=0) :]
    policies = {policy for _, policy in rules}
    if policies == {"deny"} and rules[0][0] == "*":
        return disabled(spec, document, place)
    if "deny" in policies:
        added = tuple((rule_spelling(pattern), policy != "deny") for pattern, policy in rules)
        spec = replace(spec, tools=replace(spec.tools, rules=(*spec.tools.rules, added)))
    if "prompt" in policies and spec.approval_policy != "deny":
        document.note(place, f"makes every tool of {spec.id} ask for approval")
        lines = {**spec.lines, "approval_policy": document.line(place) or 0}
        spec = replace(spec, approval_policy="prompt", lines=lines)
    return spec


def restricted_by(
    path: Path, restrict: Restrict, specs: list[ServerSpec], main: Document, files: Files
) -> list[ServerSpec]:
    """Apply the settings in another file. One that cannot be read might forbid anything, so it refuses every server."""
    try:
        if (text := files.text(path)) is None:
            return specs
        if path.suffix == ".toml":
            from ferrule._config.toml_syntax import parse
        else:
            from ferrule._config.json_syntax import parse

        document = parse(text, path)
        specs = restrict(specs, document)
        main.notes += document.notes
        problems = tuple(document.problems)
    except DeclarationError as error:
        problems = error.problems
    if problems:
        return [refused(spec, f"a file that may restrict it has a mistake: {problems[0]}") for spec in specs]
    return specs
