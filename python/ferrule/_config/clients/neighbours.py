"""Settings that a client keeps in another file than its servers."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from ferrule._config.clients.restrictions import refused
from ferrule._config.document import Document
from ferrule._config.files import Files
from ferrule._config.spec import ServerSpec
from ferrule.errors import DeclarationError

Restrict = Callable[[list[ServerSpec], Document], list[ServerSpec]]


def restricted_by(
    path: Path, restrict: Restrict, specs: list[ServerSpec], main: Document, files: Files
) -> list[ServerSpec]:
    """A file that cannot be read might forbid anything, so it refuses every server."""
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
