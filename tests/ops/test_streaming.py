"""Outputs of 16 MiB or more take streaming stores, with their own handling of unaligned rows."""

import pytest
import torch
import torch.nn.functional as F

import torch_npu

ROWS = 8400  # of an odd width, so that they start at every alignment


def per_channel(x):
    return torch.linspace(1, 2, x.shape[1], device="npu")


def rms_norm_backward(x):
    rstd = torch.ones(len(x), 1, device="npu")
    return torch_npu.npu_rms_norm_backward(x.flip(1), x, per_channel(x), rstd)[0]


def batch_norm(x):
    return torch.batch_norm_elemt(x, None, None, per_channel(x), per_channel(x), 0)


def upsample_backward(x):
    width = x.shape[1]
    grad = torch.cat([x, x], dim=1).unsqueeze(1)
    return torch.ops.aten._upsample_nearest_exact1d_backward(grad, [2 * width], [len(x), 1, width])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "operator",
    [
        F.logsigmoid,
        lambda x: torch_npu.npu_rms_norm(x, per_channel(x))[0],
        rms_norm_backward,
        batch_norm,
        lambda x: batch_norm(x.view(-1, 3, x.shape[1])),
        upsample_backward,
    ],
)
def test_a_large_call_equals_small_ones(operator, dtype):
    x = torch.randn(21, 1001).to(dtype).npu().repeat(ROWS // 21, 1)
    assert x.nbytes >= 16 << 20
    small = operator(x[:21]).flatten()
    assert torch.equal(operator(x).view(-1, len(small)), small.expand(ROWS // 21, -1))
