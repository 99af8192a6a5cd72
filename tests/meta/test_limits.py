"""The limits that operators enforce themselves. The checker's own rules read no values, and so ignore the engine."""

import pytest
from test_rules import CASES, CHIP, KINDS

# Each has a case that shows only in values: those of a compressed mask, and a k that is checked after p.
NEED_VALUES = ["fusion-attention-mask", "top-k-top-p-shapes"]


def is_refused(call):
    try:
        call()
    except (RuntimeError, IndexError, ValueError, TypeError):
        return True
    return False


@pytest.fixture(scope="module")
def cases():
    return [case for _, case in CASES if case.chip == CHIP and KINDS[case.rule] == "enforced"]


def test_calls_beyond_them_are_refused(cases):
    assert [case.rule for case in cases if not is_refused(case.beyond)] == NEED_VALUES


def test_calls_within_them_run(cases):
    assert [case.rule for case in cases if not case.stop_at and is_refused(case.within)] == []
