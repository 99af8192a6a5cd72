import math

import numpy as np
import pytest
import torch

from torch_npu.testing import testcase

check = testcase.TestCase().assertRtolEqual


def with_outliers(size, count, dtype):
    values = torch.ones(size, dtype=dtype)
    values[:count] = 5
    return values


@pytest.mark.parametrize(
    ("dtype", "size", "allowed"),
    [(torch.float32, 25_000, 2), (torch.float16, 2_500, 2), (torch.int32, 25_000, 2), (torch.float32, 9_999, 0)],
)
def test_outliers_pass_up_to_the_allowance(dtype, size, allowed):
    ones = torch.ones(size, dtype=dtype)
    check(ones, with_outliers(size, allowed, dtype).to("npu"))
    with pytest.raises(AssertionError, match=f"result error: {allowed + 1} of {size} elements"):
        check(ones, with_outliers(size, allowed + 1, dtype).to("npu"))


def test_exactly_the_allowance_passes():
    check(torch.ones(8), with_outliers(8, 2, torch.float32), prec=0.25)
    with pytest.raises(AssertionError, match="result error"):
        check(torch.ones(8), with_outliers(8, 3, torch.float32), prec=0.25)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16])
def test_bool_and_bfloat16_have_no_allowance(dtype):
    ones = torch.ones(50_000, dtype=dtype)
    other = ones.clone()
    check(ones, other)
    other[7] = 0
    with pytest.raises(AssertionError, match=r"result error.*1 of 50000.*index \(7,\)"):
        check(ones, other)


def test_either_error_may_be_small_but_for_all_elements_alike():
    x, y = torch.tensor([1e6, 1e-6]), torch.tensor([1e6 + 10, 2e-6])
    check(x[:1], y[:1])
    check(x[1:], y[1:])
    with pytest.raises(AssertionError, match="result error"):
        check(x, y)


@pytest.mark.parametrize(
    ("dtype", "applies", "ignored"),
    [(torch.float32, "prec", "prec16"), (torch.float16, "prec16", "prec"), (torch.bfloat16, "prec16", "prec")],
)
def test_dtype_selects_the_tolerance(dtype, applies, ignored):
    x, y = torch.tensor([1.0], dtype=dtype), torch.tensor([1.03], dtype=dtype)
    check(x, y, **{applies: 0.05})
    with pytest.raises(AssertionError, match="result error"):
        check(x, y, **{ignored: 0.05})


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (1.0, 1.00001),
        (math.nan, math.nan),
        (True, True),
        (torch.tensor([math.nan, 1e6]), torch.tensor([math.nan, 1e6 + 10])),
        (torch.empty(0, 3), torch.empty(0, 3)),
        (torch.ones(2, requires_grad=True), [1, 1]),
        ([1, 2], torch.tensor([1, 2], dtype=torch.int8)),
        (np.ones(2, np.float32), torch.ones(2)),
        ([np.ones(2), (3, torch.ones(1))], [np.ones(2), (3, torch.ones(1))]),
        ([torch.ones(1)], [torch.ones(1), torch.zeros(1)]),
    ],
)
def test_accepts(x, y):
    assert check(x, y) is None


@pytest.mark.parametrize(
    ("x", "y", "complaint"),
    [
        (1.0, 1.001, "result error"),
        (1, 1.0, "dtype error"),
        (torch.ones(2), torch.ones(2, 1), r"shape error: \(2,\) vs \(2, 1\)"),
        (np.ones(2), np.ones(3), "shape error"),
        (torch.ones(2), torch.ones(2).bfloat16(), "dtype error"),
        (torch.ones(2), [1, 2], "result error"),
        (torch.tensor([math.inf]), torch.tensor([math.inf]), "matching infinities"),
        (torch.tensor([math.nan]).bfloat16(), torch.tensor([math.nan]).bfloat16(), "result error"),
        (np.array([0], np.int8), np.array([-128], np.int8), "result error"),
        (torch.ones(1, dtype=torch.complex64), torch.ones(1, dtype=torch.complex64), "required dtype"),
        ("text", "text", "required dtype"),
        ([1, [2, 3]], [1, [2, 4]], "item 1: item 1: result error"),
    ],
)
def test_rejects(x, y, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check(x, y)


def test_a_misplaced_nan_is_not_an_allowed_outlier():
    other = torch.ones(50_000)
    other[3] = math.nan
    with pytest.raises(AssertionError, match="1 of 50000 elements are NaN on one side"):
        check(torch.ones(50_000), other)


def test_auto_trans_dtype_converts_the_first_to_the_second():
    x, y = torch.tensor([1.0004]), torch.ones(1, dtype=torch.float16)
    check(x, y, auto_trans_dtype=True)
    with pytest.raises(AssertionError, match="result error"):
        check(y, x, auto_trans_dtype=True)


def test_failure_names_the_worst_element_and_the_message():
    with pytest.raises(AssertionError, match=r"2 of 4 .* index \(1, 0\): 0.0 vs 9.0.* : layer 3"):
        check(torch.zeros(2, 2), torch.tensor([[0.0, 1.0], [9.0, 0.0]]), message="layer 3")
