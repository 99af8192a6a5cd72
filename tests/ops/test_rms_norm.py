import math
import random

import pytest
import torch
from op_checks import (
    AWKWARD_SIZES,
    FLOAT_TYPES,
    HALF_TYPES,
    LAYOUTS,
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

EPSILON = 1e-6


def normalised_dims(gamma):
    return tuple(range(-gamma.dim(), 0))


def reference(x, gamma, epsilon=EPSILON):
    rstd = (x.square().mean(normalised_dims(gamma), keepdim=True) + epsilon) ** -0.5
    return x * rstd * gamma, rstd


def reference_backward(dy, x, gamma, rstd):
    """Gives dx and dgamma, each with the summed size of its terms."""
    g, dims = dy * gamma, normalised_dims(gamma)
    dx = g * rstd - x * rstd**3 * (g * x).mean(dims, keepdim=True)
    dx_terms = g.abs() * rstd + x.abs() * rstd**3 * (g * x).abs().mean(dims, keepdim=True)
    products = (dy * x * rstd).reshape(rstd.numel(), *gamma.shape)
    return (dx, dx_terms), (products.sum(0), products.abs().sum(0))


def check(x, gamma, dy=None, epsilon=EPSILON):
    dy = normal(x.shape, x.dtype) if dy is None else dy
    statistics = accumulation_type(x.dtype)
    exact_y, exact_rstd = reference(wide(x), wide(gamma), epsilon)
    y, rstd = run(torch_npu.npu_rms_norm, x, gamma, epsilon)
    assert_rounded(y, exact_y, x.dtype, ulps=8)
    assert_rounded(rstd, exact_rstd, statistics, ulps=8)

    (exact_dx, dx_terms), (exact_dgamma, dgamma_terms) = reference_backward(*map(wide, (dy, x, gamma, rstd)))
    dx, dgamma = run(torch_npu.npu_rms_norm_backward, dy, x, gamma, rstd)
    assert_rounded(dx, exact_dx, x.dtype, magnitude=dx_terms, ulps=8)
    assert_rounded(dgamma, exact_dgamma, statistics, magnitude=dgamma_terms, ulps=8)


def output(x, gamma):
    return torch_npu.npu_rms_norm(x, gamma)[0]


def test_worked_example():
    y, rstd = run(torch_npu.npu_rms_norm, torch.tensor([[1.0, -1.0, 3.0, 1.0]]), torch.tensor([2.0, 4, 6, 8]), 1.0)
    assert (y.tolist(), rstd.tolist()) == ([[1, -2, 9, 4]], [[0.5]])


@each_dtype()
def test_widths_around_vector_widths(dtype):
    for width in AWKWARD_SIZES:
        check(normal((5, width), dtype), normal(width, dtype))


@each_dtype()
@each_dtype("gamma_dtype")
def test_mixed_dtypes(dtype, gamma_dtype):
    check(normal((3, 4, 77), dtype), normal(77, gamma_dtype))


@each_dtype()
@pytest.mark.parametrize("gamma_rank", [1, 2, 3, 4])
def test_gamma_selects_the_reduced_dims(gamma_rank, dtype):
    shape = (2, 3, 5, 7)
    check(normal(shape, dtype), normal(shape[-gamma_rank:], dtype))


@each_dtype()
@each_shape([(131, 1001), (20_011, 5), (2, 65_537)])
def test_work_split_between_threads(shape, dtype):
    with threads(3):
        check(normal(shape, dtype, mean=0.5), normal(shape[-1], dtype), normal(shape, dtype, mean=0.5))


@each_dtype(dtypes=[torch.float32, torch.bfloat16])
@each_shape([*PACKED_SHAPES, (1100, 16)])
def test_rows_of_whole_packs(shape, dtype):
    for gamma_dtype in {dtype, torch.float32}:
        check(normal(shape, dtype), normal(shape[-1], gamma_dtype))


@each_dtype()
def test_misaligned_operands(dtype):
    for operands in each_misaligned(normal((3, 64), dtype), normal(64, dtype), normal((3, 64), dtype)):
        check(*operands)


def test_a_gamma_without_dimensions_may_be_on_the_host():
    x, gamma = normal((2, 3)), torch.tensor(2.0)
    assert_rounded(output(x.npu(), gamma).cpu(), 2 * wide(x) / (wide(x).square() + EPSILON).sqrt(), x.dtype)


@each_dtype()
@pytest.mark.parametrize("epsilon", [0.0, 1e-6, 1e-2, 10.0])
def test_epsilon(epsilon, dtype):
    check(normal((4, 33), dtype, std=1e-2), normal(33, dtype), epsilon=epsilon)


def test_default_epsilon_decides_an_all_zero_row():
    y, rstd = run(torch_npu.npu_rms_norm, torch.zeros(2, 9), normal(9))
    assert_identical(y, torch.zeros(2, 9))
    assert_rounded(rstd, torch.full((2, 1), 1000.0, dtype=torch.float64), torch.float32)


@each_dtype(dtypes=HALF_TYPES)
@pytest.mark.parametrize("std", [1e-4, 1e4])
def test_squares_outside_the_fp16_range(std, dtype):
    check(normal((3, 70), dtype, std=std), normal(70, dtype), epsilon=0.0)


@each_dtype()
@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
def test_non_finite_value_stays_in_its_row(value, dtype):
    x = normal((5, 37), dtype)
    x[1, 2] = x[3, 36] = value
    check(x, normal(37, dtype))


@each_dtype()
@each_shape([(0, 8), (2, 0, 8), (3, 0)])
def test_empty_tensors(shape, dtype):
    x, gamma = normal(shape, dtype), normal(shape[-1], dtype)
    y, rstd = run(torch_npu.npu_rms_norm, x, gamma)
    dx, dgamma = run(torch_npu.npu_rms_norm_backward, x, x, gamma, rstd)
    assert_identical(y, x)
    assert_identical(dx, x)
    assert rstd.shape == (*shape[:-1], 1)
    assert_identical(dgamma, torch.zeros(shape[-1], dtype=accumulation_type(dtype)))


@each_dtype()
@each_layout
def test_layouts(layout, dtype):
    x, gamma, dy = normal((2, 3, 5, 19), dtype), normal((5, 19), dtype), normal((2, 3, 5, 19), dtype)
    check(arrange(x, layout), gamma, dy)
    check(x, arrange(gamma, layout), arrange(dy, layout))


def test_backward_takes_a_strided_rstd():
    x, gamma, dy = normal((6, 19)), normal(19), normal((6, 19))
    _, rstd = run(torch_npu.npu_rms_norm, x, gamma)
    strided = run(torch_npu.npu_rms_norm_backward, dy, x, gamma, arrange(rstd, "stepped"))
    for actual, expected in zip(strided, run(torch_npu.npu_rms_norm_backward, dy, x, gamma, rstd), strict=True):
        assert_identical(actual, expected)


@pytest.mark.parametrize("seed", range(20))
def test_random_shapes_and_layouts(seed):
    rng = random.Random(seed)
    shape = [*(rng.randint(1, 6) for _ in range(rng.randint(0, 3))), rng.randint(1, 150)]
    dtype = rng.choice(FLOAT_TYPES)
    x = normal(shape, dtype, std=rng.choice([0.01, 1, 100]))
    gamma = normal(shape[-rng.randint(1, len(shape)) :], rng.choice(FLOAT_TYPES))
    check(*(arrange(tensor, rng.choice(LAYOUTS)) for tensor in (x, gamma, normal(shape, dtype))))


@each_dtype()
@each_dtype("gamma_dtype")
def test_autograd(dtype, gamma_dtype):
    x, gamma, dy = leaf(normal((3, 4, 21), dtype)), leaf(normal((4, 21), gamma_dtype)), normal((3, 4, 21), dtype)
    y, rstd = torch_npu.npu_rms_norm(x, gamma)
    assert not rstd.requires_grad
    y.backward(dy.npu())

    exact_inputs = [wide(tensor).requires_grad_() for tensor in (x, gamma)]
    exact_dx, exact_dgamma = torch.autograd.grad(reference(*exact_inputs)[0], exact_inputs, wide(dy))
    (_, dx_terms), (_, dgamma_terms) = reference_backward(*map(wide, (dy, x, gamma, rstd)))
    working = accumulation_type(dtype)
    assert_rounded(x.grad, exact_dx, dtype, magnitude=dx_terms, ulps=8)
    assert_rounded(gamma.grad, exact_dgamma, gamma_dtype, magnitude=dgamma_terms, ulps=8, computed_in=working)


@pytest.mark.parametrize(("for_x", "for_gamma"), [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize("gamma_rank", [1, 2])
def test_first_and_second_derivatives_match_finite_differences(gamma_rank, for_x, for_gamma):
    shape = (2, 2, 3)
    x = normal(shape, torch.float64).npu().requires_grad_(for_x)
    gamma = normal(shape[-gamma_rank:], torch.float64).npu().requires_grad_(for_gamma)
    assert torch.autograd.gradcheck(output, (x, gamma))
    assert torch.autograd.gradgradcheck(output, (x, gamma))


def test_gradient_penalty_in_fp32():
    def penalty_gradients(function, x, gamma):
        (dx,) = torch.autograd.grad(function(x, gamma).square().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), (x, gamma))

    x, gamma = normal((4, 19)), normal(19)
    actual = penalty_gradients(output, leaf(x), leaf(gamma))
    exact = penalty_gradients(lambda *args: reference(*args)[0], wide(x).requires_grad_(), wide(gamma).requires_grad_())
    for got, expected in zip(actual, exact, strict=True):
        assert_rounded(got, expected, torch.float32, magnitude=expected.abs().max(), ulps=16)


def test_gamma_with_more_dims_than_x_is_rejected():
    with pytest.raises(RuntimeError, match="gamma shape should not be bigger"):
        run(torch_npu.npu_rms_norm, torch.ones(4), torch.ones(1, 4))


BAD_OPERANDS = {
    "gamma_width": {"gamma": torch.ones(5)},
    "gamma_would_broadcast": {"gamma": torch.ones(1)},
    "gamma_transposed": {"gamma": torch.ones(4, 3)},
    "gamma_rank": {"gamma": torch.ones(1, 2, 3, 4)},
    "integer_gamma": {"gamma": torch.ones(4, dtype=torch.int32)},
    "integer_x": {"x": torch.ones(2, 3, 4, dtype=torch.int32)},
    "complex_x": {"x": torch.ones(2, 3, 4, dtype=torch.complex64)},
    "scalar_x": {"x": torch.tensor(1.0)},
}
BAD_BACKWARD_OPERANDS = BAD_OPERANDS | {
    "dy_shape": {"dy": torch.ones(3, 2, 4)},
    "dy_would_broadcast": {"dy": torch.ones(1, 3, 4)},
    "dy_dtype": {"dy": torch.ones(2, 3, 4, dtype=torch.float16)},
    "rstd_too_short": {"rstd": torch.ones(2, 2, 1)},
    "rstd_too_long": {"rstd": torch.ones(2, 3, 4)},
    "integer_rstd": {"rstd": torch.ones(2, 3, 1, dtype=torch.int32)},
}
GOOD_OPERANDS = {
    "dy": torch.ones(2, 3, 4),
    "x": torch.ones(2, 3, 4),
    "gamma": torch.ones(4),
    "rstd": torch.ones(2, 3, 1),
}


@pytest.mark.parametrize("case", BAD_OPERANDS)
def test_forward_rejects(case):
    operands = GOOD_OPERANDS | BAD_OPERANDS[case]
    with rejected_by("npu_rms_norm"):
        run(torch_npu.npu_rms_norm, operands["x"], operands["gamma"])


@pytest.mark.parametrize("case", BAD_BACKWARD_OPERANDS)
def test_backward_rejects(case):
    with rejected_by("npu_rms_norm_backward"):
        run(torch_npu.npu_rms_norm_backward, *(GOOD_OPERANDS | BAD_BACKWARD_OPERANDS[case]).values())
