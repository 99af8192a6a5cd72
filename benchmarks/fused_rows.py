"""SwiGLU, rotary embeddings and add-RMSNorm on a prompt of an 8-billion-parameter language model."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

import torch_npu
from benchmarks.harness import AT_GPU_BANDWIDTH, DTYPE_NAMES, Case, Peer, Result, Target, Workload, compiled, on_npu

TOKENS, HEADS, HEAD_SIZE, HIDDEN, INTERMEDIATE = 4096, 32, 128, 4096, 14336
MLP_TOKENS = 1024
EPSILON = 1e-6

TARGET = Target(
    "≥ 60% of copy, ahead of torch.compile",
    lambda timings: (timings.share_of_copy or 0.0) >= 0.6 and timings.speedup(Peer.COMPILED) > 1,
)


def _beside_compiled(
    ours: Callable[..., Result], formula: Callable[..., Result], *inputs: torch.Tensor, written: int
) -> Workload:
    traffic = written + sum(tensor.nbytes for tensor in inputs)
    return Workload(partial(ours, *on_npu(*inputs)), {Peer.COMPILED: [compiled(formula, *inputs)]}, traffic)


def _swiglu_formula(x: torch.Tensor) -> torch.Tensor:
    gate, value = x.chunk(2, -1)
    return F.silu(gate) * value


def _swiglu_backward_formula(dy: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    gate, value = x.chunk(2, -1)
    return torch.cat([torch.ops.aten.silu_backward(dy * value, gate), dy * F.silu(gate)], -1)


def _rotary_formula(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def _add_rms_norm_formula(x1: torch.Tensor, x2: torch.Tensor, gamma: torch.Tensor) -> Result:
    x = x1 + x2
    rstd = (x.float().square().mean(-1, keepdim=True) + EPSILON).rsqrt()
    return (x * rstd * gamma).to(x.dtype), x


def _add_rms_norm_ours(x1: torch.Tensor, x2: torch.Tensor, gamma: torch.Tensor) -> Result:
    y, _, x = torch_npu.npu_add_rms_norm(x1, x2, gamma, EPSILON)
    return y, x


def _swiglu(dtype: torch.dtype) -> Workload:
    x = torch.randn(MLP_TOKENS, 2 * INTERMEDIATE).to(dtype)
    return _beside_compiled(torch_npu.npu_swiglu, _swiglu_formula, x, written=x.nbytes // 2)


def _swiglu_backward(dtype: torch.dtype) -> Workload:
    dy, x = torch.randn(MLP_TOKENS, INTERMEDIATE).to(dtype), torch.randn(MLP_TOKENS, 2 * INTERMEDIATE).to(dtype)
    return _beside_compiled(torch_npu.npu_swiglu_backward, _swiglu_backward_formula, dy, x, written=x.nbytes)


def _rotary(dtype: torch.dtype, *, transposed: bool = False) -> Workload:
    """transformers passes BNSD views of BSND memory."""
    angles = torch.randn(1, TOKENS, 1, HEAD_SIZE)
    inputs = [tensor.to(dtype) for tensor in (torch.randn(1, TOKENS, HEADS, HEAD_SIZE), angles.cos(), angles.sin())]
    if transposed:
        inputs = [tensor.transpose(1, 2) for tensor in inputs]
    return _beside_compiled(torch_npu.npu_rotary_mul, _rotary_formula, *inputs, written=inputs[0].nbytes)


def _add_rms_norm(dtype: torch.dtype) -> Workload:
    x1, x2, gamma = (torch.randn(shape).to(dtype) for shape in [(TOKENS, HIDDEN), (TOKENS, HIDDEN), (HIDDEN,)])
    return _beside_compiled(_add_rms_norm_ours, _add_rms_norm_formula, x1, x2, gamma, written=2 * x1.nbytes)


_SWIGLU_SHAPE, _ROTARY_SHAPE = f"{MLP_TOKENS}x{2 * INTERMEDIATE}", f"{TOKENS}x{HEADS}x{HEAD_SIZE}"
_IN_EVERY_DTYPE = {
    f"swiglu forward {_SWIGLU_SHAPE}": _swiglu,
    f"rotary_mul {_ROTARY_SHAPE}": _rotary,
    f"add_rms_norm {TOKENS}x{HIDDEN}": _add_rms_norm,
}
CASES = [
    *(
        Case(f"{name} {dtype_name}", partial(build, dtype), TARGET, gpu_target=AT_GPU_BANDWIDTH)
        for name, build in _IN_EVERY_DTYPE.items()
        for dtype, dtype_name in DTYPE_NAMES.items()
    ),
    Case(
        f"rotary_mul transposed {_ROTARY_SHAPE} bf16",
        partial(_rotary, torch.bfloat16, transposed=True),
        TARGET,
        gpu_target=AT_GPU_BANDWIDTH,
    ),
    Case(
        f"swiglu backward {_SWIGLU_SHAPE} bf16", partial(_swiglu_backward, torch.bfloat16), gpu_target=AT_GPU_BANDWIDTH
    ),
]
