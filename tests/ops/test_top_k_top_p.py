"""npu_top_k_top_p."""

import math
import random

import numpy as np
import pytest
import torch
from op_checks import AWKWARD_SIZES, arrange, assert_identical, each_dtype, each_layout, normal, rejected_by, run, wide

import torch_npu

# How far fp32 sums of probabilities may be from 1 - p and still fall on the other side.
SLACK = 2e-6


def dropped_range(row, order, p, k):
    """The fewest and the most tokens, in ascending order, that a row may lose."""
    ascending = row[order]
    below_kth = 0 if k is None else int((ascending < ascending[-k]).sum())
    if p is None or not math.isfinite(ascending[-1]):
        return below_kth, below_kth
    mass = np.cumsum(np.exp(ascending[below_kth:] - ascending[-1]))
    return [below_kth + int((mass[:-1] / mass[-1] <= 1 - p + slack).sum()) for slack in (-SLACK, SLACK)]


def check(logits, p, k):
    rows = len(logits)
    p, k = (None if given is None else torch.as_tensor(given).expand(rows) for given in (p, k))
    p, k = None if p is None else p.to(logits.dtype), None if k is None else k.int()
    out = run(torch_npu.npu_top_k_top_p, logits, p, k)
    assert out.dtype == logits.dtype
    for i, (row, result) in enumerate(zip(wide(logits).numpy(), wide(out).numpy(), strict=True)):
        order = row.argsort(kind="stable")
        fewest, most = dropped_range(row, order, *(None if given is None else given[i].item() for given in (p, k)))
        dropped = int(np.isneginf(result).sum())
        assert fewest <= dropped <= max(most, np.isneginf(row).sum())
        np.testing.assert_array_equal(result[order[dropped:]], row[order[dropped:]])


def test_a_worked_example():
    logits = torch.tensor([[0.1, 0.4, 0.2, 0.3]] * 3).log()
    out = run(torch_npu.npu_top_k_top_p, logits, torch.tensor([0.75, 0.75, 0.0]), torch.tensor([4, 3, 4]))
    assert out.isfinite().int().tolist() == [[0, 1, 1, 1], [0, 1, 0, 1], [0, 1, 0, 0]]


@each_dtype()
def test_awkward_sizes(dtype):
    for size in AWKWARD_SIZES:
        logits, p, k = normal((4, size), dtype, std=3), [0, 0.3, 0.9, 1], [size, 1, size // 2 + 1, min(size, 3)]
        for limits in [(p, k), (p, None), (None, k)]:
            check(logits, *limits)


@each_dtype(dtypes=[torch.float32, torch.bfloat16])
@pytest.mark.parametrize("spread", [0.01, 4, 50])
def test_a_vocabulary(dtype, spread):
    check(normal((5, 50257), dtype, std=spread), [0.9, 0.5, 0.95, 1, 0.8], [50, 1024, 50257, 50257, 40000])


def test_ties_stay_at_the_kth_value_and_go_in_order_at_the_mass():
    logits = torch.zeros(1, 1000)
    assert run(torch_npu.npu_top_k_top_p, logits, None, torch.tensor([3])).eq(0).all()
    for k in (None, torch.tensor([3])):
        kept = run(torch_npu.npu_top_k_top_p, logits, torch.tensor([0.0105]), k)[0].isfinite()
        assert kept.nonzero().flatten().tolist() == list(range(989, 1000))


def test_sorted_rows():
    ramp = torch.linspace(-8, 8, 5000)
    check(torch.stack([ramp, -ramp]), 0.7, 100)


@each_dtype(dtypes=[torch.float32, torch.float16, torch.float64])
def test_fuzzed_rows_with_ties_and_values_that_are_not_finite(dtype):
    draw = random.Random(0)
    for _ in range(150):
        size = draw.randint(1, 200)
        pool = draw.sample(
            [-math.inf, -math.inf, math.inf, math.nan, 0.0, -0.0, 1.0, 2.5, -3.0, 6e4], draw.randint(1, 5)
        )
        logits = torch.tensor([draw.choices(pool, k=size)], dtype=dtype)
        p, k = draw.choice([0, 1, draw.random()]), draw.randint(1, size)
        check(logits, *draw.choice([(p, k), (p, None), (None, k)]))


@each_layout
def test_strided_logits(layout):
    logits, p, k = arrange(normal((3, 70)), layout), torch.full((3,), 0.77).npu(), torch.full((3,), 9).npu()
    assert_identical(torch_npu.npu_top_k_top_p(logits, p, k), torch_npu.npu_top_k_top_p(logits.contiguous(), p, k))


@pytest.mark.parametrize("shape", [(0, 5), (2, 0)])
def test_empty_logits(shape):
    assert run(torch_npu.npu_top_k_top_p, torch.ones(shape), torch.ones(shape[0]), None).shape == shape


@pytest.mark.parametrize(
    ("logits", "p", "k", "message"),
    [
        (torch.ones(5), [0.5], None, r"\[rows, vocabulary\]"),
        (torch.ones(1, 5, dtype=torch.int32), [0.5], None, "logits to be float16"),
        (torch.ones(1, 5), None, None, "but got neither"),
        (torch.ones(1, 5), [0.5, 0.5], None, "p to have shape"),
        (torch.ones(1, 5), None, [1, 1], "k to have shape"),
        (torch.ones(1, 5), None, [1.0], "int32 or int64"),
        *((torch.ones(1, 5), [p], None, r"p to be in \[0, 1\]") for p in (-0.1, 1.1, math.nan)),
        *((torch.ones(1, 5), None, [k], r"k to be in \[1, 5\]") for k in (0, -1, 6, 2**32 + 1)),
    ],
)
def test_bad_arguments(logits, p, k, message):
    with rejected_by(f"npu_top_k_top_p: .*{message}"):
        run(torch_npu.npu_top_k_top_p, logits, *(None if given is None else torch.tensor(given) for given in (p, k)))
