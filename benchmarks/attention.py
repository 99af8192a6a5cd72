"""scaled_dot_product_attention in bf16, beside PyTorch's fp32 flash kernel."""

from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.harness import Case, Workload, beside_float

HEADS, KV_HEADS, SIZE = 8, 2, 128


def _attention(batch: int, queries: int, keys: int, backward: bool) -> Workload:
    def attend(*tensors: torch.Tensor) -> list[torch.Tensor]:
        query, key, value = (tensor.detach().requires_grad_(backward) for tensor in tensors)
        out = F.scaled_dot_product_attention(query, key, value, is_causal=queries > 1, enable_gqa=True)
        return [out, torch.autograd.grad(out, value, query)[0]] if backward else [out]

    shapes = [(HEADS, queries), (KV_HEADS, keys), (KV_HEADS, keys)]
    return beside_float(attend, *(torch.randn(batch, *shape, SIZE, dtype=torch.bfloat16) for shape in shapes))


CASES = [
    Case("attention causal 1024 bf16", partial(_attention, 1, 1024, 1024, backward=False)),
    Case("attention decoding 8x2048 bf16", partial(_attention, 8, 1, 2048, backward=False)),
    Case(
        "attention causal 1024 forward+backward bf16",
        partial(_attention, 1, 1024, 1024, backward=True),
        uses_autograd=True,
    ),
]
