"""The report as one page that needs no network."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from ferrule._core import VERSION
from ferrule._support import safe_files
from ferrule._support.extras import require
from ferrule.bench import _tables as tables
from ferrule.bench._plots import plots
from ferrule.bench._report import Report, figure
from ferrule.errors import UsageError

#: How every release's report starts.
_OUR_START = re.compile(rb'\s*<!doctype html>\s*<html lang="en">\s*<head>\s*(<meta [^>]*>\s*)*<title>ferrule bench: ')


def require_extra() -> None:
    for module in ("plotly", "jinja2"):
        require(module, "report")


def check_destination(path: Path) -> None:
    """Raises unless a report can go there and destroy nothing but an earlier one."""
    folder = Path(os.path.realpath(path)).parent
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UsageError(f"cannot write {path}: {folder} is not a folder that can be written to")
    try:
        if safe_files.check_replaceable(path):
            with path.open("rb") as file:
                if (start := file.read(4096)) and not _OUR_START.match(start):
                    raise UsageError(f"cannot write {path}: it is not an earlier HTML report; choose another name")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def save(path: Path, page: str) -> None:
    try:
        with safe_files.drafted(path, page.encode(errors="replace")) as draft:
            # Again, as another file may have taken the name during the run.
            check_destination(path)
            safe_files.publish(draft, path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def to_html(report: Report, failures: Sequence[str] = ()) -> str:
    """`failures` are those of thresholds and a baseline, to show at the top."""
    require_extra()
    from jinja2 import Environment, StrictUndefined
    from plotly.offline import get_plotlyjs  # type: ignore[import-untyped, unused-ignore]

    sections = {
        "Sweep": tables.sweep(report) if report.sweep else None,
        "Servers": tables.whole("Server", tables.groups(report), report),
        "Calls": tables.load("Tool", tools) if (tools := tables.tools(report)) else None,
    }
    copies = [(each.name, each) for each in report.servers]
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters["figure"] = figure
    return environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8")).render(
        report=report,
        failures=failures,
        errors=tables.errors(report),
        client=tables.client(report),
        sections={title: table for title, table in sections.items() if table},
        copies=tables.whole("Copy", copies, report) if report.copies > 1 else None,
        plots=list(plots(report)),
        plotly=get_plotlyjs(),
        version=VERSION,
    )
