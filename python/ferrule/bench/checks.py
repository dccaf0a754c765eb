"""Passing or failing a run: against fixed thresholds, and against an earlier report."""

from __future__ import annotations

import json
import math
import operator
import os
import re
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ferrule.bench.report import QUANTILES, VERSION, Report, figure
from ferrule.errors import UsageError
from ferrule.protocol.lenient import as_dict

_PLAIN = ("calls_per_second", "calls", "errors", "unsent", "deaths", "start_ms", "list_ms", "cpu_percent", "memory_mib")
METRICS = (*QUANTILES, "error_percent", *_PLAIN)
_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_THRESHOLD = re.compile(r"\s*([\w.]+)\s*([<>]=?)\s*(\d+\.?\d*|\.\d+)\s*(ms)?\s*")

#: For each figure that should not rise: its multiple of the tolerance, and a rise too small to tell from noise.
_UNDER_LOAD = {"p50": (1, 0.1), "p99": (2, 1), "error_percent": (1, 0), "deaths": (0, 0)}
_AT_START = {"start_ms": (1, 5), "list_ms": (1, 5), "memory_mib": (1, 1)}


class Threshold:
    """A condition that a run must meet, such as `p99<20`."""

    def __init__(self, text: str) -> None:
        found = _THRESHOLD.fullmatch(text.lower())
        if not found or found[1] not in METRICS or (found[4] and found[1] not in (*QUANTILES, "start_ms", "list_ms")):
            raise UsageError(
                f"a threshold is written like 'p99<20', not {text!r}; times are in ms, and the figures are "
                + ", ".join(METRICS)
            )
        self._metric, self._sign, self._limit = found[1], found[2], found[3]

    def failures(self, report: Report) -> list[str]:
        value = _metrics(vars(report))[self._metric]
        if value is not None and _COMPARISONS[self._sign](value, float(self._limit)):
            return []
        found = "was not measured" if value is None else f"is {figure(value)}"
        return [f"{self._metric} {found}; it must be {self._sign} {self._limit}"]


class Baseline:
    """An earlier `--json` report, which a run may fall short of by `tolerance` percent."""

    def __init__(self, path: str | os.PathLike[str], tolerance: float = 10) -> None:
        if not 0 <= tolerance < math.inf:
            raise UsageError(f"the tolerance must be a percentage of 0 or more, not {tolerance}")
        try:
            self._report = as_dict(json.loads(Path(path).read_bytes()))
        except (OSError, ValueError, RecursionError) as error:
            raise UsageError(f"cannot read the baseline {path}: {error}") from None
        if (version := self._report.get("version", VERSION)) != VERSION:
            raise UsageError(f"the baseline {path} is of version {version!r}, and this ferrule reads {VERSION}")
        self._old, self._share = _metrics(self._report), tolerance / 100
        if self._old["calls_per_second"] is None:
            raise UsageError(f"the baseline {path} is not a report of `ferrule bench --json`")
        self._is_startup = self._report.get("mode") == "startup"
        if not self._is_startup and not self._old["calls_per_second"]:
            raise UsageError(f"no call succeeded in the baseline {path}, so any run would pass; measure it again")

    def differences(self, report: Report) -> list[str]:
        """The settings in which the two runs are not alike."""
        now = {"mode": report.mode, "copies": report.copies, "level": report.level and asdict(report.level)}
        found = [name for name, value in now.items() if self._report.get(name, value) != value]
        if isinstance(tools := self._report.get("tools"), list):
            old = [(each.get("name"), each.get("weight")) for each in map(as_dict, tools)]
            found += ["calls"] * (old != [(each.name, each.weight) for each in report.tools])
        return found

    def failures(self, report: Report) -> list[str]:
        if self._is_startup != (report.mode == "startup"):
            which = "the baseline" if self._is_startup else "this run"
            return [f"the baseline cannot be compared with this run, as {which} made no calls"]
        old, new = self._old, _metrics(vars(report))
        worse = []
        if (new["calls_per_second"] or 0) < (old["calls_per_second"] or 0) * (1 - self._share):
            worse.append("calls_per_second")
        for name, (multiple, noise) in (_AT_START if report.mode == "startup" else _UNDER_LOAD).items():
            before, now = old[name], new[name]
            if before is not None and now is not None and now > before + max(before * self._share * multiple, noise):
                worse.append(name)
        return [f"{name} is {figure(new[name])}, against {figure(old[name])} in the baseline" for name in worse]


def _metrics(report: Mapping[str, Any]) -> dict[str, float | None]:
    found = {**report, **as_dict(report.get("latency_ms"))}
    numbers = {name: found[name] if type(found.get(name)) in (int, float) else None for name in METRICS}
    calls, errors = numbers["calls"], numbers["errors"]
    numbers["error_percent"] = 100 * errors / calls if calls and errors is not None else None
    return numbers
