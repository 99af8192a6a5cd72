"""Each rule against a call on either side of it."""

import contextlib
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from torch_npu import _C, check
from torch_npu.check._rules import all_rules

CASES = [
    (path.stem, case)
    for path in sorted((Path(__file__).parent / "cases").glob("*.py"))
    for case in runpy.run_path(str(path))["CASES"]
]
CHIP = torch.npu.get_device_name().removeprefix("Ascend")
HERE = [pytest.param(case, id=f"{family}-{case.rule}") for family, case in CASES if case.chip == CHIP]
KINDS = {rule.id: rule.kind for rule in all_rules()}


@pytest.mark.parametrize("case", HERE)
def test_within_the_limit(case):
    with contextlib.ExitStack() as stack:
        if case.stop_at:
            stack.enter_context(pytest.raises(RuntimeError, match="refused by an observer"))
            stack.enter_context(_C._OperatorLog(case.stop_at))
        case.within()
    assert [found.message for found in check.findings() if found.rule == case.rule or found.kind == "refused"] == []


@pytest.mark.parametrize("case", HERE)
def test_beyond_the_limit(case):
    kind = KINDS[case.rule]
    if kind == "enforced":
        with check.mode("off"), pytest.raises((RuntimeError, IndexError, ValueError, TypeError)):
            case.beyond()
        return
    with pytest.raises(RuntimeError, match="would refuse") if kind == "refused" else contextlib.nullcontext():
        case.beyond()
    messages = [found.message for found in check.findings() if found.rule == case.rule]
    assert messages, [found.rule for found in check.findings()]
    assert "<unknown>" not in messages[0]


@pytest.mark.parametrize("chip", sorted({case.chip for _, case in CASES} - {CHIP}))
def test_the_rules_of_another_chip(chip):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "the_limit"]
    done = subprocess.run(command, env=os.environ | {"TORCH_NPU_CHIP": chip}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_every_rule_has_a_case():
    tested = {case.rule for _, case in CASES}
    assert {rule for rule, kind in KINDS.items() if kind in ("refused", "slow", "differs", "enforced")} == tested


def test_an_id_has_one_kind():
    assert {rule.id for rule in all_rules() if rule.kind != KINDS[rule.id]} == set()


def test_every_rule_fits_the_operators_that_it_names():
    removed = [] if hasattr(torch.ops.aten, "cholesky") else ["cholesky"]  # by PyTorch 2.14
    assert _C._rule_problems() == [f"cpu-fallback on aten::{name}: there is no such operator" for name in removed]
