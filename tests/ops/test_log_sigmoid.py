import math
import random

import pytest
import torch
import torch.nn.functional as F
from op_checks import (
    AWKWARD_SIZES,
    HALF_TYPES,
    LAYOUTS,
    arrange,
    assert_identical,
    assert_rounded,
    assert_writes_out,
    each_dtype,
    each_layout,
    each_shape,
    leaf,
    normal,
    rejected_by,
    run,
    threads,
    wide,
)

aten = torch.ops.aten


def reference(x):
    return x.clamp(max=0) - torch.log1p(torch.exp(-x.abs()))


def reference_slope(x):
    return 1 / (1 + x.exp())


def backward(dy, x):
    return aten.log_sigmoid_backward(dy, x, x.new_empty(0))


def check(x, dy):
    assert_rounded(run(F.logsigmoid, x), reference(wide(x)), x.dtype)
    assert_rounded(run(backward, dy, x), wide(dy) * reference_slope(wide(x)), x.dtype)


@each_dtype()
def test_sizes_around_vector_widths(dtype):
    for size in AWKWARD_SIZES:
        check(normal(size, dtype, std=4), normal(size, dtype))


@each_dtype()
@each_shape([(), (0,), (3, 0, 2), (2, 3, 4, 5, 3)])
def test_ranks_and_empty_tensors(shape, dtype):
    check(normal(shape, dtype, std=4), normal(shape, dtype))


@each_dtype()
def test_work_split_between_threads(dtype):
    with threads(3):
        check(normal(200_003, dtype, std=4), normal(200_003, dtype))


@each_dtype(dtypes=HALF_TYPES)
def test_every_half_precision_value(dtype):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    check(x, torch.ones_like(x))


@each_dtype(dtypes=[torch.float32, torch.float64])
def test_relative_accuracy_at_every_magnitude(dtype):
    limits = torch.finfo(dtype)
    # The linear part runs past the point where exp(-x) underflows.
    linear = torch.linspace(0, -1.25 * math.log(limits.tiny), 20_001, dtype=dtype)
    x = torch.cat([linear, torch.logspace(-37, 38, 2001, dtype=dtype), torch.tensor([limits.max], dtype=dtype)])
    x = torch.cat([x, -x])
    check(x, torch.ones_like(x))


@each_dtype()
def test_limits_at_infinity_and_nan(dtype):
    # Repeated so that the values reach the vector body as well as the tail.
    def repeated(*values):
        return torch.tensor(values, dtype=dtype).repeat(23)

    x = repeated(math.inf, -math.inf, math.nan)
    assert_identical(run(F.logsigmoid, x), repeated(0, -math.inf, math.nan))
    assert_identical(run(backward, torch.full_like(x, 3), x), repeated(0, 3, math.nan))


@each_dtype()
def test_non_finite_gradient_stays_in_its_element(dtype):
    dy = normal(70, dtype)
    dy[[3, 20, 69]] = torch.tensor([math.inf, math.nan, -math.inf], dtype=dtype)
    check(normal(70, dtype), dy)


@each_dtype()
@each_layout
def test_layouts(layout, dtype):
    x, dy = normal((2, 5, 3, 7), dtype, std=4), normal((2, 5, 3, 7), dtype)
    check(arrange(x, layout), dy)
    check(x, arrange(dy, layout))
    check(arrange(x, layout), arrange(dy, layout))


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_and_layouts(seed):
    rng = random.Random(seed)
    shape = [rng.randint(1, 9) for _ in range(rng.randint(1, 5))]
    dtype = rng.choice([torch.float32, *HALF_TYPES])
    x, dy = normal(shape, dtype, std=rng.choice([0.01, 1, 15])), normal(shape, dtype)
    check(arrange(x, rng.choice(LAYOUTS)), arrange(dy, rng.choice(LAYOUTS)))


@each_dtype()
def test_buffer_is_empty(dtype):
    _, buffer = run(aten.log_sigmoid_forward, normal((3, 4), dtype))
    assert (buffer.shape, buffer.dtype) == ((0,), dtype)


def test_backward_ignores_the_buffer():
    x, dy = normal(37), normal(37)
    assert_identical(run(aten.log_sigmoid_backward, dy, x, torch.full_like(x, math.nan)), run(backward, dy, x))


@each_dtype()
def test_autograd(dtype):
    x, dy = leaf(normal((5, 13), dtype, std=4)), normal((5, 13), dtype)
    torch.nn.LogSigmoid()(x).backward(dy.npu())
    assert_rounded(x.grad, wide(dy) * reference_slope(wide(x)), dtype)


def test_first_and_second_derivatives_match_finite_differences():
    x = leaf(normal(9, torch.float64, std=2))
    assert torch.autograd.gradcheck(F.logsigmoid, x)
    assert torch.autograd.gradgradcheck(F.logsigmoid, x)


@each_dtype()
def test_out_variants(dtype):
    x, dy = normal((3, 11), dtype).npu(), normal((3, 11), dtype).npu()
    buffer = x.new_empty(0)
    y = F.logsigmoid(x)
    assert_writes_out(lambda out: aten.log_sigmoid.out(x, out=out), y)
    assert_writes_out(lambda out: aten.log_sigmoid_forward.output(x, output=out, buffer=buffer)[0], y)
    assert buffer.shape == (0,)
    assert_writes_out(lambda out: aten.log_sigmoid_backward.grad_input(dy, x, buffer, grad_input=out), backward(dy, x))


def test_out_may_be_the_input():
    x = normal(70).npu()
    expected = F.logsigmoid(x)
    aten.log_sigmoid.out(x, out=x)
    assert_identical(x, expected)


@each_dtype(dtypes=[torch.int64, torch.uint8, torch.bool, torch.complex64])
def test_rejects_other_dtypes(dtype):
    x = torch.ones(4, dtype=dtype)
    with rejected_by("log_sigmoid"):
        run(F.logsigmoid, x)
    with rejected_by("log_sigmoid_backward"):
        run(backward, x, x)


@pytest.mark.parametrize("dy", [torch.ones(5), torch.ones(4, dtype=torch.int32)], ids=["shape", "dtype"])
def test_backward_rejects_a_mismatched_gradient(dy):
    with rejected_by("log_sigmoid_backward"):
        run(backward, dy, torch.ones(4))
