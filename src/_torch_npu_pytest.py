"""The pytest plugin of the checker: `--npu-check`, the `npu_allow` marker, and a summary.

pytest loads it for every project in the environment, so it lives outside the package and imports nothing of PyTorch's
until the tests have.
"""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Generator
from typing import Any

import pytest

_MODES = ("warn", "error", "off")
# An attribute of reports, which pytest-xdist carries from its workers.
_FOUND = "npu_findings"


def _checker() -> Any:
    return getattr(sys.modules.get("torch_npu"), "check", None)


def _take_findings() -> list[dict[str, Any]]:
    """Each test starts afresh, so that a line warns in all tests that reach it, and tests do not race each other."""
    if (check := _checker()) is None:
        return []
    found = [dataclasses.asdict(each) for each in check.findings()]
    check.clear()
    return found


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("torch_npu").addoption(
        "--npu-check",
        choices=_MODES,
        type=lambda text: text.strip().lower(),
        help="what to do about calls that an Ascend chip would refuse or race on (default: TORCH_NPU_CHECK, or warn)",
    )
    parser.addini("npu_summary", "list the findings of torch_npu's checker at the end", type="bool", default=True)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "npu_allow(*names): drop the findings of these rules, kinds or operators")
    config.pluginmanager.register(_Findings(), "torch_npu-findings")
    if mode := config.getoption("--npu-check"):
        undo = contextlib.ExitStack()
        config.add_cleanup(undo.close)
        if (check := _checker()) is not None:
            undo.enter_context(check.mode(mode))
        # For a torch_npu that is imported later, here or in a child process.
        undo.enter_context(pytest.MonkeyPatch.context()).setitem(os.environ, "TORCH_NPU_CHECK", mode)


class _Findings:
    def __init__(self) -> None:
        self._early: list[dict[str, Any]] = []  # from imports, which wait for the next test's report
        self._allowed = contextlib.ExitStack()
        self._found: list[dict[str, Any]] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._early += _take_findings()
        for marker in item.iter_markers("npu_allow"):
            from torch_npu import check

            self._allowed.enter_context(check.allow(*marker.args))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, call: "pytest.CallInfo[None]") -> Generator[None, Any, None]:
        outcome = yield
        if call.when == "teardown":
            self._allowed.close()
            if found := self._early + _take_findings():
                self._early = []
                setattr(outcome.get_result(), _FOUND, found)

    def pytest_runtest_logreport(self, report: "pytest.TestReport") -> None:
        self._found += getattr(report, _FOUND, [])

    def pytest_terminal_summary(self, terminalreporter: Any, config: pytest.Config) -> None:
        found = self._found + self._early + _take_findings()
        if found and config.getini("npu_summary"):
            from torch_npu.check._findings import Finding, as_lines, merged

            terminalreporter.section("torch_npu check")
            for line in as_lines(merged(Finding(**each) for each in found)):
                terminalreporter.write_line(line)
