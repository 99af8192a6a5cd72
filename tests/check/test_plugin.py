"""The pytest plugin, on projects of its own."""

import os
import subprocess
import sys

import pytest

PROJECT = """\
import pytest, torch

def spread():
    torch.ones(2, dtype=torch.float64).npu().repeat_interleave(2)

@pytest.fixture
def spreading():
    yield spread()
    spread()

@pytest.mark.npu_allow("dtype")
def test_allowed(spreading):
    spread()

def test_refused():
    spread()

@pytest.mark.parametrize("turn", range(2))
def test_each_test_is_warned(turn):
    with pytest.warns(UserWarning, match="AI CPU"):
        torch.tensor([2, 1]).npu().argsort()
"""


@pytest.fixture
def run_pytest(tmp_path):
    def run(tests, *options, conftest=""):
        (tmp_path / "test_it.py").write_text(tests)
        (tmp_path / "conftest.py").write_text(conftest)
        command = [sys.executable, "-m", "pytest", "--strict-markers", "--tb=no", *options]
        environment = {name: value for name, value in os.environ.items() if name != "TORCH_NPU_CHECK"}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout

    return run


@pytest.mark.parametrize("conftest", ["", "import torch; torch.ones(1).npu()"], ids=["late", "early"])
def test_error_mode(run_pytest, conftest):
    output = run_pytest(PROJECT, "--npu-check=Error", conftest=conftest)
    assert "FAILED test_it.py::test_refused - RuntimeError" in output and "1 failed, 3 passed" in output
    assert "= torch_npu check =" in output and "test_it.py:4: " in output
    assert "refused [dtype], 1 call" in output and "slow [ai-cpu], 2 calls" in output


def test_by_default_findings_are_only_listed(run_pytest):
    output = run_pytest(PROJECT)
    assert "4 passed" in output and "Findings: 1 refused, 0 race, 1 slow" in output


def test_other_projects_see_nothing_and_do_not_import_torch(run_pytest):
    output = run_pytest("import sys\ndef test_it(): assert 'torch' not in sys.modules", "-q", "--npu-check=error")
    assert "1 passed" in output and "npu" not in output


def test_assumptions_are_listed_and_fail_nothing(run_pytest, monkeypatch):
    monkeypatch.setenv("TORCH_NPU_ENGINE", "meta")
    output = run_pytest("import torch\ndef test_it(): torch.rand(3).npu().sum().item()", "--npu-check=error")
    summary = output[output.index("= torch_npu check =") :]
    assert "1 passed" in summary and "Assumptions." in summary and "No findings." in summary
    assert "test_it.py:2: def test_it()" in summary and "assumed [assumed-value], 1 call" in summary
