"""The optional file beside a WASM component, `<stem>.yaml`, which says what the component may reach."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ferrule._config.entries import NAMES
from ferrule._config.files import Files
from ferrule._config.shapes import NAME, SECONDS, TEXT, list_of, map_of, table
from ferrule.errors import DeclarationError, Problem

_ORIGIN = NAME.where(
    re.compile(r"https?://([\w.-]+|\[[\da-f:.]+\])(:\d+)?/?", re.IGNORECASE | re.ASCII).fullmatch,
    "must be a scheme and a host, with no path, such as https://api.example.com",
)
SETTINGS = table(
    {
        "descriptions": map_of(TEXT).about("What each tool does, for the model."),
        "timeout_seconds": SECONDS.about("The deadline of a call. Default: 60."),
        "read": NAMES.about("Folders in the workspace that it may read."),
        "write": NAMES.about("Folders in the workspace that it may read and change."),
        "env": map_of(TEXT).about("Its environment variables. ${VAR} is expanded."),
        "network": list_of(_ORIGIN, or_one=True).about("Origins that it may send HTTP requests to."),
    }
)


@dataclass(frozen=True, slots=True)
class WasmSpec:
    path: Path
    descriptions: Mapping[str, str] = field(default_factory=dict)
    timeout_seconds: float = 60
    read: tuple[str, ...] = ()
    write: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    network: tuple[str, ...] = ()

    @property
    def capabilities(self) -> list[str]:
        """The grants that its access needs, whether or not the agent is governed."""
        return [f"wasm.{kind}:{self.path.stem}" for kind in self._declared()]

    @property
    def access(self) -> str:
        """What it may reach, on one line and without the variables' values."""
        return "; ".join(f"{kind}: {', '.join(getattr(self, kind))}" for kind in self._declared())

    def _declared(self) -> list[str]:
        return [kind for kind in ("read", "write", "env", "network") if getattr(self, kind)]


def read_wasm(path: Path, max_bytes: int) -> WasmSpec:
    """`path` is the component's. Raises DeclarationError."""
    settings = path.with_suffix(".yaml")
    text = Files(max_bytes).text(settings)
    if text is None:
        if (misnamed := path.with_suffix(".yml")).exists():
            raise DeclarationError([Problem(f"is not read under this name; rename it {settings.name}", misnamed)])
        return WasmSpec(path)
    from ferrule._config import yaml_syntax

    document = yaml_syntax.parse(text, settings, max_bytes)
    values = SETTINGS.read(document.data, (), document)
    if document.problems:
        raise DeclarationError(document.problems)
    return WasmSpec(path, **values)
