"""Each tool and server is compared on its own, and chance is no regression."""

import random
from types import SimpleNamespace

import pytest

from ferrule.bench import Baseline
from ferrule.bench._report import QUANTILES
from support import write

WHOLE = {"mode": "open", "calls": 1000, "errors": 0, "calls_per_second": 100}
SERVERS = {"groups": [{"name": "s", "latency_ms": {"p99": 13}}]}


@pytest.fixture
def failures(tmp_path):
    def failures(key, old, new, **whole):
        baseline = Baseline(write(tmp_path / "old.json", WHOLE | SERVERS | whole | {key: old}))
        return baseline.failures(SimpleNamespace(**WHOLE | whole, **{key: [SimpleNamespace(**each) for each in new]}))

    return failures


def tool(chance, calls, ms=2.0, errors=0, name="s__t", weight=1):
    """One call in ten waits behind something slow."""
    times = sorted(ms * chance.lognormvariate(0, 0.3) + 10 * (chance.random() < 0.1) for _ in range(calls))
    latency = {key: times[min(int(share * calls), calls - 1)] if calls else None for key, share in QUANTILES.items()}
    return {
        "name": name,
        "server": "s",
        "weight": weight,
        "calls": calls + errors,
        "errors": errors,
        "latency_ms": latency,
    }


@pytest.mark.parametrize("calls", [1, 3, 10, 15, 50, 300, 2000])
def test_equal_runs_pass_and_a_slow_tool_fails_however_rare_it_is(failures, calls):
    chance, slow = random.Random(calls), 50 if calls >= 10 else 250
    for _ in range(50):
        old = [tool(chance, calls)]
        assert failures("tools", old, [tool(chance, calls)]) == []
        assert failures("tools", old, [tool(chance, calls, ms=slow)])[0].startswith("s__t: p50")


def test_errors_that_move_to_another_tool_are_named(failures):
    chance = random.Random(0)
    old, new = (
        [tool(chance, 99, errors=count, name="a"), tool(chance, 99, errors=5 - count, name="b")] for count in (5, 0)
    )
    assert failures("tools", old, new) == ["b: error_percent is 4.81, against 0 in the baseline"]


@pytest.mark.parametrize(("others_weight", "count"), [(1, 1), (5000, 0)])
def test_a_tool_that_got_no_call_fails_unless_its_turn_never_came(failures, others_weight, count):
    chance = random.Random(0)
    other = tool(chance, 1000, name="other", weight=others_weight)
    assert len(failures("tools", [tool(chance, 1), other], [tool(chance, 0), other])) == count


def test_a_slow_or_missing_server_is_named_in_a_run_without_calls(failures):
    old = [{"name": name, "started": 1, "start_ms": 100} for name in "abc"]
    assert failures("groups", old, [old[0] | {"start_ms": 150}, old[1] | {"start_ms": 2500}], mode="startup") == [
        "b: start_ms is 2,500, against 100 in the baseline",
        "c is in the baseline, and was not measured in this run",
    ]
