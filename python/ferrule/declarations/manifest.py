"""`agent.yaml`. Sections that other programs use are ignored; a misspelling of ours is not."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ferrule.declarations.document import Document, Place
from ferrule.declarations.servers import POLICY, RISK
from ferrule.declarations.shapes import (
    ANYTHING,
    FLAG,
    NAME,
    TEXT,
    Mismatch,
    Shape,
    as_flag,
    is_null,
    list_of,
    map_of,
    table,
    whole,
)
from ferrule.declarations.spec import ApprovalBlock, Manifest, ModelSpec, Policy

_STRICTNESS: tuple[Policy, ...] = ("auto", "prompt", "deny")


def _granted(value: object, *_: object) -> bool:
    flag = as_flag(value)
    if flag is None and isinstance(value, str) and not is_null(value):
        raise Mismatch("must be true, false (without quotes) or a mapping")
    return flag is not False


_GRANT_LIST = list_of(NAME)
_GRANT_MAP = map_of(Shape(_granted, {"type": ["boolean", "object", "null"]}))


def _grants(value: object, place: Place, document: Document) -> frozenset[str]:
    if isinstance(value, list):
        return frozenset(_GRANT_LIST.convert(value, place, document))
    return frozenset(name for name, granted in _GRANT_MAP.convert(value, place, document).items() if granted)


def _stays_inside(path: str) -> bool:
    return not Path(path).anchor and Path(os.path.normpath(path)).parts[:1] != ("..",)


_INSIDE = NAME.where(_stays_inside, "must be a relative path that stays inside the agent folder")

APPROVAL = table(
    {
        "default": POLICY,
        "tools": map_of(POLICY).about("By exposed tool name."),
        "capabilities": map_of(POLICY),
        "risks": map_of(POLICY, RISK),
    }
).about("Policies that can only tighten what a declaration asks for.")

_METADATA = table({"approval_policy": POLICY, "enabled": FLAG, "risk": RISK, "capability": NAME}, lenient=True)


def _section(fields: Mapping[str, Shape]) -> Shape:
    """One stray indent must not leave an agent ungoverned."""
    return table(fields, lenient=True, misplaced=dict.fromkeys(("capabilities", "approval"), "at the top, unindented"))


MANIFEST = table(
    {
        "agent": _section({"id": TEXT, "summary": TEXT.about("What a parent agent is told this one does.")}),
        "runtime": _section({"surface_root": _INSIDE, "max_model_steps": whole(1)}),
        "model": table(
            {
                "provider": NAME,
                "model_name": NAME,
                "name": NAME.about("Short for model_name."),
                "model_options": map_of(ANYTHING).about("Sent with each request to the model."),
                "options": map_of(ANYTHING).about("Short for model_options."),
                "fake_script": _INSIDE.about("The JSON script that the fake provider replays."),
            }
        ),
        "slots": _section(
            {
                "soul": _INSIDE.about("The instructions. Default: agent/SOUL.md."),
                "mcp": _INSIDE.about("The folder of YAML declarations. Default: agent/mcp."),
            }
        ),
        "tools": _section({"metadata": map_of(_METADATA)}),
        "approval": APPROVAL,
        "capabilities": table(
            {"defaults": Shape(_grants, {"anyOf": [_GRANT_MAP.schema, _GRANT_LIST.schema]})}, foreign=("slots",)
        ).about("With this key the agent is governed: every server needs its grants."),
    },
    lenient=True,
    foreign=("schema_version", "ui", "channels", "dependencies"),
    misplaced={"defaults": "under capabilities", "default": "under approval", "risks": "under approval"},
)


def read_manifest(document: Document, root: Path) -> Manifest:
    values = MANIFEST.read(document.data, (), document) or {}
    runtime, model = values.get("runtime", {}), values.get("model", {})
    grants = values.get("capabilities", {}).get("defaults", frozenset())
    approval = ApprovalBlock(**values.get("approval", {}))
    metadata = values.get("tools", {}).get("metadata", {})
    policies = {name: _metadata_policy(entry, approval, grants) for name, entry in metadata.items()}
    return Manifest(
        path=document.path,
        summary=values.get("agent", {}).get("summary", ""),
        governed=isinstance(document.data, Mapping) and "capabilities" in document.data,
        grants=grants,
        approval=approval,
        tool_approval=ApprovalBlock(tools={name: policy for name, policy in policies.items() if policy != "auto"}),
        model=ModelSpec(
            provider=None if model.get("provider") == "auto" else model.get("provider"),
            name=model.get("model_name") or model.get("name"),
            options=model.get("options", {}) | model.get("model_options", {}),
            fake_script=root / model["fake_script"] if "fake_script" in model else None,
        ),
        max_steps=runtime.get("max_model_steps"),
        slots=values.get("slots", {}) | {key: runtime[key] for key in runtime.keys() & {"surface_root"}},
    )


def mcp_folder(manifest: Manifest) -> str:
    """Where the YAML declarations are, relative to the agent folder."""
    return manifest.slots.get("mcp", f"{manifest.slots.get('surface_root', 'agent')}/mcp")


def is_granted(capability: str, grants: frozenset[str]) -> bool:
    """A final `:*` is the only wildcard."""
    return capability in grants or any(
        capability[: index + 1] + "*" in grants for index, character in enumerate(capability) if character == ":"
    )


def _metadata_policy(entry: dict[str, Any], approval: ApprovalBlock, grants: frozenset[str]) -> Policy:
    """The strictest thing that one entry of `tools.metadata` implies."""
    capability = entry.get("capability")
    if entry.get("enabled") is False or (capability and not is_granted(capability, grants)):
        return "deny"
    implied: list[Policy] = [
        entry.get("approval_policy", "auto"),
        approval.risks.get(entry.get("risk", ""), "auto"),
        approval.capabilities.get(capability or "", "auto"),
    ]
    return max(implied, key=_STRICTNESS.index)
