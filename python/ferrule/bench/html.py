"""The report as one page that needs no network."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.resources import files

from ferrule._core import VERSION
from ferrule.bench import tables
from ferrule.bench.plots import plots
from ferrule.bench.report import Report, figure
from ferrule.extras import require


def require_extra() -> None:
    for module in ("plotly", "jinja2"):
        require(module, "report")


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
