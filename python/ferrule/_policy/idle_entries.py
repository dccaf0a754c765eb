"""The entries of an agent's approval blocks that do nothing. Most are misspellings, and each leaves a gap unseen."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ferrule._config import ApprovalBlock, Manifest, ServerSpec
from ferrule._config.shapes import nearest
from ferrule._policy.authority import Authority, Rule, could_name, matches

_OTHER_METHODS = ("resources/list", "resources/templates/list", "resources/read", "prompts/list", "prompts/get")


class Target(NamedTuple):
    """Something that passes the gate."""

    name: str
    rule: Rule
    aliases: tuple[str, ...] = ()


class IdleEntry(NamedTuple):
    key: str
    message: str


def fixed_targets(spec: ServerSpec, authority: Authority) -> list[Target]:
    """Those of a server that are known without asking it."""
    terms = authority.terms(spec)
    others = (Target(f"{spec.id}:{method}", terms.call) for method in _OTHER_METHODS)
    return [Target(terms.connect.capability, terms.connect), *others]


def idle_entries(
    manifest: Manifest, authority: Authority, targets: Sequence[Target], unlisted: Sequence[ServerSpec]
) -> Iterator[IdleEntry]:
    """`unlisted` are the servers whose tools are not among the `targets`, since nobody has asked them."""
    approval = manifest.approval
    for title, block in (("approval.tools", approval), ("tools.metadata", manifest.tool_approval)):
        for key in block.tools:
            if idle := _idle_name(key, "tools", key, block, authority, targets, unlisted):
                yield IdleEntry(key, f"{title}: {key} {idle}")
    for key in approval.capabilities:
        found = [each for each in targets if matches(key, each.rule.capability)]
        if key.startswith("tool.call:") and not found:
            idle = _idle_name(
                key.removeprefix("tool.call:"), "capabilities", key, approval, authority, targets, unlisted
            )
        elif found:
            idle = _idle_auto("capabilities", key, approval, authority, found)
        else:
            idle = "matches no capability" + _guess(key, [each.rule.capability for each in targets])
        if idle:
            yield IdleEntry(key, f"approval.capabilities: {key} {idle}")
    for key in approval.risks:
        if idle := _idle_auto("risks", key, approval, authority, [each for each in targets if each.rule.risk == key]):
            yield IdleEntry(key, f"approval.risks: {key} {idle}")


def misspelt_entries(
    block: ApprovalBlock, targets: Sequence[Target], unlisted: Sequence[ServerSpec]
) -> Iterator[IdleEntry]:
    """The operator's block serves many agents, so only an entry that nearly matches here is suspect."""
    names = list(dict.fromkeys(name for each in targets for name in (each.name, *each.aliases)))
    capabilities = [*dict.fromkeys(each.rule.capability for each in targets), *(f"tool.call:{name}" for name in names)]
    for kind, keys, known in (("tools", block.tools, names), ("capabilities", block.capabilities, capabilities)):
        for key in keys:
            may_match = any(could_name(key.removeprefix("tool.call:"), spec) for spec in unlisted)
            if not (may_match or any(matches(key, name) for name in known)) and (guess := _guess(key, known, 0.85)):
                yield IdleEntry(key, f"the host options' approval.{kind}: {key} matches nothing{guess}")


def _idle_name(
    name: str,
    kind: str,
    key: str,
    block: ApprovalBlock,
    authority: Authority,
    targets: Sequence[Target],
    unlisted: Sequence[ServerSpec],
) -> str | None:
    found = [each for each in targets if any(matches(name, other) for other in (each.name, *each.aliases))]
    found += (Target(name, authority.terms(spec).call) for spec in unlisted if could_name(name, spec))
    if not found:
        return "matches no tool" + _guess(name, [each.name for each in targets])
    return _idle_auto(kind, key, block, authority, found)


def _idle_auto(kind: str, key: str, block: ApprovalBlock, authority: Authority, found: Sequence[Target]) -> str | None:
    entries = dict(getattr(block, kind))
    if entries.pop(key) != "auto" or not found:
        return None
    blocks = tuple(replace(block, **{kind: entries}) if each == block else each for each in authority.blocks)  # type: ignore[arg-type]
    without = replace(authority, blocks=blocks)
    for target in found:
        if (policy := authority.policy(*target)) == "auto" or policy != without.policy(*target):
            return None
    if all(target.rule.policy == "auto" for target in found):
        return "is auto, which has no effect: a stricter entry or the default holds for every tool that it names"
    return "is auto, which has no effect: a block can only tighten. Set approval_policy: auto where it is declared"


def _guess(key: str, known: list[str], likeness: float = 0.8) -> str:
    guess = nearest(key, known, likeness)
    return f"; did you mean {guess}?" if guess else ""
