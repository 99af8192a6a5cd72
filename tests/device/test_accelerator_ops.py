"""Operators that PyTorch implements only for accelerators, against fp64 on the CPU."""

import pytest
import torch
import torch.nn.functional as F

aten = torch.ops.aten


def assert_close(got, want, dtype=torch.float32):
    assert got.is_npu and got.dtype == dtype
    torch.testing.assert_close(got.cpu(), want.to(dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", ["mm", "bmm", "addmm", "baddbmm"])
def test_products_keep_their_fp32_accumulator(name, dtype):
    batch = [2] * name.startswith("b")
    operands = [torch.randn(*batch, 7, 3).mT, torch.randn(*batch, 7, 5)]
    scalars = {"beta": 0.5, "alpha": 2} if "add" in name else {}
    operands = [each.to(dtype) for each in ([torch.randn(5), *operands] if scalars else operands)]
    product, on_npu = getattr(torch, name), [each.npu() for each in operands]
    want = product(*[each.double() for each in operands], **scalars)
    assert_close(product(*on_npu, out_dtype=torch.float32, **scalars), want)
    out = torch.empty(0, device="npu")
    assert product(*on_npu, out_dtype=torch.float32, **scalars, out=out) is out
    assert_close(out, want)
    with pytest.raises(RuntimeError, match=f"{name}: expected out_dtype"):
        product(*on_npu, out_dtype=torch.int32)


@pytest.mark.parametrize("use_gelu", [False, True])
def test_addmm_activation(use_gelu):
    bias, a, b = torch.randn(5), torch.randn(3, 4), torch.randn(4, 5)
    got = torch._addmm_activation(bias.npu(), a.npu(), b.npu(), beta=2, use_gelu=use_gelu)
    assert_close(got, (F.gelu if use_gelu else F.relu)(2 * bias.double() + a.double() @ b.double()))


@pytest.mark.parametrize(
    ("axes", "ours", "reference"), [(2, aten._conv_depthwise2d, F.conv2d), (3, aten.conv_depthwise3d, F.conv3d)]
)
def test_depthwise_convolutions(axes, ours, reference):
    host = [torch.randn(2, 3, *[5] * axes), torch.randn(6, 1, *[2] * axes), torch.randn(6)]
    x, weight, bias = inputs = [each.npu().requires_grad_() for each in host]
    exact = [each.double().requires_grad_() for each in host]
    got = ours(x, weight, [2] * axes, bias, [2] * axes, [1] * axes, [2] * axes)
    want = reference(*exact, stride=2, padding=1, dilation=2, groups=3)
    assert_close(got, want)
    for pair in zip(torch.autograd.grad(got.sum(), inputs), torch.autograd.grad(want.sum(), exact), strict=True):
        assert_close(*pair)
    with pytest.raises(RuntimeError, match="expected a weight"):
        ours(x, weight, [3] * axes, bias, [1] * axes, [0] * axes, [1] * axes)


def test_fused_dropout():
    x = torch.ones(4000, device="npu", requires_grad=True)
    y, mask = torch._fused_dropout(x, 0.25, torch.Generator("npu").manual_seed(1))
    assert mask.dtype == torch.uint8 and 900 < mask.sum().item() < 1100
    assert torch.equal(mask, torch._fused_dropout(x, 0.25, torch.Generator("npu").manual_seed(1))[1])
    for scaled in (y, torch._masked_scale(x.detach(), mask, 4), *torch.autograd.grad(y.sum(), x)):
        assert_close(scaled, mask.cpu() * 4)


@pytest.mark.parametrize("rows", [0, 3])
def test_fused_rms_norm_backward(rows):
    x, weight, grad = torch.randn(rows, 2, 5), torch.randn(2, 5), torch.randn(rows, 2, 5)
    exact = [x.double().requires_grad_(), weight.double().requires_grad_()]
    want = torch.autograd.grad(F.rms_norm(exact[0], [2, 5], exact[1], 1e-5), exact, grad.double())
    rstd = (x.square().mean((1, 2), keepdim=True) + 1e-5).rsqrt()
    got = aten._fused_rms_norm_backward(grad.npu(), x.npu(), [2, 5], rstd.npu(), weight.npu(), [True, True])
    for pair in zip(got, want, strict=True):
        assert_close(*pair)


def test_the_copy_hooks():
    x = torch.randn(2, 3)
    assert_close(torch._copy_from(x, torch.empty(2, 3, device="npu")), x)
    assert_close(torch._copy_from_and_resize(x, torch.empty(0, device="npu")), x)
