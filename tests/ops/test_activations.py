import math
from functools import partial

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

FORMULAS = {
    "none": lambda x: x * (-x / math.sqrt(2)).erfc() / 2,
    "tanh": lambda x: x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()) / 2,
    "fast": lambda x: x * (1.702 * x).sigmoid(),
}
GELUS = {
    "none": (torch_npu.npu_gelu, torch_npu.npu_gelu_backward),
    "tanh": tuple(partial(op, approximate=" Tanh") for op in (torch_npu.npu_gelu, torch_npu.npu_gelu_backward)),
    "fast": (torch_npu.npu_fast_gelu, torch_npu.npu_fast_gelu_backward),
}
each_form = pytest.mark.parametrize("form", GELUS)


def with_gradient(formula, x, dy):
    x = wide(x).requires_grad_()
    y = formula(x)
    return y.detach(), *torch.autograd.grad(y, x, wide(dy))


def check_gelu(form, x, dy):
    forward, backward = GELUS[form]
    y, dx = with_gradient(FORMULAS[form], x, dy)
    assert_rounded(run(forward, x), y, x.dtype, magnitude=wide(x).abs())
    # The slope is a sum of terms of about 1, which cancel. In fp64, PyTorch's 1 - tanh^2 loses a few more bits.
    assert_rounded(run(backward, dy, x), dx, x.dtype, magnitude=wide(dy).abs(), ulps=32 if x.itemsize == 8 else 4)


@each_dtype()
@each_form
def test_gelu_over_its_range_and_awkward_sizes(form, dtype):
    sweep = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-6e4, -200, -1e-30, 0, 1e-30, 200, 6e4, math.nan])])
    for x in [sweep.to(dtype), *(normal(shape, dtype, std=3) for shape in [(), (0, 3), *AWKWARD_SIZES])]:
        check_gelu(form, x, normal(x.shape, dtype))


@each_form
def test_gelu_keeps_its_relative_accuracy_in_the_tail(form):
    x = torch.linspace(-8, -2, 301)
    u = {"fast": 1.702 * wide(x), "tanh": math.sqrt(8 / math.pi) * (wide(x) + 0.044715 * wide(x) ** 3)}
    exact = wide(x) * u[form].sigmoid() if form in u else FORMULAS[form](wide(x))
    # An exponent of up to 50 is itself rounded.
    assert_rounded(run(GELUS[form][0], x), exact, torch.float32, ulps=100)


@each_form
@each_layout
def test_gelu_layouts(layout, form):
    check_gelu(form, arrange(normal((2, 3, 19)), layout), arrange(normal((2, 3, 19)), layout))


def test_gelu_backward_broadcasts_and_promotes():
    dy, x = normal((3, 1), torch.float32), normal(5, torch.float16)
    _, dx = with_gradient(FORMULAS["none"], x.expand(3, 5), dy.expand(3, 5))
    assert_rounded(run(torch_npu.npu_gelu_backward, dy, x), dx, torch.float32, magnitude=wide(dy).abs())


@pytest.mark.parametrize(
    "operator",
    [*(forward for forward, _ in GELUS.values()), torch_npu.fast_gelu, partial(torch_npu.npu_swiglu, dim=0)],
)
def test_first_and_second_derivatives_match_finite_differences(operator):
    x = leaf(normal((2, 3), torch.float64))
    assert torch.autograd.gradcheck(operator, x)
    assert torch.autograd.gradgradcheck(operator, x)


def test_fast_gelu_has_two_names():
    x = normal(9)
    assert_identical(run(torch_npu.fast_gelu, x), run(torch_npu.npu_fast_gelu, x))


def check_swiglu(x, dim=-1):
    def formula(x):
        gate, value = x.tensor_split(2, dim)
        return gate * gate.sigmoid() * value

    gate, value = wide(x).tensor_split(2, dim)
    dy = normal(gate.shape, x.dtype)
    y, dx = with_gradient(formula, x, dy)
    assert_rounded(run(torch_npu.npu_swiglu, x, dim), y, x.dtype)
    terms = torch.cat([value * gate.sigmoid() * (1 + gate.abs()), gate * gate.sigmoid()], dim)
    magnitude = (terms * torch.cat([wide(dy)] * 2, dim)).abs()
    assert_rounded(run(torch_npu.npu_swiglu_backward, dy, x, dim), dx, x.dtype, magnitude=magnitude)


@each_dtype()
def test_swiglu_widths_around_vector_widths(dtype):
    for width in AWKWARD_SIZES:
        check_swiglu(normal((3, 2 * width), dtype, std=4))


@each_dtype()
@pytest.mark.parametrize(
    ("shape", "dim"), [((2, 6, 5), 1), ((4, 3), -2), ((2, 40_001), 0), ((131, 1002), 1), ((0, 4), 1), ((3, 0), -1)]
)
def test_swiglu_along_any_dimension(shape, dim, dtype):
    with threads(3):
        check_swiglu(normal(shape, dtype), dim)


