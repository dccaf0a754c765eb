"""`${...}` references in declared values."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

#: `${VAR}`, `${env:VAR}` and `${input:id}`, each with an optional `:-default`. Other forms are ordinary text, and so
#: is one with a second `$` in front.
REFERENCE = re.compile(
    r"\$(?<!\$\$)\{(?:input:(?P<input>[\w.-]++)|(?P<env>env:)?(?P<name>[A-Za-z_][A-Za-z0-9_]*+|/|(?<=\{)[$~](?=\})))"
    r"(?::-(?P<default>(?:[^{}]|\{[^{}]*+\})*+))?\}"
)
_ESCAPE = "$${"
_ESCAPE_OR_REFERENCE = re.compile(f"{re.escape(_ESCAPE)}|{REFERENCE.pattern}")

_BUILT_IN: dict[str, Callable[[Path, Path], object]] = {
    "AGENT_DIR": lambda root, workspace: root,
    "PYTHON": lambda root, workspace: sys.executable,
    "workspaceFolder": lambda root, workspace: workspace,
    "workspaceFolderBasename": lambda root, workspace: workspace.name,
    "userHome": lambda root, workspace: Path.home(),
    "pathSeparator": lambda root, workspace: os.sep,
    "/": lambda root, workspace: os.sep,
    "$": lambda root, workspace: "$",
    "~": lambda root, workspace: "~",
}


def references(texts: Iterable[str]) -> Iterator[re.Match[str]]:
    """The references that need the environment or the user, those inside defaults included."""
    for text in texts:
        if "${" in text:
            for found in REFERENCE.finditer(text):
                if not _is_built_in(found):
                    yield found
                    yield from references([found["default"] or ""])


def has_references(text: str | None) -> bool:
    return text is not None and "${" in text and any(references([text]))


def without_defaults(text: str) -> str:
    """`text` with each `${VAR:-default}` as `${VAR}`, since a default may be a secret."""
    return REFERENCE.sub(lambda found: found[0].partition(":-")[0].removesuffix("}") + "}", text)


def _is_built_in(found: re.Match[str]) -> bool:
    return not found["env"] and found["name"] in _BUILT_IN


class Expander:
    """Expands built-ins only, which is safe before approval. What is substituted is never scanned again."""

    def __init__(self, root: Path, workspace: Path) -> None:
        self._root = root
        self._workspace = workspace

    def text(self, text: str) -> str:
        return _ESCAPE_OR_REFERENCE.sub(self._substitute, text) if "${" in text else text

    def path(self, text: str) -> str:
        """As `text`, with a leading `~` too."""
        if text == "~" or text.startswith(("~/", "~" + os.sep)):
            return os.path.expanduser("~") + self.text(text[1:])
        return self.text(text)

    def _substitute(self, found: re.Match[str]) -> str:
        if found[0] == _ESCAPE:
            return "${"
        if _is_built_in(found):
            return str(_BUILT_IN[found["name"]](self._root, self._workspace))
        return self._variable(found)

    def _variable(self, found: re.Match[str]) -> str:
        return found[0]


class FullExpander(Expander):
    """Also reads the environment and the user's inputs, noting what it found and what it did not."""

    def __init__(self, root: Path, workspace: Path, inputs: Mapping[str, str]) -> None:
        super().__init__(root, workspace)
        self._inputs = inputs
        self.values: list[tuple[str, str]] = []
        self.unset: list[str] = []
        self.unanswered: list[str] = []

    def _variable(self, found: re.Match[str]) -> str:
        name = found["input"] or found["name"]
        value = (self._inputs if found["input"] else os.environ).get(name)
        if not value and found["default"] is not None:
            value = self.text(found["default"])
        if value is None:
            (self.unanswered if found["input"] else self.unset).append(name)
            return ""
        self.values.append((name, value))
        return value
