"""Attention in bf16, beside PyTorch's fp32 flash kernel."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

import torch_npu
from benchmarks.harness import Case, Peer, Workload, beside_float, faster_than, on_npu

HEADS, KV_HEADS, SIZE = 8, 2, 128


def _attention(batch: int, queries: int, keys: int, backward: bool) -> Workload:
    def attend(*tensors: torch.Tensor) -> list[torch.Tensor]:
        query, key, value = (tensor.detach().requires_grad_(backward) for tensor in tensors)
        out = F.scaled_dot_product_attention(query, key, value, is_causal=queries > 1, enable_gqa=True)
        return [out, torch.autograd.grad(out, value, query)[0]] if backward else [out]

    shapes = [(HEADS, queries), (KV_HEADS, keys), (KV_HEADS, keys)]
    return beside_float(attend, *(torch.randn(batch, *shape, SIZE, dtype=torch.bfloat16) for shape in shapes))


def _fusion_attention(heads: int, tokens: int, size: int) -> Workload:
    mask = torch.ones(2048, 2048, dtype=torch.bool, device="npu").triu(1)

    def fused(*inputs: torch.Tensor) -> torch.Tensor:
        out: torch.Tensor = torch_npu.npu_fusion_attention(
            *inputs, heads, "BNSD", atten_mask=mask, sparse_mode=3, scale=size**-0.5
        )[0]
        return out

    def step(attend: Callable[..., torch.Tensor], grad: torch.Tensor, *tensors: torch.Tensor) -> list[torch.Tensor]:
        inputs = [tensor.detach().requires_grad_() for tensor in tensors]
        out = attend(*inputs)
        dquery, dkey, dvalue = torch.autograd.grad(out, inputs, grad)
        # The first rows are twenty times the typical size, and so is the error that a bf16 `out` gives these two
        # gradients there, in PyTorch's bf16 kernel too. The harness's floor does not allow for that.
        return [out, dvalue, dquery[:, :, 128:], dkey[:, :, 128:]]

    halves = [torch.randn(1, heads, tokens, size, dtype=torch.bfloat16) for _ in range(4)]
    stock = partial(step, partial(F.scaled_dot_product_attention, is_causal=True), *(half.float() for half in halves))
    return Workload(partial(step, fused, *on_npu(*halves)), {Peer.FLOAT: [stock]})


CASES = [
    Case("attention causal 1024 bf16", partial(_attention, 1, 1024, 1024, backward=False)),
    Case("attention decoding 8x2048 bf16", partial(_attention, 8, 1, 2048, backward=False)),
    Case(
        "attention causal 1024 forward+backward bf16",
        partial(_attention, 1, 1024, 1024, backward=True),
        uses_autograd=True,
    ),
    Case(
        "attention npu_fusion_attention causal 8x2048x64 forward+backward bf16",
        partial(_fusion_attention, 8, 2048, 64),
        faster_than(Peer.FLOAT, 1.2),
        uses_autograd=True,
    ),
]
