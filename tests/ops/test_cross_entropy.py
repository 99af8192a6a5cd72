"""npu_cross_entropy_loss and its backward operator."""

import math
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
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
    to_device,
    uniform,
    wide,
)

import torch_npu

each_reduction = pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
each_smoothing = pytest.mark.parametrize("smoothing", [0.0, 0.25])
each_weighting = pytest.mark.parametrize("weighted", [False, True])


def reference(x, target, weight=None, reduction="mean", ignore_index=-100, smoothing=0.0):
    weight = None if weight is None else weight.double()
    settings = {"reduction": reduction, "ignore_index": ignore_index, "label_smoothing": smoothing}
    return F.cross_entropy(x, target, weight, **settings).reshape(-1)


def check_forward(x, target, *settings):
    loss, log_prob, zloss, lse = run(torch_npu.npu_cross_entropy_loss, x, target, *settings)
    exact = reference(wide(x), target, *settings)
    assert_rounded(loss, exact, x.dtype, magnitude=exact.abs() + 1, ulps=8)
    exact = wide(x).log_softmax(1)
    assert_rounded(log_prob, exact, x.dtype, magnitude=exact.abs() + 1)
    assert zloss.shape == lse.shape == (0,)


def check_backward(x, target, weight=None, reduction="mean", ignore_index=-100, smoothing=0.0):
    """The gradient is defined by the rounded log-probabilities, which are no longer quite normalised."""
    on_device = leaf(x)
    settings = (reduction, ignore_index, smoothing)
    loss, log_prob, *_ = torch_npu.npu_cross_entropy_loss(on_device, *to_device([target, weight]), *settings)
    grad = normal(loss.shape, x.dtype)
    loss.backward(grad.npu())
    assert not log_prob.requires_grad

    exact_x = wide(x).requires_grad_()
    reference(exact_x, target, weight, *settings).backward(grad.double())
    # The loss is linear in the log-probabilities, with these coefficients.
    class_weight = torch.ones(x.shape[1]).double() if weight is None else weight.double()
    counted = target != ignore_index
    mixture = F.one_hot(target * counted, x.shape[1]).double() * (1 - smoothing) + smoothing / x.shape[1]
    divisor = class_weight[target[counted]].sum() if reduction == "mean" else 1
    pull = mixture * class_weight * (grad.double() * counted / divisor)[:, None]
    torch.testing.assert_close(wide(x).softmax(1) * pull.sum(1, keepdim=True) - pull, exact_x.grad)
    push = wide(log_prob).exp() * pull.sum(1, keepdim=True)
    assert_rounded(on_device.grad, push - pull, x.dtype, magnitude=push.abs() + pull.abs(), ulps=8)


@each_dtype()
@each_reduction
@each_smoothing
@each_weighting
def test_settings(dtype, reduction, smoothing, weighted):
    x, target = normal((6, 45), dtype, std=3), torch.tensor([0, 44, 7, 7, 20, 3])
    weight = uniform(45, 0.1, 1) if weighted else None
    for ignore_index in (-100, 7):
        check_forward(x, target, weight, reduction, ignore_index, smoothing)
        check_backward(x, target, weight, reduction, ignore_index, smoothing)


