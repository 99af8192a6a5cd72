from functools import partial

import torch
from rule_cases import pair, zeros

import torch_npu

HALF, FLOAT, DOUBLE = torch.float16, torch.float32, torch.float64


def gate(shape=(2, 8), dtype=HALF, bias=None, k=1, **settings):
    bias = bias and zeros(shape[-1], dtype=bias)
    return torch_npu.npu_moe_gating_top_k(zeros(*shape, dtype=dtype), k, bias=bias, **settings)


def softmax(shape=(2, 8), dtype=HALF, k=1):
    return torch_npu.npu_moe_gating_top_k_softmax(zeros(*shape, dtype=dtype), None, k)


CASES = [
    pair("moe-gating-dtype", gate, dict(dtype=FLOAT), dict(dtype=DOUBLE)),
    pair("moe-gating-dtype", softmax, dict(dtype=FLOAT), dict(dtype=DOUBLE)),
    pair("moe-gating-bias-dtype", gate, dict(bias=HALF), dict(bias=FLOAT)),
    pair("moe-gating-experts", gate, dict(shape=(1, 2048)), dict(shape=(1, 2049))),
    pair("moe-gating-padded-groups", gate, dict(shape=(1, 256), group_count=64), dict(shape=(1, 260), group_count=65)),
    pair("moe-gating-padded-groups", partial(gate, (1, 260), group_count=65), dict(k_group=65), dict(k_group=64)),
    pair("moe-gating-shapes", gate, dict(shape=(2, 8)), dict(shape=(1, 2, 8))),
    pair("moe-gating-settings", gate, dict(group_count=2, k=4), dict(group_count=2, k=5)),
    pair("moe-gating-settings", gate, dict(group_count=2), dict(group_count=3)),
    pair("moe-gating-settings", gate, dict(group_count=2, k_group=2), dict(group_count=2, k_group=3)),
    pair("moe-gating-softmax-k", partial(softmax, (1, 1025)), dict(k=1024), dict(k=1025)),
    pair("moe-gating-softmax-shapes", softmax, dict(shape=(1, 2, 8)), dict(shape=(1, 1, 2, 8))),
    pair("moe-gating-softmax-shapes", softmax, dict(k=8), dict(k=9)),
]