@each_dtype()
def test_swiglu_saturates(dtype):
    gate = torch.tensor([-6e4, -800, -60, 60, 100, 6e4, math.nan])
    check_swiglu(torch.cat([gate, torch.full_like(gate, 0.125)]).to(dtype))


@each_layout
def test_swiglu_layouts(layout):
    check_swiglu(arrange(normal((2, 3, 38)), layout))


@each_dtype()
def test_swiglu_of_misaligned_operands(dtype):
    x, dy = normal((3, 64), dtype), normal((3, 32), dtype)
    check_swiglu(arrange(x, "offset"))
    expected = wide(run(torch_npu.npu_swiglu_backward, dy, x))
    assert_rounded(run(torch_npu.npu_swiglu_backward, arrange(dy, "offset"), x), expected, dtype)


@each_dtype()
@pytest.mark.parametrize("form", ["none", "tanh"])
def test_gelu_mul_activates_the_left_half(form, dtype):
    x = normal((3, 2, 74), dtype, std=2)
    gate, value = wide(x).chunk(2, -1)
    y = run(partial(torch_npu.npu_gelu_mul, approximate=form), x)
    assert_rounded(y, FORMULAS[form](gate) * value, dtype, magnitude=(gate * value).abs())


def check_clipped(x, *, counts=None, **keywords):
    settings = {"dim": -1, "alpha": 1.702, "limit": 7.0, "bias": 1.0, "interleaved": True} | keywords
    dim, alpha, limit, bias, interleaved = settings.values()
    rows = wide(x).reshape(math.prod(x.shape[:dim]), math.prod(x.shape[dim:]))
    gate, value = (rows[:, ::2], rows[:, 1::2]) if interleaved else rows.tensor_split(2, 1)
    gate, value = gate.clamp(max=limit), value.clamp(-limit, limit)
    exact, magnitude = gate * (alpha * gate).sigmoid() * (value + bias), gate.abs() * (value.abs() + abs(bias))
    if counts is not None:
        keywords["group_index"] = torch.tensor(counts, dtype=torch.int64).npu()
        exact[min(sum(counts), len(exact)) :] = 0
    y = run(partial(torch_npu.npu_clipped_swiglu, **keywords), x)
    shape = x.tensor_split(2, dim)[0].shape
    assert_rounded(y, exact.view(shape), x.dtype, magnitude=magnitude.view(shape))


@each_dtype()
@pytest.mark.parametrize("interleaved", [True, False])
def test_clipped_swiglu(interleaved, dtype):
    for width in [0, *AWKWARD_SIZES, 20_001]:
        check_clipped(normal((3, 2 * width), dtype, std=6), interleaved=interleaved)
    x = normal((2, 3, 4, 5), dtype, std=2)
    x[0, 0, 0, 0] = x[1, 1, 3, 0] = math.nan
    check_clipped(arrange(x, "reversed_dims"), dim=2, alpha=0.75, limit=1.5, bias=-0.25, interleaved=interleaved)


@each_dtype()
@pytest.mark.parametrize("counts", [[], [0, 0], [2, 0, 3], [6], [4, 4], [2**63 - 1] * 3])
def test_clipped_swiglu_computes_only_the_counted_rows(counts, dtype):
    check_clipped(normal((2, 3, 38), dtype), counts=counts)


X = torch.ones(2, 4)


@pytest.mark.parametrize(
    ("name", "args", "keywords"),
    [
        ("npu_gelu", [X.int()], {}),
        ("npu_gelu", [X], {"approximate": "erf"}),
        ("npu_gelu_backward", [torch.ones(3), X], {}),
        ("npu_gelu_backward", [X.int(), X], {}),
        ("npu_fast_gelu", [X.long()], {}),
        ("npu_fast_gelu_backward", [X[:1], X], {}),
        ("npu_swiglu", [X[:, :3]], {}),
        ("npu_swiglu", [X[0, 0]], {}),
        ("npu_swiglu", [X, 2], {}),
        ("npu_swiglu", [X.int()], {}),
        ("npu_swiglu_backward", [X, X], {}),
        ("npu_swiglu_backward", [X[:, :2].half(), X], {}),
        ("npu_gelu_mul", [X[:, :3]], {}),
        ("npu_gelu_mul", [X], {"approximate": "erf"}),
        ("npu_clipped_swiglu", [X], {"dim": -3}),
        ("npu_clipped_swiglu", [X], {"limit": -1.0}),
        ("npu_clipped_swiglu", [X], {"group_index": torch.tensor([3, -1])}),
        ("npu_clipped_swiglu", [X], {"group_index": torch.tensor([1.0])}),
        ("npu_clipped_swiglu", [X], {"group_index": torch.tensor([[1]])}),
    ],
)
def test_bad_arguments_are_rejected(name, args, keywords):
    keywords = {key: value.npu() if torch.is_tensor(value) else value for key, value in keywords.items()}
    with rejected_by(f"{name}: "):
        run(partial(getattr(torch_npu, name), **keywords), *args)
