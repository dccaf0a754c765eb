import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ferrule import DeclarationError, UsageError
from ferrule.bench import Baseline, Bench, Call, Threshold, read_scenario
from ferrule.bench._checks import METRICS
from ferrule.bench._notes import is_bottleneck
from ferrule.bench._sweep import knee
from support import write

SCENARIO = "calls:\n  - tool: a__x\n    args: {n: 1, id: '007'}\n    weight: 3\n  - tool: b__y\n"


def figures(**changes):
    latency = {name: changes.pop(name, usual) for name, usual in (("p50", 10), ("p99", 20))}
    return {
        "mode": "closed",
        "calls": 100,
        "errors": 0,
        "calls_per_second": 1000,
        "latency_ms": latency,
        "tools": [],
    } | changes


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_scenario_reads_as_people_save_it(tmp_path, encoding):
    (path := tmp_path / "mix.yaml").write_bytes(SCENARIO.replace("\n", "\r\n").encode(encoding))
    assert read_scenario(path) == [Call("a__x", {"n": 1, "id": "007"}, 3), Call("b__y")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SCENARIO.replace("weight", "wieght"), r"mix.yaml:4: .*weight"),
        (SCENARIO.replace("3", "0"), r"mix.yaml:4: .*from 1 to"),
        (SCENARIO.replace("tool: b__y", "weight: 1"), r"mix.yaml:5: .*needs a `tool`"),
        ("calls:\n  - tool: a\n    args: [1]", "must be a mapping"),
        ("version: 2\n" + SCENARIO, "newer"),
        ("", "at least one call"),
    ],
)
def test_a_faulty_scenario_names_the_line_and_the_cause(tmp_path, text, message):
    with pytest.raises(DeclarationError, match=message):
        read_scenario(write(tmp_path / "mix.yaml", text))


@given(st.sampled_from(METRICS[8:]).filter(lambda name: name != "error_percent"), st.integers(0, 9), st.integers(0, 9))
def test_a_threshold_and_its_opposite_never_agree(metric, value, limit):
    report = SimpleNamespace(**{metric: value})
    passes = [not Threshold(f"{metric} {sign} {limit}").failures(report) for sign in ("<", ">=", "<=", ">")]
    assert passes == [value < limit, value >= limit, value <= limit, value > limit]


@pytest.mark.parametrize("text", ["p98<1", "p99<1s", "p99=1", "errors<1ms", "p99<nan", ""])
def test_a_threshold_that_could_be_misread_is_refused(text):
    with pytest.raises(UsageError, match="p99<20"):
        Threshold(text)


def test_what_was_not_measured_passes_no_threshold():
    assert Threshold("p99<5ms").failures(SimpleNamespace(**figures(p99=None))) == [
        "p99 was not measured; it must be < 5"
    ]


@pytest.mark.parametrize(
    ("changes", "worse"),
    [
        ({"calls_per_second": 901, "p50": 10.9, "p99": 23.9}, []),
        ({"calls_per_second": 899}, ["calls_per_second"]),
        ({"p50": 11.1, "p99": 24.1}, ["p50", "p99"]),
        ({"errors": 1}, ["error_percent"]),
    ],
)
def test_a_baseline_allows_its_tolerance_and_no_more(tmp_path, changes, worse):
    (path := tmp_path / "old.json").write_text(json.dumps(figures()), encoding="utf-16")
    assert [failure.split()[0] for failure in Baseline(path).failures(SimpleNamespace(**figures(**changes)))] == worse


def test_a_run_with_calls_does_not_pass_against_a_baseline_without(tmp_path):
    baseline = Baseline(write(tmp_path / "old.json", figures(mode="startup", calls=0, calls_per_second=0)))
    [failure] = baseline.failures(SimpleNamespace(**figures()))
    assert "the baseline made no calls" in failure


@pytest.mark.parametrize("calls", ["multiply", ["multiply"], Call("multiply")])
def test_calls_of_the_wrong_kind_are_refused(calls):
    with pytest.raises(UsageError, match="must be a list"):
        Bench(calls)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "cannot read"),
        ("[]", "not a report"),
        (figures(p99=float("nan")), "holds NaN"),
        ('{"calls_per_second": 1, "tools": [{"latency_ms": {"p50": 1e999}}]}', "holds 1e999"),
        ('{"version": 2}', "version 2"),
        (figures(errors=100, calls_per_second=0), "no call succeeded"),
    ],
)
def test_an_unusable_baseline_is_refused(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        Baseline(write(tmp_path / "old.json", text))


@pytest.mark.parametrize(
    ("throughputs", "step"),
    [([1, 2, 4, 8], None), ([1, 2, 4, 4], None), ([1, 2, 3.8, 4, 4], 2), ([2, 2, 4, 8, 3, 1], 3), ([0, 0, 0], None)],
)
def test_the_knee_is_the_first_step_that_is_level_with_the_best(throughputs, step):
    assert knee(throughputs) == step


@pytest.mark.parametrize(
    ("thread", "own", "verdict"), [(97, 100, True), (99, 70, True), (95, 20, False), (60, 110, False)]
)
def test_ferrule_is_the_bottleneck_only_when_it_has_no_time_to_spare(thread, own, verdict):
    report = SimpleNamespace(client=SimpleNamespace(cpu_percent=own))
    assert is_bottleneck(report, SimpleNamespace(busiest_thread=thread)) is verdict
