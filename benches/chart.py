"""Draw the README's chart from the results of `race.py --json FILE`."""

from __future__ import annotations

import argparse
import json
import math
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

from timing import HERE, add_choices, figure

NEAR_FREE = ("stdio", "stdio-64", "servers", "large", "connect", "http", "http-64", "tls-64")
#: The rows to draw, under a heading that says which server they call. Each group fills whole lines of the grid.
GROUPS = {
    "Against a server that costs almost nothing": NEAR_FREE,
    "Against ordinary servers, whose own time is part of each call": ("python-server", "node-server"),
}
PANELS = [name for names in GROUPS.values() for name in names]
COLUMNS, MARGIN, GUTTER, HEADER, GROUP_HEADER, FOOTER = 2, 24, 32, 68, 28, 24
PANEL_WIDTH, LABEL_WIDTH, VALUE_WIDTH, TITLE_HEIGHT, BAR_PITCH, BAR_HEIGHT = 400, 104, 104, 12, 20, 14

# The chart brings its own background, so it can be read on a page of either colour.
STYLE = """
text { font: 12px -apple-system, 'Segoe UI', Helvetica, Arial, sans-serif; fill: #57606a }
.heading { font-size: 17px; font-weight: 600; fill: #1f2328 }
.group { font-size: 15px; font-weight: 600; fill: #1f2328 }
.title { font-size: 13px; font-weight: 600; fill: #1f2328 }
.unit { font-size: 12px; font-weight: 400; fill: #57606a }
text.ours { font-weight: 600; fill: #b4450f }
rect.ours { fill: #e0621f }
rect.peer { fill: #afb8c1 }
"""


def text(x: float, y: float, content: str, kind: str = "peer") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" class="{kind}">{escape(content)}</text>'


def panel(row: dict[str, Any], names: dict[str, str], x: int, y: int) -> Iterator[str]:
    """One workload's bars, fastest first, on a linear scale from zero."""
    unit = f'<tspan class="unit" dx="8">{escape(row["unit"])}</tspan>'
    yield f'<text x="{x}" y="{y}" class="title">{escape(row["title"])}{unit}</text>'
    rates = row["figures"]
    scale = (PANEL_WIDTH - LABEL_WIDTH - VALUE_WIDTH) / max(rates.values())
    for place, client in enumerate(sorted(rates, key=rates.get, reverse=True)):
        kind = "ours" if client == "ferrule" else "peer"
        left, top, length = x + LABEL_WIDTH, y + TITLE_HEIGHT + place * BAR_PITCH, rates[client] * scale
        lead = f" ({row['ratio']:.1f}×)" if kind == "ours" and row["ratio"] else ""
        yield text(x, top + 11, names[client].rstrip("0123456789. "), kind)
        yield f'<rect x="{left}" y="{top}" width="{length:.1f}" height="{BAR_HEIGHT}" rx="2" class="{kind}"/>'
        yield text(left + length + 6, top + 11, figure(rates[client]) + lead, kind)


def draw(report: dict[str, Any], groups: dict[str, list[dict[str, Any]]]) -> Iterator[str]:
    names = report["clients"]
    panel_height = TITLE_HEIGHT + len(names) * BAR_PITCH + 30
    width = 2 * MARGIN + COLUMNS * PANEL_WIDTH + (COLUMNS - 1) * GUTTER
    heights = {title: GROUP_HEADER + math.ceil(len(rows) / COLUMNS) * panel_height for title, rows in groups.items()}
    height = MARGIN + HEADER + sum(heights.values()) + FOOTER
    heading = "The speed of MCP clients"
    yield f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" role="img">'
    yield f"<title>{heading}</title><style>{STYLE}</style>"
    yield f'<rect x="0.5" y="0.5" width="{width - 1}" height="{height - 1}" rx="8" fill="#fff" stroke="#d0d7de"/>'
    yield text(MARGIN, MARGIN + 14, heading, "heading")
    yield text(
        MARGIN, MARGIN + 34, "Longer is faster. ferrule runs with its gate on; its ratio is to the fastest peer."
    )
    top = MARGIN + HEADER
    for title, rows in groups.items():
        yield text(MARGIN, top, title, "group")
        for number, row in enumerate(rows):
            line, column = divmod(number, COLUMNS)
            left = MARGIN + column * (PANEL_WIDTH + GUTTER)
            yield from panel(row, names, left, top + GROUP_HEADER + line * panel_height)
        top += heights[title]
    peers = ", ".join(name for client, name in names.items() if client != "ferrule")
    yield text(MARGIN, height - MARGIN + 4, f"{peers}. {report['machine']}.")
    yield "</svg>\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=argparse.FileType("rb"))
    parser.add_argument("-o", "--output", type=Path, default=HERE.parent / "docs" / "speed.svg")
    add_choices(parser, "--only", PANELS)
    args = parser.parse_args()
    report = json.load(args.results)
    if report.get("version") != 1:
        parser.error("these results are not in version 1 of race.py's format")
    chosen = {name: report["rows"][name] for name in args.only if name in report["rows"]}
    if not chosen or not all(all(row["figures"].values()) for row in chosen.values()):
        parser.error("there is nothing to draw, or a client failed in one of the rows")
    groups = {
        title: rows for title, names in GROUPS.items() if (rows := [chosen[name] for name in chosen if name in names])
    }
    args.output.write_text("\n".join(draw(report, groups)), encoding="utf-8")


if __name__ == "__main__":
    main()
