"""Samples of the inference attention operators."""

import torch
from infer_cases import HEADS, KV_HEADS, SCALE, SIZE, in_layout, operands
from op_checks import normal

TABLE = torch.tensor([[2, 0, 1], [3, -1, -1]], dtype=torch.int32)


def paged(dtype):
    query, caches = normal((2, HEADS, SIZE), dtype), [normal((4, 8, KV_HEADS, SIZE), dtype) for _ in range(2)]
    return [(query, *caches, KV_HEADS, HEADS, SCALE, TABLE, torch.tensor([21, 3]), torch.zeros_like(query))]


def flash(dtype):
    tokens = [in_layout(tensor, "TND", [12]) for tensor in operands(1, 12, 12, dtype)]
    mask = torch.full((9, 9), 1 if dtype == torch.bfloat16 else -torch.inf, dtype=dtype)
    settings = (torch.tensor([9, 3]), SCALE, HEADS, KV_HEADS, torch.zeros_like(tokens[0]))
    return [(*tokens, mask.triu(diagonal), *settings) for diagonal in (1, 3)]


def update(dtype):
    return [(list(normal((3, 5))), list(normal((3, 5, 9), dtype)), update_type) for update_type in (0, 1)]


SAMPLES = {
    "atb::_npu_paged_attention": paged,
    "atb::_npu_flash_attention": flash,
    "npu::npu_attention_update": update,
}
