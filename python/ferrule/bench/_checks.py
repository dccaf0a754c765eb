"""Passing or failing a run: against fixed thresholds, and against an earlier report."""

from __future__ import annotations

import json
import math
import operator
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ferrule._support.lenient import as_dict, as_list
from ferrule.bench._report import QUANTILES, VERSION, Report, figure
from ferrule.errors import UsageError

_PLAIN = ("calls_per_second", "calls", "errors", "unsent", "deaths", "start_ms", "list_ms", "cpu_percent", "memory_mib")
METRICS = (*QUANTILES, "error_percent", *_PLAIN)
_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_THRESHOLD = re.compile(r"\s*([\w.]+)\s*([<>]=?)\s*(\d+\.?\d*|\.\d+)\s*(ms)?\s*")

#: For each figure that should not rise: its multiple of the tolerance, and a rise too small to tell from noise.
_UNDER_LOAD = {"p50": (1, 0.1), "p99": (2, 1), "error_percent": (1, 0), "deaths": (0, 0)}
_AT_START = {"start_ms": (1, 5), "list_ms": (1, 5), "memory_mib": (1, 1)}

#: A difference in one tool's figures must be this many standard errors. A mix gives chance many tries.
_CERTAINTY = 2.5
#: A figure from N measurements may also be off by this multiple of itself, and this many ms, each divided by N.
_CHANCE_SHARE, _CHANCE_MS = 4, 20

Metrics = dict[str, float | None]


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
            content = Path(path).read_bytes()
            self._report = as_dict(json.loads(content, parse_float=_finite, parse_constant=_finite))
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
        for name, (multiple, noise) in (_AT_START if self._is_startup else _UNDER_LOAD).items():
            if self._has_risen(old[name], new[name], multiple, noise):
                worse.append(name)
        parts = self._server_failures(report) if self._is_startup else self._tool_failures(report)
        return [*(_against(name, old, new) for name in worse), *parts]

    def _server_failures(self, report: Report) -> Iterator[str]:
        """The median of several servers would hide one."""
        groups = {group.name: group for group in report.groups}
        for name, old in self._listed("groups").items():
            if (group := groups.get(name)) is None:
                yield f"{name} is in the baseline, and was not measured in this run"
                continue
            new = _metrics(vars(group))
            for metric, (multiple, noise) in _AT_START.items():
                count = math.inf if metric == "memory_mib" else max(group.started, 1)
                if self._has_risen(old[metric], new[metric], multiple, noise, count):
                    yield f"{name}: {_against(metric, old, new)}"

    def _tool_failures(self, report: Report) -> Iterator[str]:
        """The figures of a whole mix would hide one tool."""
        tools, servers = {tool.name: tool for tool in report.tools}, self._listed("groups")
        for name, old in self._listed("tools").items():
            tool = tools.get(name)
            if tool and tool.calls:
                new, server = _metrics(vars(tool)), servers.get(tool.server, old)
                yield from (f"{name}: {_against(metric, old, new)}" for metric in self._worse_in_tool(old, new, server))
            # A rare tool's turn may not have come.
            elif not tool or report.calls * tool.weight >= 2 * sum(each.weight for each in report.tools):
                yield f"{name} is in the baseline, and was not called in this run"

    def _worse_in_tool(self, old: Metrics, new: Metrics, server: Metrics) -> Iterator[str]:
        calls = [each["calls"] or 0 for each in (old, new)]
        successes = [count - (each["errors"] or 0) for count, each in zip(calls, (old, new), strict=True)]
        for name in ("p50", "p99") if min(successes) > 0 else ():
            # Whatever the distribution, chance moves a percentile only so many ranks.
            rank = QUANTILES[name] + _chance(QUANTILES[name], successes)
            ceiling = next((old[each] for each, share in QUANTILES.items() if share >= rank), None)
            if rank > 1 and name == "p50":
                # So few calls may all have waited behind the server's slowest others.
                ceiling = max(old["max"] or 0, server["p99"] or 0)
            if self._has_risen(ceiling, new[name], *_UNDER_LOAD[name], min(successes)):
                yield name
        if (before := old["error_percent"]) is not None:
            usual = before + 100 * _chance(before / 100, calls)
            if self._has_risen(usual, new["error_percent"], *_UNDER_LOAD["error_percent"]):
                yield "error_percent"

    def _has_risen(
        self, before: float | None, now: float | None, multiple: float, noise: float, count: float = math.inf
    ) -> bool:
        """`count` is how many measurements the figures rest on, where they may be few."""
        if before is None or now is None:
            return False
        share = self._share * multiple + _CHANCE_SHARE / count
        return now > before + max(before * share, noise) + _CHANCE_MS / count

    def _listed(self, key: str) -> dict[str, Metrics]:
        named = map(as_dict, as_list(self._report.get(key)))
        return {str(each.get("name")): _metrics(each) for each in named}


def _chance(share: float, counts: list[float]) -> float:
    """How far a share of one sample may stray from that of another, when nothing has changed."""
    return _CERTAINTY * math.sqrt(max(share * (1 - share) * sum(1 / count for count in counts), 0))


def _against(name: str, old: Metrics, new: Metrics) -> str:
    return f"{name} is {figure(new[name])}, against {figure(old[name])} in the baseline"


def _finite(text: str) -> float:
    """Nothing is ever worse than NaN or infinity, so any run would pass."""
    if not math.isfinite(number := float(text)):
        raise ValueError(f"it holds {text}, which no run measures")
    return number


def _metrics(report: Mapping[str, Any]) -> Metrics:
    found = {**report, **as_dict(report.get("latency_ms"))}
    numbers = {name: found[name] if type(found.get(name)) in (int, float) else None for name in METRICS}
    calls, errors = numbers["calls"], numbers["errors"]
    numbers["error_percent"] = 100 * errors / calls if calls and errors is not None else None
    return numbers
