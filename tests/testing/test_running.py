"""How test cases and test files run: seeding, timing, exit status, and PyTorch's device-generic tests."""

import json
import os
import random
import subprocess
import sys
import time
import unittest
from types import SimpleNamespace

import pytest
import torch

from torch_npu.testing import _performance, common_utils, testcase


def run_script(folder, source):
    script = folder / "script.py"
    script.write_text(source)
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("PYTORCH_TESTING_") and k != "IN_CI"}
    return subprocess.run([sys.executable, script], cwd=folder, env=inherited, capture_output=True, text=True)


def run_case(body):
    case = type("Case", (testcase.TestCase,), {"runTest": body})()
    result = unittest.TestResult()
    unittest.TestSuite([case]).run(result)
    return case, result


@pytest.mark.parametrize(("variable", "seed"), [(None, 666), ("7", 7)])
def test_device_and_seeds_are_set(monkeypatch, variable, seed):
    monkeypatch.delenv("SEED", raising=False)
    if variable:
        monkeypatch.setenv("SEED", variable)
    seen = []
    run_case(lambda self: seen.extend([self.npu_device, torch.initial_seed(), random.random()]))
    assert seen == ["npu:0", seed, random.Random(seed).random()]


@pytest.fixture
def baseline(tmp_path, monkeypatch):
    baseline = common_utils.Baseline(tmp_path / "times.json")
    monkeypatch.setattr(_performance, "PerfBaseline", baseline)
    monkeypatch.setattr(_performance, "PERF_TEST_ENABLE", True)
    return baseline


@pytest.mark.parametrize(
    ("seconds", "kept", "fails"), [(0.85, 0.85, False), (0.95, 1, False), (1.15, 1, False), (1.25, 1, True)]
)
def test_only_a_clear_change_in_run_time_counts(baseline, seconds, kept, fails):
    baseline.set_baseline("id", 1)
    assert (_performance.judge_run_time("id", seconds) is not None) == fails
    assert baseline.get_baseline("id") == kept


def test_a_slower_run_fails(baseline):
    case, result = run_case(lambda self: time.sleep(0.01))
    assert result.wasSuccessful()
    assert baseline.get_baseline(case.id()) >= 0.01
    baseline.set_baseline(case.id(), 0.001)
    _, result = run_case(lambda self: time.sleep(0.01))
    assert "Performance test failed" in result.failures[0][1]


@pytest.mark.parametrize("body", [lambda self: self.fail(), lambda self: self.skipTest("no")])
def test_unfinished_tests_set_no_baseline(baseline, body):
    case, _ = run_case(body)
    assert baseline.get_baseline(case.id()) is None


def test_baseline_file_is_rewritten_whole(baseline, tmp_path):
    path = tmp_path / "times.json"
    for seconds in (0.123456789, 0.5):
        baseline.set_baseline("id", seconds)
        common_utils.dump_baseline()
        assert json.loads(path.read_text()) == {"id": seconds}
    assert common_utils.Baseline(path).get_baseline("id") == 0.5


def test_ci_runs_write_xml_reports(monkeypatch):
    seen = {}
    monkeypatch.setattr(testcase, "IS_IN_CI", True)
    monkeypatch.setattr(testcase, "TEST_REPORT_PATH", "reports")
    monkeypatch.setitem(sys.modules, "xmlrunner", SimpleNamespace(XMLTestRunner=dict))
    monkeypatch.setattr(unittest, "main", lambda testRunner: seen.update(testRunner))
    testcase.run_tests()
    assert os.path.dirname(seen["output"]) == "reports"
    assert seen["output"].endswith(".test_running")


def test_a_test_file_imports_cheaply_and_reports_failure(tmp_path):
    source = """
import sys, torch
from torch_npu.testing.testcase import TestCase, run_tests
print(torch.npu.is_initialized(), "torch.testing._internal.common_utils" in sys.modules)

class Case(TestCase):
    def test_right(self): self.assertRtolEqual(torch.ones(2), torch.ones(2, device="npu"))
    def test_wrong(self): self.assertRtolEqual(torch.ones(2), torch.zeros(2, device="npu"))

run_tests()
"""
    done = run_script(tmp_path, source)
    assert (done.returncode, done.stdout.strip()) == (1, "False False"), done.stderr
    assert "Ran 2 tests" in done.stderr
    assert "FAILED (failures=1)" in done.stderr


@pytest.mark.parametrize("earlier", ["", "import torch.testing._internal.common_device_type"])
def test_device_generic_tests_run_on_the_npu_in_either_import_order(tmp_path, earlier):
    source = f"""
import unittest, torch, torch_npu
{earlier}
import torch_npu.testing
from torch.testing._internal.common_utils import TEST_CUDA, TestCase
from torch.testing._internal.common_device_type import instantiate_device_type_tests, onlyCUDA
from torch.testing._internal import common_cuda
assert common_cuda.TEST_CUDA == torch.cuda.is_available()

class TestGeneric(TestCase):
    def test_any(self, device): print("any", device)
    @onlyCUDA
    def test_cuda(self, device): print("cuda", device, TEST_CUDA)

instantiate_device_type_tests(TestGeneric, globals())
unittest.main()
"""
    done = run_script(tmp_path, source)
    assert (done.returncode, done.stdout.splitlines()) == (0, ["any npu:0", "cuda npu:0 True"]), done.stderr
