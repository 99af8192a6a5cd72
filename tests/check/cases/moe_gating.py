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
    pair("moe-gating-dtype", gate, {"dtype": FLOAT}, {"dtype": DOUBLE}),
    pair("moe-gating-dtype", softmax, {"dtype": FLOAT}, {"dtype": DOUBLE}),
    pair("moe-gating-bias-dtype", gate, {"bias": HALF}, {"bias": FLOAT}),
    pair("moe-gating-experts", gate, {"shape": (1, 2048)}, {"shape": (1, 2049)}),
    pair(
        "moe-gating-padded-groups", gate, {"shape": (1, 256), "group_count": 64}, {"shape": (1, 260), "group_count": 65}
    ),
    pair("moe-gating-padded-groups", partial(gate, (1, 260), group_count=65), {"k_group": 65}, {"k_group": 64}),
    pair("moe-gating-shapes", gate, {"shape": (2, 8)}, {"shape": (1, 2, 8)}),
    pair("moe-gating-settings", gate, {"group_count": 2, "k": 4}, {"group_count": 2, "k": 5}),
    pair("moe-gating-settings", gate, {"group_count": 2}, {"group_count": 3}),
    pair("moe-gating-settings", gate, {"group_count": 2, "k_group": 2}, {"group_count": 2, "k_group": 3}),
    pair("moe-gating-softmax-k", partial(softmax, (1, 1025)), {"k": 1024}, {"k": 1025}),
    pair("moe-gating-softmax-shapes", softmax, {"shape": (1, 2, 8)}, {"shape": (1, 1, 2, 8)}),
    pair("moe-gating-softmax-shapes", softmax, {"k": 8}, {"k": 9}),
]
