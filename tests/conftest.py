import os
import tempfile

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _isolate_test(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BURNISH_CACHE", str(tmp_path_factory.mktemp("cache")))
    # Locks live there too, and tests that assert no timing need not wait for each other's.
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.getbasetemp()))


@pytest.fixture(autouse=True)
def _ignore_machine_load(request, monkeypatch):
    """Timings depend on the machine's load. Only in a marked test can one revert a pass, or be undecided."""
    if not request.node.get_closest_marker("detects_noise"):
        monkeypatch.setattr("burnish.engine.evaluation.machine_load._read_foreign_seconds", lambda: 0.0)
        monkeypatch.setattr("burnish.engine.results.measurements._MAX_IDLE_QUARTILE_RATIO", float("inf"))
        monkeypatch.setattr("burnish.passes.context._MAX_DECIDED_CI_RATIO", float("inf"))
    if not request.node.get_closest_marker("reverts_slowdowns"):
        monkeypatch.setattr("burnish.engine.pipeline.pass_manager._MIN_SLOWDOWN_MS", float("inf"))
        monkeypatch.setattr("burnish.passes.int8.transform._should_profile", lambda *arguments: False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI installs every back end that needs no GPU, so a skip there would hide a broken installation.

    Only PyTorch is left out: its default build is several gigabytes.
    """
    report = yield
    if os.environ.get("BURNISH_TEST_ALL_BACK_ENDS") and report.skipped and "export extra" not in str(report.longrepr):
        report.outcome = "failed"
    return report
