"""Measure a session's servers: their start, their speed under load, and what they cost."""

from ferrule.bench._checks import Baseline, Threshold
from ferrule.bench._html import to_html
from ferrule.bench._report import Report
from ferrule.bench._runner import Bench
from ferrule.bench._scenario import Call, read_scenario

__all__ = ["Baseline", "Bench", "Call", "Report", "Threshold", "read_scenario", "to_html"]
