"""Samples of the inference attention operators."""

import torch
from infer_cases import HEADS, KV_HEADS, SCALE, SIZE, in_layout, operands
from op_checks import normal, uniform

TABLE = torch.tensor([[2, 0, 1], [3, -1, -1]], dtype=torch.int32)
GROUPS = {"num_key_value_heads": KV_HEADS}


def paged(dtype):
    query, caches = normal((2, HEADS, SIZE), dtype), [normal((4, 8, KV_HEADS, SIZE), dtype) for _ in range(2)]
    return [(query, *caches, KV_HEADS, HEADS, SCALE, TABLE, torch.tensor([21, 3]), torch.zeros_like(query))]


def flash(dtype):
    tokens = [in_layout(tensor, "TND", [12]) for tensor in operands(1, 12, 12, dtype)]
    mask = torch.full((9, 9), 1 if dtype == torch.bfloat16 else -torch.inf, dtype=dtype)
    settings = (torch.tensor([9, 3]), SCALE, HEADS, KV_HEADS, torch.zeros_like(tokens[0]))
    return [(*tokens, mask.triu(diagonal), *settings) for diagonal in (1, 3)]


def fused(dtype):
    common = {"num_heads": HEADS, "scale": SCALE, "input_layout": "BNSD_BSND", "softmax_lse_flag": True, **GROUPS}
    query, key, value = operands(2, 5, 8, dtype)
    pages = torch.randint(-128, 128, (4, 8, KV_HEADS * SIZE), dtype=torch.int8)
    quantized = {"antiquant_scale": uniform((2, KV_HEADS * SIZE), 0.01, 0.02), "block_table": TABLE}
    return [
        (query, key, value, common | {"atten_mask": normal((5, 8)) > 0, "pse_shift": normal((1, HEADS, 5, 8), dtype)}),
        (query, pages, pages, common | quantized | {"actual_seq_lengths_kv": [21, 3]}),
    ]


def fused_v2(dtype):
    settings = {"num_query_heads": HEADS, "softmax_scale": SCALE, "input_layout": "TND_NTD", **GROUPS}
    settings |= {"actual_seq_qlen": [2, 5], "actual_seq_kvlen": [6, 8], "learnable_sink": normal(HEADS, dtype)}
    settings |= {"query_rope": normal((5, HEADS, 8), dtype), "key_rope": normal((8, KV_HEADS, 8), dtype)}
    return [(*(in_layout(tensor, "TND", [8]) for tensor in operands(1, 5, 8, dtype)), settings)]


def unfused(queries):
    settings = {"num_heads": HEADS, "scale_value": SCALE, "actual_seq_lengths": [3, 4], **GROUPS}
    return lambda dtype: [(*(in_layout(tensor, "BSH") for tensor in operands(2, queries, 8, dtype)), settings)]


def update(dtype):
    return [(list(normal((3, 5))), list(normal((3, 5, 9), dtype)), update_type) for update_type in (0, 1)]


SAMPLES = {
    "atb::_npu_paged_attention": paged,
    "atb::_npu_flash_attention": flash,
    "npu::npu_fused_infer_attention_score": fused,
    "npu::npu_fused_infer_attention_score_v2": fused_v2,
    "npu::npu_prompt_flash_attention": unfused(5),
    "npu::npu_incre_flash_attention": unfused(1),
    "npu::npu_attention_update": update,
}
