"""npu_scaled_masked_softmax and its backward operator."""

import math
import random
import weakref

import pytest
import torch
from op_checks import (
    AWKWARD_SIZES,
    arrange,
    assert_identical,
    assert_rounded,
    each_dtype,
    each_layout,
    leaf,
    normal,
    rejected_by,
    run,
    threads,
    wide,
)

import torch_npu

SOFTMAX, BACKWARD = torch_npu.npu_scaled_masked_softmax, torch_npu.npu_scaled_masked_softmax_backward


def drops(*shape):
    return torch.rand(shape) < 0.3


def check(x, mask, scale=0.7, triu=False):
    dropped = torch.ones(x.shape[-2:], dtype=torch.bool).triu(1) if triu else mask.cpu()
    scores = (wide(x) * scale).masked_fill(dropped, -10000)
    exact, y = scores.softmax(-1), run(SOFTMAX, x, mask, scale, triu)
    # An exponential magnifies the rounding of its argument.
    spread = (wide(x) * scale).nan_to_num(0, 0, 0).abs().max() if x.numel() else 0
    assert_rounded(y, exact, x.dtype, magnitude=exact * (1 + spread))

    # The gradient starts from the rounded result.
    dy = normal(x.shape, x.dtype)
    grad, p = wide(dy), wide(y)
    exact = ((grad - (grad * p).sum(-1, keepdim=True)) * p * scale).masked_fill(dropped, 0)
    terms = (grad.abs() + (grad * p).abs().sum(-1, keepdim=True)) * p * abs(scale)
    assert_rounded(run(BACKWARD, dy, y, mask, scale, triu), exact, x.dtype, magnitude=terms)


@each_dtype()
def test_awkward_sizes(dtype):
    for size in [0, *AWKWARD_SIZES, 4099]:
        check(normal((2, 3, size), dtype, std=3), drops(2, 3, size))


def test_masks_broadcast():
    draw = random.Random(0)
    for _ in range(60):
        shape = [draw.randint(0, 4) for _ in range(draw.randint(0, 4))] + [draw.randint(1, 40)]
        mask = drops(*(draw.choice([1, size]) for size in shape[draw.randint(0, len(shape)) :])).npu()
        check(normal(shape), mask.expand(shape) if draw.random() < 0.3 else mask, draw.choice([1, -0.5, 0]))


@pytest.mark.parametrize("shape", [(2, 3, 9, 9), (5, 19), (19, 5)], ids=str)
def test_the_fixed_mask_replaces_the_given_one(shape):
    check(normal(shape), drops(*shape), triu=True)


@each_layout
def test_strided_tensors(layout):
    x, dy, mask = arrange(normal((2, 5, 37)), layout), arrange(normal((2, 5, 37)), layout), drops(37, 5).npu().t()
    check(x, mask)
    assert_identical(BACKWARD(dy, x, mask, 2, False), BACKWARD(dy.contiguous(), x.contiguous(), mask, 2, False))


def test_masked_elements_may_hold_anything_and_a_masked_row_is_uniform():
    inf, nan = math.inf, math.nan
    x = torch.tensor([[nan, inf, 1, 2], [1, 2, 3, 4], [0, 0, -inf, 2], [0, 0, nan, 1], [0, 0, inf, 1]])
    mask = torch.tensor([True, True, False, False]).repeat(5, 1)
    mask[1] = True
    check(x, mask)
    assert run(SOFTMAX, x, mask)[1].tolist() == [0.25] * 4


def test_streamed_results_equal_those_of_single_matrices():
    x, mask = normal((17, 250, 1001)).npu(), drops(250, 1001).npu()
    with threads(3):
        y = SOFTMAX(x, mask)
        dx = BACKWARD(x, y, mask, 1, False)
    for i in (0, 5, 16):
        assert_identical(y[i], SOFTMAX(x[i], mask))
        assert_identical(dx[i], BACKWARD(x[i], y[i], mask, 1, False))


@pytest.mark.parametrize("triu", [False, True])
def test_autograd_follows_pytorch_and_does_not_keep_the_scores(triu):
    x, dy, mask = normal((2, 9, 9)), normal((2, 9, 9)), drops(9, 9)
    mask[4] = True
    ours, theirs = leaf(x), x.double().requires_grad_()
    scores = ours + 0
    y = SOFTMAX(scores, mask.npu(), 0.3, triu)
    storage = weakref.ref(scores.untyped_storage())
    del scores
    assert storage() is None
    y.backward(dy.npu())
    (theirs * 0.3).masked_fill(torch.ones_like(mask).triu(1) if triu else mask, -10000).softmax(-1).backward(dy)
    torch.testing.assert_close(ours.grad.cpu(), theirs.grad.float())


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((torch.ones(3, dtype=torch.int32), drops(3)), "x to be float16"),
        ((torch.tensor(1.0), drops()), "x to have columns"),
        ((torch.ones(3), drops(3), 1, True), "x to have rows and columns"),
        ((torch.ones(3), torch.ones(3)), "mask to be bool"),
        ((torch.ones(3), drops(2, 3)), "mask to broadcast"),
        ((torch.ones(3), drops(3), 1j), "a real scale"),
    ],
)
def test_bad_arguments(args, message):
    with rejected_by(f"npu_scaled_masked_softmax: .*{message}"):
        run(SOFTMAX, *args)


def test_a_gradient_of_the_wrong_shape():
    with rejected_by("npu_scaled_masked_softmax_backward: expected y_grad to have shape"):
        run(BACKWARD, torch.ones(2), torch.ones(3), drops(3), 1, False)
