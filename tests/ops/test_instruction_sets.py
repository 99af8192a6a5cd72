"""A process loads one variant of the kernels, so the others are tested in subprocesses."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import torch_npu

CAPABILITIES = {"baseline": "default", "avx2": "avx2", "avx512": "avx512"}
ACTIVE = torch_npu._C._instruction_set()
RUNNABLE = torch_npu._C._runnable_instruction_sets()
HERE = Path(__file__)
# The others test the registry, argument checks, tracing and capture, and compare with another package.
LEFT_OUT = {HERE.name, "test_definitions.py", "test_bad_arguments.py"}
LEFT_OUT |= {path.name for path in HERE.parent.glob("*_torchvision.py")}
LEFT_OUT |= {"test_opcheck.py", "test_tracing.py", "test_export.py", "test_replay.py"}
OPERATOR_TESTS = [str(path) for path in sorted(HERE.parent.glob("test_*.py")) if path.name not in LEFT_OUT]
PRINT_VARIANT = "import torch_npu; print(torch_npu._C._instruction_set())"
# The variant is printed by the very process that ran the tests.
RUN_TESTS = f"import sys, pytest; status = pytest.main(sys.argv[1:]); {PRINT_VARIANT}; sys.exit(status)"


def selected_variant(capability, program, *args):
    result = subprocess.run(
        [sys.executable, "-c", program, *args],
        env=os.environ | {"ATEN_CPU_CAPABILITY": capability},
        capture_output=True,
        text=True,
        timeout=1800,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.splitlines()[-1]


def test_active_variant_and_baseline_are_runnable():
    assert {ACTIVE, "baseline"} <= set(RUNNABLE) <= set(CAPABILITIES)


def test_capability_tolerates_case_and_spaces():
    assert selected_variant(" Default ", PRINT_VARIANT) == "baseline"


@pytest.mark.parametrize("variant", [variant for variant in RUNNABLE if variant != ACTIVE])
def test_operators_pass_in_variant(variant):
    # Capturing file descriptors would lose a sanitizer's report.
    options = ["-q", "--tb=short", "--capture=sys", "-p", "no:cacheprovider"]
    assert selected_variant(CAPABILITIES[variant], RUN_TESTS, *options, *OPERATOR_TESTS) == variant
