"""Run by test_ray.py, inside namespaces of its own: two Ray nodes, a batch on both, and what can go wrong.

`ray_cluster.py FOLDER` prints what happened as JSON. Everything that it started ends with it, as it is process 1.
"""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import ray
from ray.cluster_utils import Cluster

import ferrule.batch._cluster
from ferrule import ConnectError
from ferrule.batch import Batch
from support import cli, config, wait_until

folder = Path(sys.argv[1])
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
small = {"num_cpus": 1, "object_store_memory": 80 << 20, "node_ip_address": "127.0.0.1"}
cluster = Cluster(shutdown_at_exit=False)
cluster.add_node(**small, include_dashboard=False)
doomed = cluster.add_node(**small)


def arguments():
    return [
        "batch",
        folder / "agent",
        folder / "rows.jsonl",
        "-o",
        folder / "out.jsonl",
        "--share",
        "--ray",
        cluster.address,
    ]


def servers_called():
    """Rows wait in `hold` until the file `go` exists, and each leaves its server's process id in `called`."""
    path = folder / "called"
    return {int(pid) for pid in path.read_text().split()} if path.exists() else set()


unapproved = cli(*arguments())
command = [sys.executable, "-m", "ferrule", *map(str, arguments()), "--yes", "-c", "4"]
with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as batch:
    wait_until(lambda: len(servers_called()) == 2 or batch.poll() is not None, 90)
    raylet = psutil.Process(doomed.all_processes["raylet"][0].process.pid)
    lost = [raylet, *raylet.children(recursive=True)]
    lost_servers = servers_called() & {process.pid for process in lost}
    for process in lost:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    (folder / "go").touch()
    said = batch.communicate(timeout=90)[1]

report = {"unapproved": unapproved.returncode, "status": batch.returncode, "said": said, "lost": list(lost_servers)}


def work(fatal: bool):
    if fatal:
        os._exit(1)
    return "done"


async def run(rows, **options):
    calls = [{"tool": "work", "arguments": {"fatal": fatal}} for fatal in rows]
    async with Batch(config(), calls, tools=[work], ray=cluster.address, **options) as batch:
        return {record["id"]: record["output"] or record["error"]["type"] async for record in batch}


ray.init(cluster.address, log_to_driver=False)
events = []
report["with_a_fatal_row"] = asyncio.run(run([True, False, False], workers=1, on_event=events.append))
report["calls_heard"] = sum(event.kind == "call" for event in events)

ray.get(ray.util.placement_group([{"CPU": 1}]).ready())
ferrule.batch._cluster._NO_WORKER_SECONDS = 1
try:
    asyncio.run(run([False]))
except ConnectError as error:
    report["with_no_cpu"] = str(error)
print(json.dumps(report), flush=True)
os._exit(0)
