import os

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """No test reads or writes the real home."""
    path = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("FERRULE_HOME", str(path))
    return path


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI a skipped test fails, unless it is for another OS."""
    report = yield
    if os.environ.get("CI") and report.skipped and "another OS" not in str(report.longrepr):
        report.outcome = "failed"
    return report


pytest_make_collect_report = pytest.hookimpl(wrapper=True)(lambda: (yield from pytest_runtest_makereport()))