@each_dtype(dtypes=[torch.float32, torch.bfloat16])
def test_awkward_sizes(dtype):
    for classes in [*AWKWARD_SIZES, 50257]:
        x, target = normal((3, classes), dtype, std=3), torch.tensor([classes - 1, -100, classes // 2])
        check_forward(x, target, None, "none", -100, 0.1)
        check_backward(x, target)


def test_streamed_results_equal_those_of_single_rows():
    x, target = normal((29, 151937)), torch.randint(151937, (29,))
    target[3] = -100

    def results(rows):
        logits = leaf(x[rows])
        loss, log_prob, *_ = torch_npu.npu_cross_entropy_loss(logits, target[rows].npu(), reduction="none")
        return loss, log_prob, *torch.autograd.grad(loss.sum(), logits)

    with threads(3):
        whole = results(slice(None))
    for row in (0, 3, 13, 28):
        for actual, expected in zip(whole, results([row]), strict=True):
            assert_identical(actual[[row]], expected)


@each_layout
def test_strided_logits_and_int32_targets(layout):
    x, target = arrange(normal((4, 37)), layout), torch.tensor([5, 0, 36, 1])
    actual = torch_npu.npu_cross_entropy_loss(x, target.int().npu().repeat_interleave(2)[::2])
    for strided, dense in zip(actual, torch_npu.npu_cross_entropy_loss(x.contiguous(), target.npu()), strict=True):
        assert_identical(strided, dense)


def test_extreme_logits():
    inf, nan = math.inf, math.nan
    x = torch.tensor([[1e30, -1e30, 0], [-inf, 0, 1], [-inf, 0, 1], [-inf] * 3, [inf, 0, 1], [0, nan, 1], [-500, 0, 9]])
    check_forward(x, torch.tensor([0, 1, 0, 0, 1, 2, 0]), None, "none")


@each_dtype()
def test_ignored_rows_may_hold_anything(dtype):
    x = leaf(torch.tensor([[1, 2], [math.nan, math.inf]], dtype=dtype))
    loss = torch_npu.npu_cross_entropy_loss(x, torch.tensor([1, -100]).npu(), label_smoothing=0.5)[0]
    loss.backward()
    assert loss.isfinite().all()
    assert x.grad[1].eq(0).all()


@pytest.mark.parametrize("rows", [0, 2])
def test_the_mean_of_no_rows_is_nan_with_a_zero_gradient(rows):
    x, target = leaf(normal((rows, 5))), torch.full((rows,), -100).npu()
    loss = torch_npu.npu_cross_entropy_loss(x, target)[0]
    loss.backward()
    assert loss.isnan().all()
    assert x.grad.eq(0).all()
    assert torch_npu.npu_cross_entropy_loss(x, target, reduction=" Sum ")[0].item() == 0


def test_backward_does_not_need_the_logits():
    x = leaf(normal((3, 5)))
    logits = x * 2
    loss = torch_npu.npu_cross_entropy_loss(logits, torch.tensor([0, 1, 2]).npu())[0]
    storage = weakref.ref(logits.untyped_storage())
    del logits
    assert storage() is None
    with pytest.raises(NotImplementedError, match="higher derivatives"):
        torch.autograd.grad(loss, x, create_graph=True)
    loss.backward()


def test_z_loss():
    args = to_device([normal((3, 5)), torch.tensor([0, 1, 2])])
    assert torch_npu.npu_cross_entropy_loss(*args, reduction="none", return_zloss=True)[2].tolist() == [0, 0, 0]
    with pytest.raises(NotImplementedError, match="lse_square_scale_for_zloss"):
        torch_npu.npu_cross_entropy_loss(*args, lse_square_scale_for_zloss=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": torch.ones(3, 5, dtype=torch.int32)}, "input to be float16"),
        ({"input": torch.ones(3, 5, 1)}, r"\[rows, classes\]"),
        ({"input": torch.ones(3, 0)}, "at least one class"),
        ({"target": torch.ones(3)}, "int32 or int64"),
        ({"target": torch.ones(4, dtype=torch.int64)}, "target to have shape"),
        ({"weight": torch.ones(4)}, "weight to have shape"),
        ({"reduction": "average"}, "one of none, mean, sum"),
        ({"reduction": " "}, "one of none, mean, sum"),
        ({"label_smoothing": math.nan}, "label_smoothing"),
    ],
)
def test_bad_arguments(change, message):
    args = {"input": torch.ones(3, 5), "target": torch.tensor([0, 1, 2])} | change
    with rejected_by(f"npu_cross_entropy_loss: .*{message}"):
        torch_npu.npu_cross_entropy_loss(**{name: to_device(value) for name, value in args.items()})


def test_a_gradient_of_the_wrong_shape():
    with rejected_by("npu_cross_entropy_loss_backward: expected grad_loss to have shape"):
        run(torch_npu.npu_cross_entropy_loss_backward, torch.ones(3), torch.ones(3, 5), torch.tensor([0, 1, 2]))


def test_fuzzed_targets():
    draw = random.Random(0)
    x = normal((3, 9))
    for _ in range(100):
        classes = draw.choices([*range(-1, 10), -100, 2**32, -(2**63), 2**63 - 1], k=3)
        target = torch.tensor(classes)
        if all(0 <= number < 9 or number == -100 for number in classes):
            check_forward(x, target, None, "sum")
            continue
        with pytest.raises(IndexError, match="each target"):
            run(torch_npu.npu_cross_entropy_loss, x, target)
        with pytest.raises(IndexError, match="each target"):
            run(torch_npu.npu_cross_entropy_loss_backward, torch.tensor(1.0), x, target)
