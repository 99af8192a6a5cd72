"""npu_apply_adam_w."""

import pytest
import torch
from op_checks import (
    AWKWARD_SIZES,
    HALF_TYPES,
    LAYOUTS,
    arrange,
    assert_identical,
    assert_rounded,
    each_dtype,
    leaf,
    normal,
    rejected_by,
    threads,
    to_device,
    uniform,
    wide,
)

import torch_npu

LR, DECAY, BETA1, BETA2, EPSILON = 0.05, 0.1, 0.9, 0.999, 1e-6


def step(number, grad, out, floor=None, maximize=False):
    powers = BETA1 ** (number - 1), BETA2 ** (number - 1)
    settings = LR, DECAY, BETA1, BETA2, EPSILON
    return torch_npu.npu_apply_adam_w(*powers, *settings, grad, floor, floor is not None, maximize, out=out)


def operands(shape, dtype, moment_dtype=None):
    """grad, var, m and v."""
    moment_dtype = moment_dtype or dtype
    return normal(shape, dtype), normal(shape, dtype), normal(shape, moment_dtype), uniform(shape, 0, 2, moment_dtype)


def check(tensors, floor=None, maximize=False):
    grad, var, m, v = (wide(tensor) for tensor in tensors)
    on_device = to_device([*tensors, floor])
    results = step(7, on_device[0], on_device[1:4], on_device[4], maximize)
    assert all(result is given for result, given in zip(results, on_device[1:4], strict=True))
    assert_identical(wide(on_device[0]), grad)

    m_scale = BETA1 * m.abs() + (1 - BETA1) * grad.abs()
    m = BETA1 * m + (1 - BETA1) * (-grad if maximize else grad)
    v = BETA2 * v + (1 - BETA2) * grad**2
    rate = LR / (1 - BETA1**7) / (((v if floor is None else v.maximum(wide(floor))) / (1 - BETA2**7)).sqrt() + EPSILON)
    assert_rounded(
        results[0], var * (1 - LR * DECAY) - rate * m, tensors[1].dtype, magnitude=var.abs() + rate * m_scale
    )
    assert_rounded(results[1], m, tensors[2].dtype, magnitude=m_scale)
    assert_rounded(results[2], v, tensors[3].dtype)
    if floor is not None:
        assert_identical(on_device[4], floor)


@each_dtype()
def test_awkward_sizes(dtype):
    for shape in [(), (0, 3), *AWKWARD_SIZES, 1023, 1025]:
        check(operands(shape, dtype))


def test_threads_share_the_work():
    with threads(3):
        check(operands((77, 1001), torch.bfloat16))


@each_dtype()
@pytest.mark.parametrize("maximize", [False, True])
def test_amsgrad_and_maximize(dtype, maximize):
    check(operands(70, dtype), uniform(70, 0, 2, dtype), maximize)


@each_dtype(dtypes=HALF_TYPES)
def test_mixed_dtypes(dtype):
    check(operands(70, dtype, torch.float32))
    check((normal(70, dtype), *operands(70, torch.float32)[1:]))


@pytest.mark.parametrize("layout", [layout for layout in LAYOUTS if layout != "expanded"])
@pytest.mark.parametrize("strided", [{0}, {1}, {3}, {0, 1, 2, 3}], ids=str)
def test_strided_operands(layout, strided):
    tensors = operands((3, 5, 7), torch.float32)
    check([arrange(tensor, layout) if i in strided else tensor for i, tensor in enumerate(tensors)])


def test_a_parameter_in_a_private_format():
    torch_npu.npu.config.allow_internal_format = True
    grad, var, m, v = operands((20, 24), torch.float16)
    check((grad, torch_npu.npu_format_cast(var.npu(), 29), m, v))


def test_steps_follow_pytorch_and_leave_the_parameter_a_leaf():
    theirs = normal(50, torch.float64).requires_grad_()
    optimizer = torch.optim.AdamW([theirs], LR, (BETA1, BETA2), EPSILON, DECAY)
    ours = leaf(theirs.float())
    out = (ours, torch.zeros_like(ours), torch.zeros_like(ours))
    for number in range(1, 6):
        theirs.grad = normal(50).double()
        optimizer.step()
        step(number, theirs.grad.float().npu(), out)
    assert ours.is_leaf
    torch.testing.assert_close(ours.cpu(), theirs.float())


def test_bad_arguments_change_nothing():
    tensors = operands((4, 5), torch.float32)
    grad, var, m, v = to_device(tensors)
    for out, message in [
        ((var, m), r"out to be \(var, m, v\)"),
        ((var, m[:2], v), "m to have shape"),
        ((var, m, v.int()), "v to be float16"),
        ((var, m, m), "memory of its own"),
        ((grad, m, v), "memory of its own"),
        ((var, m, v[0].expand(4, 5)), "memory of its own"),
    ]:
        with rejected_by(f"npu_apply_adam_w: .*{message}"):
            step(1, grad, out)
    scalars = [0.5] * 7
    with rejected_by("max_grad_norm input must be entered"):
        torch_npu.npu_apply_adam_w(*scalars, grad, None, True, None, out=(var, m, v))
    with pytest.raises(NotImplementedError, match="pass out="):
        torch_npu.npu_apply_adam_w(*scalars, grad, None, None, None)
    for actual, expected in zip((grad, var, m, v), tensors, strict=True):
        assert_identical(actual, expected)
