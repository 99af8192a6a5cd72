"""RMSNorm at the hidden size of a large language model."""

from functools import partial

import torch
import torch.nn.functional as F

import torch_npu
from benchmarks.fused_rows import TARGET as FUSED_ROWS_TARGET
from benchmarks.harness import (
    AT_GPU_BANDWIDTH,
    DTYPE_NAMES,
    NEAR_COPY_SPEED,
    Call,
    Case,
    Peer,
    Workload,
    compiled,
    on_npu,
    shape_name,
)
from benchmarks.onnx_peer import onnx_operator

SHAPE = (1024, 12288)
EPSILON = 1e-6


def _stock_forward(x: torch.Tensor, gamma: torch.Tensor) -> torch.Tensor:
    return F.rms_norm(x, list(gamma.shape), gamma, EPSILON)


def _backward_formula(
    dy: torch.Tensor, x: torch.Tensor, gamma: torch.Tensor, rstd: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Stock PyTorch has no fused backward on the CPU."""
    normalized = x * rstd
    product = dy * normalized
    projection = (product * gamma).mean(-1, keepdim=True)
    return (dy * gamma).addcmul_(normalized, projection, value=-1).mul_(rstd), product.sum(0)


def _forward(dtype: torch.dtype) -> Workload:
    x, gamma = torch.randn(SHAPE).to(dtype), torch.randn(SHAPE[-1]).to(dtype)
    peers: dict[Peer, list[Call]] = {
        Peer.EAGER: [partial(_stock_forward, x, gamma)],
        Peer.COMPILED: [compiled(_stock_forward, x, gamma)],
    }
    # ONNX Runtime's CPU provider has no bf16 kernel.
    if dtype != torch.bfloat16:
        peers[Peer.ONNX] = [
            onnx_operator(operator, [x, gamma], SHAPE, axis=-1, epsilon=EPSILON)
            for operator in ("RMSNormalization", "SimplifiedLayerNormalization")
        ]
    return Workload(partial(torch_npu.npu_rms_norm, *on_npu(x, gamma), EPSILON), peers, traffic=2 * x.nbytes)


def _backward() -> Workload:
    dy, x, gamma = torch.randn(SHAPE), torch.randn(SHAPE), torch.randn(SHAPE[-1])
    inputs = (dy, x, gamma, (x.square().mean(-1, keepdim=True) + EPSILON).rsqrt())
    return Workload(
        ours=partial(torch_npu.npu_rms_norm_backward, *on_npu(*inputs)),
        peers={
            Peer.EAGER: [partial(_backward_formula, *inputs)],
            Peer.COMPILED: [compiled(_backward_formula, *inputs)],
        },
        traffic=3 * x.nbytes,
    )


CASES = [
    *(
        Case(
            f"rms_norm forward {shape_name(SHAPE)} {DTYPE_NAMES[dtype]}",
            partial(_forward, dtype),
            target,
            gpu_target=AT_GPU_BANDWIDTH,
        )
        for dtype, target in [
            (torch.float32, NEAR_COPY_SPEED),
            (torch.float16, NEAR_COPY_SPEED),
            (torch.bfloat16, FUSED_ROWS_TARGET),
        ]
    ),
    Case(f"rms_norm backward {shape_name(SHAPE)} fp32", _backward, gpu_target=AT_GPU_BANDWIDTH),
]
