"""The pytest plugin through which `gpu_report.py` chooses the tests and learns of each as it ends."""

import json
import time
from pathlib import Path
from typing import Any

import pytest
from gpu_report_results import SETTLED, Results


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--gpu-report", type=json.loads)


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Recorder(**config.getoption("--gpu-report")))


class Recorder:
    def __init__(self, results: str, part: str, device: str, last_start: float, leave_out: list[str]) -> None:
        self.results, self.part, self.device = Results(Path(results)), part, device
        self.last_start, self.leave_out = last_start, leave_out
        self.earlier = self.results.outcomes(part)
        self.reports: list[Any] = []

    def is_gpu_case(self, item: Any) -> bool:
        """On a CPU, a CUDA case's twin stands in for it. One that has no twin shows up as a skip."""
        if self.device == "cpu" and "device" in item.fixturenames and hasattr(item, "callspec"):
            return item.callspec.params.get("device") == "cpu"
        return item.get_closest_marker("cuda") is not None

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed or report.nodeid in self.earlier:
            self.record(report.nodeid, report)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        states = {item: self.earlier.get(item.nodeid) for item in items if self.is_gpu_case(item)}
        left = [item for item in states if states[item] not in SETTLED and item.nodeid not in self.leave_out]
        items[:] = sorted(left, key=lambda item: states[item] not in (None, "not run"))  # second tries come last
        for item in items:
            if states[item] is None:
                self.results.record(self.part, item.nodeid, "not run")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool | None:
        if time.time() > self.last_start:
            return True
        self.reports.clear()
        self.results.record(self.part, item.nodeid, "running")
        return None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.reports.append(report)
        if report.when == "teardown":
            self.record(report.nodeid, max(self.reports, key=lambda phase: (phase.failed, phase.skipped)))

    def record(self, name: str, report: Any) -> None:
        details = ""
        if report.failed:
            details = "\n".join(["```", *report.longreprtext.splitlines()[-20:], "```"])
        elif report.skipped and isinstance(report.longrepr, tuple):
            details = report.longrepr[2].removeprefix("Skipped: ")
        self.results.record(self.part, name, report.outcome, details)
