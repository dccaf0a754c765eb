"""Measure a session's servers: their start, their speed under load, and what they cost."""

from ferrule.bench.checks import Baseline, Threshold
from ferrule.bench.html import to_html
from ferrule.bench.report import Report
from ferrule.bench.runner import Bench
from ferrule.bench.scenario import Call, read_scenario

__all__ = ["Baseline", "Bench", "Call", "Report", "Threshold", "read_scenario", "to_html"]
