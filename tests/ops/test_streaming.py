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


def table(x):
    return torch.linspace(-1, 1, x.shape[-1], device="npu").to(x.dtype)


def add_layer_norm_backward(x):
    ones = torch.ones(len(x), 1, device="npu")
    return torch_npu.npu_add_layer_norm_backward(x, x, x, ones, ones, table(x), None)[:2]


def mrope(x):
    positions = torch.zeros(len(x), dtype=torch.int64, device="npu")
    return torch_npu.npu_mrope(positions, x, x, table(x)[None, : x.shape[1] // 4], x.shape[1] // 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [1024, 1000], ids=["whole_lines", "shared_lines"])
@pytest.mark.parametrize(
    "operator",
    [
        lambda x: [torch_npu.npu_rotary_mul(x, table(x), table(x), mode) for mode in ("half", "interleave")],
        mrope,
        lambda x: [torch_npu.npu_swiglu(x.repeat(1, 2)), torch_npu.npu_swiglu_backward(x[:, ::2], x)],
        lambda x: [*torch_npu.npu_geglu(x.repeat(1, 2)), torch_npu.npu_clipped_swiglu(x.repeat(1, 2))],
        lambda x: torch_npu.npu_add_rms_norm(x, x, table(x))[::2],
        lambda x: torch_npu.npu_add_layer_norm(x, x, table(x), table(x))[::3],
        add_layer_norm_backward,
    ],
)
def test_several_large_outputs_equal_small_ones(operator, width, dtype):
    small = torch.randn(21, width).to(dtype).npu()
    x = small.repeat((16 << 20) // small.nbytes + 1, 1)
    for actual, expected in zip(operator(x), operator(small), strict=True):
        assert torch.equal(actual, expected.repeat(len(x) // 21, 1))
