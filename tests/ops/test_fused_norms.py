import math

import pytest
import torch
from op_checks import (
    AWKWARD_SIZES,
    HALF_TYPES,
    PACKED_SHAPES,
    accumulation_type,
    arrange,
    assert_identical,
    assert_rounded,
    each_dtype,
    each_layout,
    each_misaligned,
    each_shape,
    leaf,
    normal,
    rejected_by,
    run,
    threads,
    wide,
)

import torch_npu


def row_mean(x, gamma):
    return x.mean(tuple(range(-gamma.dim(), 0)), keepdim=True)


def assert_rms_norm(y, rstd, x, scale, epsilon):
    exact_rstd = (row_mean(wide(x).square(), scale) + epsilon) ** -0.5
    assert_rounded(y, wide(x) * exact_rstd * scale, x.dtype, ulps=8)
    assert_rounded(rstd, exact_rstd, accumulation_type(x.dtype), ulps=8)


def check_rms_norms(x1, x2, gamma, epsilon):
    y, rstd, x = run(torch_npu.npu_add_rms_norm, x1, x2, gamma, epsilon)
    assert_identical(x, x1.cpu() + x2.cpu())
    assert_rms_norm(y, rstd, x, wide(gamma), epsilon)
    assert_rms_norm(*run(torch_npu.npu_gemma_rms_norm, x1, gamma, epsilon), x1, 1 + wide(gamma), epsilon)


def check_layer_norm(x1, x2, gamma, epsilon):
    dtype = torch.promote_types(x1.dtype, x2.dtype)
    working = accumulation_type(dtype)
    beta, dy, dsum = normal(gamma.shape, gamma.dtype), normal(x1.shape, dtype), normal(x1.shape, dtype)
    x, weight, bias = (tensor.requires_grad_() for tensor in (wide(x1) + wide(x2), wide(gamma), wide(beta)))
    mean = row_mean(x, gamma)
    rstd = (row_mean((x - mean).square(), gamma) + epsilon) ** -0.5
    y = (x - mean) * rstd * weight + bias
    dx, dgamma, dbeta = torch.autograd.grad([y, x], [x, weight, bias], [wide(dy), wide(dsum)])

    # The centred values cancel, and the other errors follow from theirs.
    spread = (x.abs() + row_mean(x.abs(), gamma)) * rstd
    growth = 1 + row_mean(spread, gamma)
    results = run(torch_npu.npu_add_layer_norm, x1, x2, gamma, beta, epsilon, True)
    shape = (*x.shape[: -gamma.dim()], 1)
    assert_rounded(results[0], y, dtype, magnitude=spread * growth * weight.abs() + bias.abs())
    assert_rounded(results[1], mean.view(shape), working, magnitude=row_mean(x.abs(), gamma).view(shape))
    assert_rounded(results[2], rstd.view(shape), working, magnitude=(rstd * growth).view(shape))
    assert_rounded(results[3], x, dtype)

    grads = run(torch_npu.npu_add_layer_norm_backward, dy, x1, x2, results[2], results[1], gamma, dsum)
    g = (wide(dy) * weight).abs()
    terms = (g + row_mean(g, gamma) + spread * row_mean(g * spread, gamma)) * rstd * growth + wide(dsum).abs()
    for actual, of in zip(grads, (x1, x2), strict=False):
        assert_rounded(actual, dx, of.dtype, magnitude=terms, computed_in=working)
    assert_rounded(grads[2], dgamma, working, magnitude=(wide(dy).abs() * spread * growth).sum_to_size(gamma.shape))
    assert_rounded(grads[3], dbeta, working, magnitude=wide(dy).abs().sum_to_size(gamma.shape))


def check(x1, x2, gamma, epsilon=1e-5):
    check_rms_norms(x1, x2, gamma, epsilon)
    check_layer_norm(x1, x2, gamma, epsilon)


@each_dtype(dtypes=[torch.float32, torch.float16])
@each_shape(PACKED_SHAPES)
def test_rms_norms_of_whole_packs(shape, dtype):
    check_rms_norms(normal(shape, dtype), normal(shape, dtype), normal(shape[-1], dtype), 1e-5)


def test_rms_norms_of_misaligned_operands():
    for operands in each_misaligned(*(normal(shape, torch.bfloat16) for shape in [(3, 64), (3, 64), 64])):
        check_rms_norms(*operands, 1e-5)


@each_dtype()
def test_widths_around_vector_widths(dtype):
    for width in AWKWARD_SIZES:
        check(normal((3, width), dtype), normal((3, width), dtype), normal(width, dtype))


@each_dtype()
@each_shape([(7,), (5, 7), (2, 5, 7)])
def test_float_gamma_selects_the_reduced_dims(shape, dtype):
    check(normal((2, 5, 7), dtype), normal((2, 5, 7), dtype), normal(shape), epsilon=0.25)


