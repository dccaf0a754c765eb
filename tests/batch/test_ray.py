import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from ferrule import DeniedError
from ferrule._config import Source
from ferrule._config.options import load_options
from ferrule.batch._job import agent_digest
from ferrule.batch._runner import Needs
from ferrule.batch._settings import Settings
from ferrule.batch._worker import RayWorker, WorkerConfig, model_choice
from support import ROOT, governed, write

SERVER = {"command": sys.executable, "args": ["-S", str(Path(__file__).with_name("holding_server.py"))]}
# Ray looks outward by default, so it gets a network with nothing on it.
NAMESPACES = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]


@pytest.mark.skipif(sys.platform != "linux", reason="for another OS")
@pytest.mark.timeout(240)
def test_two_nodes_finish_every_row_once_though_one_is_killed(tmp_path, home, records):
    governed(tmp_path / "agent", s=SERVER | {"supports_parallel_tool_calls": True})
    write(tmp_path / "agent" / "fake.json", [{"tool_calls": [{"name": "s__hold", "arguments": {"text": "model"}}]}])
    write(home / "config.yaml", {"fake_script": str(tmp_path / "agent" / "fake.json"), "workspace": str(tmp_path)})
    calls = [{"id": f"r{n}", "tool": "s__hold", "arguments": {"text": f"r{n}"}} for n in range(200)]
    write(tmp_path / "rows.jsonl", "\n".join(map(json.dumps, [*calls, {"id": "model", "prompt": "go"}])))

    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(prefix="ray") as short:
        env = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": short, "PYTHONPATH": str(ROOT / "tests")}
        # It takes this many missed heartbeats for a node to count as dead.
        env |= {"RAY_health_check_initial_delay_ms": "0", "RAY_health_check_period_ms": "500"}
        command = [*NAMESPACES, sys.executable, Path(__file__).with_name("ray_cluster.py"), tmp_path]
        ran = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=220)
    assert ran.returncode == 0, ran.stderr
    report = json.loads(ran.stdout.splitlines()[-1])
    assert (report["unapproved"], report["status"], len(report["lost"])) == (3, 0, 1), report["said"]
    assert "a worker was lost" in report["said"]
    assert sorted(record["row"] for record in records()) == list(range(1, 202))
    assert all(record["output"] == record["id"] for record in records())
    assert report["with_a_fatal_row"] == {"1": "WorkerLost", "2": "done", "3": "done"} and report["calls_heard"] >= 2
    assert "needs a free CPU" in report["with_no_cpu"]


@pytest.mark.parametrize(
    ("edited", "reason"), [(True, "not the one that was approved"), (False, "no server connected")]
)
async def test_a_worker_runs_nothing_that_the_operator_did_not_approve(tmp_path, edited, reason):
    agent = governed(tmp_path, s=SERVER)
    digest = agent_digest(Source(agent).load(), load_options())
    if edited:
        write(agent / "agent" / "SOUL.md", "Other instructions.")
    approved = frozenset({("s", None, "another command")})
    worker = RayWorker(WorkerConfig(agent, os.getcwd(), {}, Needs(model=False), approved, {}, digest, {}), Settings())
    refusal = await worker.open()
    await worker.close()
    assert isinstance(refusal, DeniedError) and reason in str(refusal)


async def test_a_nodes_own_config_cannot_choose_another_model(tmp_path, home):
    agent = governed(tmp_path)
    operators = Source(agent).load(), load_options()
    write(home / "config.yaml", {"model": "the node's own"})
    digest, model = agent_digest(*operators), model_choice(*operators)
    worker = RayWorker(
        WorkerConfig(agent, os.getcwd(), {}, Needs(model=True), frozenset(), {}, digest, {}, model), Settings()
    )
    assert "another model" in str(await worker.open())


def test_the_jobs_limits_are_split_between_workers():
    parts = Settings(concurrency=8, requests_per_minute=60).split(3)
    assert [(part.concurrency, part.requests_per_minute) for part in parts] == [(3, 20), (3, 20), (2, 20)]
