import math

import pytest
import torch
from op_checks import (
    arrange,
    assert_identical,
    assert_rounded,
    each_dtype,
    each_layout,
    leaf,
    normal,
    rejected_by,
    run,
    wide,
)

import torch_npu

each_form = pytest.mark.parametrize(("approximate", "left"), [(0, False), (1, False), (0, True), (1, True)])


def halves(x, dim, left):
    first, second = x.tensor_split(2, dim)
    return (second, first) if left else (first, second)


def reference(x, dim, approximate, left):
    value, gate = halves(x, dim, left)
    curve = (math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)).tanh() if approximate else (gate / 2**0.5).erf()
    gelu = gate * (1 + curve) / 2
    return value * gelu, gelu


@each_dtype()
@each_form
@pytest.mark.parametrize(("shape", "dim"), [((3, 74), -1), ((2, 6, 5), 1), ((2,), 0), ((0, 4), 1), ((3, 0), -1)])
def test_matches_the_formula(shape, dim, approximate, left, dtype):
    x = normal(shape, dtype, std=2)
    exact_x = wide(x).requires_grad_()
    exact_y, exact_gelu = reference(exact_x, dim, approximate, left)
    value, gate = halves(wide(x), dim, left)
    y, gelu = run(torch_npu.npu_geglu, x, dim, approximate, left)
    assert_rounded(y, exact_y, dtype, magnitude=(value * gate).abs())
    assert_rounded(gelu, exact_gelu, dtype, magnitude=gate.abs())

    dy, on_device = normal(y.shape, dtype), leaf(x)
    torch_npu.npu_geglu(on_device, dim, approximate, left)[0].backward(dy.npu())
    exact_y.backward(wide(dy))
    # The saved gelu is already rounded.
    eps = torch.finfo(dtype).eps
    torch.testing.assert_close(wide(on_device.grad), exact_x.grad, rtol=2 * eps, atol=50 * min(eps, 2**-23))
    assert_identical(on_device.grad, run(torch_npu.npu_geglu_grad, dy, x, gelu, dim, approximate, left))


def test_defaults_gate_the_right_half_with_tanh_on_cpu_tensors_too():
    x = normal((3, 8), torch.float64).requires_grad_()
    y, gelu = torch_npu.npu_geglu(x)
    torch.testing.assert_close((y, gelu), reference(x, -1, 1, False))
    assert y.requires_grad and not gelu.requires_grad


@each_form
def test_second_derivatives(approximate, left):
    x = leaf(normal((2, 4), torch.float64))
    assert torch.autograd.gradgradcheck(lambda x: torch_npu.npu_geglu(x, -1, approximate, left)[0], x)


@each_layout
def test_strided_input(layout):
    x = arrange(normal((2, 3, 38)), layout)
    torch.testing.assert_close(torch_npu.npu_geglu(x), torch_npu.npu_geglu(x.contiguous()))


@pytest.mark.parametrize(
    "args",
    [(torch.ones(2, 3),), (torch.ones(()),), (torch.ones(2), 1), (torch.ones(2), 0, 2), (torch.ones(2).int(),)],
    ids=["odd", "scalar", "dim", "approximate", "integer"],
)
def test_rejects_bad_arguments(args):
    with rejected_by("npu_geglu: expected"):
        run(torch_npu.npu_geglu, *args)


@pytest.mark.parametrize(("dy", "gelu"), [(torch.ones(3), torch.ones(2)), (torch.ones(2), torch.ones(4))])
def test_gradient_rejects_mismatched_shapes(dy, gelu):
    with rejected_by("npu_geglu_grad: expected"):
        run(torch_npu.npu_geglu_grad, dy, torch.ones(4), gelu)
