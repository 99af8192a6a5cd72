"""A process has one engine, so these files are collected only on `meta`. test_dry_runs.py starts that process."""

import sys
from pathlib import Path

import pytest

import torch_npu

if torch_npu._C._chosen_engine() == "meta":
    sys.path += [str(Path(__file__).parent.parent / folder) for folder in ("ops", "check")]  # for their cases
    collect_ignore = ["test_dry_runs.py"]
else:
    collect_ignore = [path.name for path in Path(__file__).parent.glob("test_*.py") if path.stem != "test_dry_runs"]


@pytest.fixture
def assumed():
    """The rules of the assumptions made since the last call."""

    def take():
        rules = [found.rule for found in torch_npu.check.findings() if found.kind == "assumed"]
        torch_npu.check.clear()
        return rules

    take()
    return take
