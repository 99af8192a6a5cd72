"""Composite operators that compute in fp64, although a dtype-only cast to it gives fp32."""

import pytest
import torch


@pytest.mark.parametrize(
    "operator",
    [
        lambda x: torch.float_power(x, x.half()),
        lambda x: torch.float_power(x, 2.5),
        lambda x: torch.float_power(1.1, x.int()) * x,
        lambda x: x.to(x.device, torch.float64).float_power_(x),
        lambda x: torch.linalg.matrix_norm(x, "nuc", dtype=torch.float64),
        lambda x: torch.linalg.norm(x, 2, dtype=torch.float64),
    ],
)
def test_results_have_fp64_accuracy(operator):
    host = (torch.rand(3, 4) * 3 + 0.5).requires_grad_()
    x = host.detach().npu().requires_grad_()
    got, want = operator(x), operator(host)
    with torch.inference_mode():
        inferred = operator(x.detach())
    torch.testing.assert_close([got.cpu(), inferred.cpu()], [want, want], rtol=1e-13, atol=0)
    torch.testing.assert_close(torch.autograd.grad(got.sum(), x)[0].cpu(), torch.autograd.grad(want.sum(), host)[0])


def test_a_norm_without_a_dtype_keeps_its_own():
    assert torch.linalg.matrix_norm(torch.ones(2, 2, device="npu"), 2).dtype == torch.float32
