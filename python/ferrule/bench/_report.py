"""What a run measured. `Report.as_dict` is the format of `--json`; None stands for what could not be measured."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

VERSION = 1
QUANTILES = {"p50": 0.5, "p75": 0.75, "p90": 0.9, "p95": 0.95, "p99": 0.99, "p99.9": 0.999, "p99.99": 0.9999, "max": 1}

Latencies = dict[str, float | None]
Column = list[float | None]


def latencies(values: list[float] | None = None) -> Latencies:
    """The core's values for QUANTILES, by name."""
    return dict(zip(QUANTILES, values, strict=True)) if values else dict.fromkeys(QUANTILES)


def of_known(combine: Callable[[list[float]], float], values: Iterable[float | None]) -> float | None:
    """The sum, median or the like of the values that were measured."""
    known = [value for value in values if value is not None]
    return round(combine(known), 3) if known else None


@dataclass(frozen=True, slots=True)
class Level:
    """How much load is offered, over all servers."""

    concurrency: int
    rate: float | None = None

    def __str__(self) -> str:
        return f"{self.concurrency:,} in flight" if self.rate is None else f"{self.rate:,.10g} calls/s offered"


@dataclass(slots=True)
class Trace:
    """One server at each of the timeline's `seconds`."""

    calls_per_second: Column = field(default_factory=list)
    cpu_percent: Column = field(default_factory=list)
    memory_mib: Column = field(default_factory=list)


@dataclass(slots=True)
class Timeline(Trace):
    """All servers together. Each point covers the time since the one before."""

    seconds: list[float] = field(default_factory=list)
    errors_per_second: Column = field(default_factory=list)
    p50_ms: Column = field(default_factory=list)
    p99_ms: Column = field(default_factory=list)
    max_ms: Column = field(default_factory=list)
    client_cpu_percent: Column = field(default_factory=list)
    client_memory_mib: Column = field(default_factory=list)

    def add(self, **point: float | None) -> None:
        for name, value in point.items():
            getattr(self, name).append(None if value is None else round(value, 4))


@dataclass(kw_only=True)
class Figures:
    #: Successes and errors.
    calls: int
    errors: int
    errors_by_kind: dict[str, int]
    #: These two count successes only.
    calls_per_second: float
    latency_ms: Latencies


@dataclass(kw_only=True)
class Costs(Figures):
    """Of several servers, the times are medians and the rest are sums."""

    start_ms: float | None
    list_ms: float | None
    deaths: int
    #: The mean, in percent of one core.
    cpu_percent: float | None
    #: The peak of resident memory.
    memory_mib: float | None


@dataclass(kw_only=True)
class ServerReport(Costs):
    """One copy."""

    name: str
    server: str
    #: Why it did not start or was not called, or how it last died.
    problem: str | None
    timeline: Trace = field(repr=False)


@dataclass(kw_only=True)
class GroupReport(Costs):
    """All copies of one declared server."""

    name: str
    transport: str
    copies: int
    started: int
    tools: int
    #: Its declaration holds each copy to one call at a time.
    serial: bool


@dataclass(kw_only=True)
class ToolReport(Figures):
    """One entry of the mix."""

    name: str
    server: str
    weight: int
    #: What the first error of each kind said.
    error_examples: dict[str, str]


@dataclass(kw_only=True)
class Step(Figures):
    level: Level


@dataclass(kw_only=True)
class ClientReport:
    """ferrule's own process."""

    cpu_percent: float | None
    memory_mib: float
    #: In an open loop, how late it sent calls that it had room for. This is part of their latency.
    lag_ms: Latencies
    bottleneck: bool = False


@dataclass(kw_only=True)
class Report(Costs):
    mode: Literal["startup", "closed", "open"]
    level: Level | None
    copies: int
    seconds: float
    interrupted: bool
    #: Calls that no other figure counts: made in the warm-up, due but never sent, and cut off by an interruption.
    warmup_calls: int
    unsent: int
    unfinished: int
    #: Nor does any count those refused while an OAuth token was being replaced, which no tool ran.
    unauthorized: int
    client: ClientReport
    #: What a reader must know to trust the figures.
    notes: list[str] = field(default_factory=list)
    #: In a run that was to measure every declared server, those that did not connect.
    missing: list[str] = field(default_factory=list)
    #: A sweep's steps. The other figures are those of the knee or, with none, of the fastest step.
    sweep: list[Step]
    knee: Level | None
    groups: list[GroupReport] = field(repr=False)
    tools: list[ToolReport] = field(repr=False)
    servers: list[ServerReport] = field(repr=False)
    timeline: Timeline = field(repr=False)

    @property
    def title(self) -> str:
        servers = f"{len(self.servers):,} server{'s' * (len(self.servers) != 1)}"
        if self.level is None:
            return f"{servers}, start-up and discovery only"
        return f"{servers}, {self.mode} loop, {self.level}, {self.seconds:.1f} s"

    def as_dict(self) -> dict[str, Any]:
        return {"version": VERSION, **asdict(self)}


def figure(value: float | None) -> str:
    """For people: counts in full, and other numbers to three digits or the nearest whole."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 99.95 or isinstance(value, int) else f"{round(value, 5):.3g}"
