"""The official conformance suite. It passes a client that does nothing, so each scenario's checks are counted."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from support import TOOLS

HERE = Path(__file__).parent
SUITE = TOOLS / "npm/node_modules/@modelcontextprotocol/conformance"
#: Extensions that ferrule does not offer. The suite runs them, and does not score them.
NOT_OFFERED = {"auth/enterprise-managed-authorization", "auth/dpop", "auth/dpop-nonce", "auth/wif-jwt-bearer"}
#: The distinct checks that succeed in each scenario. How often one repeats depends on the number of requests.
CHECKS = json.loads((HERE / "checks.json").read_text())


@pytest.fixture(scope="module")
def driver_port():
    with subprocess.Popen([sys.executable, HERE / "driver.py"], stdout=subprocess.PIPE, text=True) as driver:
        try:
            yield driver.stdout.readline().strip()
        finally:
            driver.kill()


def run_suite(port, results, *selection):
    """Each scenario's checks."""
    command = [TOOLS / "node/bin/node", "--require", HERE / "loopback.cjs", SUITE / "dist/index.js", "client"]
    command += ["--command", "bash relay.sh", "--output-dir", results, *selection]
    environment = os.environ | {"DRIVER_PORT": port}
    done = subprocess.run(command, cwd=HERE, env=environment, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stdout + done.stderr
    return {
        re.sub(r"-\d{4}-\d\d-\d\dT.*", "", path.parent.relative_to(results).as_posix()): json.loads(path.read_text())
        for path in results.rglob("checks.json")
    }


def assert_passed(scenarios, expected):
    offered = {name: checks for name, checks in scenarios.items() if name not in NOT_OFFERED}
    faults = [
        (name, check["id"], check.get("errorMessage"))
        for name, checks in offered.items()
        for check in checks
        if check["status"] in ("FAILURE", "WARNING")
    ]
    assert faults == []
    passed = {name: {each["id"] for each in checks if each["status"] == "SUCCESS"} for name, checks in offered.items()}
    assert {name: len(checks) for name, checks in passed.items()} == expected


@pytest.mark.parametrize(("revision", "scored"), [("2025-11-25", 18), ("2026-07-28", 32)])
def test_every_required_scenario_and_client_credentials(driver_port, tmp_path, revision, scored):
    required = yaml.safe_load((SUITE / "requirements" / f"{revision}.yaml").read_text())["client"]
    assert len(required) == scored
    assert all(CHECKS[revision][name] > 0 for name in required)
    assert_passed(run_suite(driver_port, tmp_path, "--requirements", revision), CHECKS[revision])


def test_servers_of_march_2025(driver_port, tmp_path):
    assert_passed(run_suite(driver_port, tmp_path, "--suite", "backcompat"), CHECKS["backcompat"])