@each_dtype()
def test_work_split_between_threads(dtype):
    with threads(3):
        check(normal((131, 501), dtype, mean=2), normal((131, 501), dtype), normal(501, dtype))


@each_layout
def test_layouts(layout):
    check(*(arrange(normal(shape), layout) for shape in [(2, 3, 19), (2, 3, 19), (3, 19)]))


@each_dtype()
@each_shape([(0, 8), (2, 0, 8)])
def test_empty_tensors(shape, dtype):
    check(normal(shape, dtype), normal(shape, dtype), normal(8, dtype))


@each_dtype()
def test_nan_stays_in_its_row(dtype):
    x2 = normal((3, 37), dtype)
    x2[1, 36] = math.nan
    check(normal((3, 37), dtype), x2, normal(37, dtype))


@each_dtype(dtypes=HALF_TYPES)
def test_layer_norm_of_mixed_dtypes_is_float(dtype):
    check_layer_norm(normal((3, 37), dtype), normal((3, 37)), normal(37), 1e-5)
    check_layer_norm(normal((3, 37)), normal((3, 37), dtype), normal(37), 1e-5)


def test_layer_norm_variance_survives_a_large_mean():
    x = torch.tensor([[4097.0, 4095.0] * 20])
    y, mean, rstd, _ = run(torch_npu.npu_add_layer_norm, x, torch.zeros_like(x), torch.ones(40), torch.zeros(40), 0.0)
    assert (y.tolist(), mean.item(), rstd.item()) == ([[1, -1] * 20], 4096, 1)


@pytest.mark.parametrize("used", [slice(0, 1), slice(3, 4), slice(0, 4, 3)], ids=["y", "sum", "both"])
def test_layer_norm_derivatives_match_finite_differences(used):
    def function(*args):
        return torch_npu.npu_add_layer_norm(*args, additional_output=True)[used]

    inputs = [leaf(normal(shape, torch.float64)) for shape in [(2, 3), (2, 3), 3, 3]]
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@each_dtype()
def test_layer_norm_autograd_calls_its_backward_operator(dtype):
    x1, x2, gamma, beta = inputs = [leaf(normal(shape, dtype)) for shape in [(3, 37), (3, 37), 37, 37]]
    y, mean, rstd, _ = torch_npu.npu_add_layer_norm(x1, x2, gamma, beta)
    assert not mean.requires_grad and not rstd.requires_grad
    dy = normal(y.shape, dtype).npu()
    y.backward(dy)
    expected = torch_npu.npu_add_layer_norm_backward(dy, x1, x2, rstd, mean, gamma, torch.zeros_like(dy))
    for tensor, grad in zip(inputs, expected, strict=True):
        assert_identical(tensor.grad, grad.to(dtype))


def test_add_rms_norm_has_no_gradient():
    x = leaf(normal((2, 4)))
    with pytest.raises(RuntimeError, match="not implemented"):
        torch_npu.npu_add_rms_norm(x, x, x[0])[0].sum().backward()


X, GAMMA, ROWS = torch.ones(3, 4), torch.ones(4), torch.ones(3, 1)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("npu_add_rms_norm", [X, X[:1], GAMMA]),
        ("npu_add_rms_norm", [X, X.half(), GAMMA]),
        ("npu_add_rms_norm", [X, X, GAMMA[:3]]),
        ("npu_add_rms_norm", [X.int(), X.int(), GAMMA]),
        ("npu_gemma_rms_norm", [X, GAMMA[:1]]),
        ("npu_gemma_rms_norm", [X, GAMMA.int()]),
        ("npu_add_layer_norm", [X, X[:1], GAMMA, GAMMA]),
        ("npu_add_layer_norm", [X, X.int(), GAMMA, GAMMA]),
        ("npu_add_layer_norm", [X, X, X[None], X[None]]),
        ("npu_add_layer_norm", [X, X, GAMMA[:3], GAMMA[:3]]),
        ("npu_add_layer_norm", [X, X, GAMMA, GAMMA[:3]]),
        ("npu_add_layer_norm_backward", [X[:2], X, X, ROWS, ROWS, GAMMA, None]),
        ("npu_add_layer_norm_backward", [X, X, X, ROWS, ROWS, GAMMA, X[:2]]),
        ("npu_add_layer_norm_backward", [X, X, X, ROWS[:2], ROWS, GAMMA, None]),
        ("npu_add_layer_norm_backward", [X, X, X, ROWS, ROWS.int(), GAMMA, None]),
    ],
)
def test_bad_arguments_are_rejected(name, args):
    with rejected_by(f"{name}: expected"):
        run(getattr(torch_npu, name), *args)
