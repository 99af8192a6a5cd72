from functools import partial

import torch
from rule_cases import huge, ones, pair, zeros

import torch_npu

HALF, BFLOAT, FLOAT, DOUBLE = torch.float16, torch.bfloat16, torch.float32, torch.float64
INT8, INT, LONG = torch.int8, torch.int32, torch.int64


def permute(tokens=2, k=2, dtype=HALF):
    return torch_npu.npu_moe_token_permute(huge(tokens, 4, dtype=dtype), huge(tokens, k, dtype=INT))


def unpermute(k=2, dtype=HALF, index=INT, probs=HALF):
    return torch_npu.npu_moe_token_unpermute(zeros(k, 4, dtype=dtype), zeros(k, dtype=index), ones(1, k, dtype=probs))


def route(dtype=HALF, row=INT, expert=INT, tokens=2):
    rows = torch.arange(2, dtype=row).view(2, 1).npu()
    return torch_npu.npu_moe_init_routing(zeros(tokens, 4, dtype=dtype), rows, zeros(2, 1, dtype=expert), 2)


def route_v2(tokens=3, dtype=HALF, index=INT, scale=None, scales=3, expert_num=4, **settings):
    x, ids = zeros(tokens, 4, dtype=dtype), zeros(tokens, 2, dtype=index)
    scale = scale and ones(scales, dtype=scale)
    return torch_npu.npu_moe_init_routing_v2(x, ids, scale=scale, expert_num=expert_num, **settings)


def count(shape=(4,), dtype=INT, experts=4):
    return torch_npu.npu_moe_compute_expert_tokens(huge(*shape, dtype=dtype), experts)


def finalize(rows=(4, 8), dtype=HALF, scales=None, index=INT, skips=(), experts=2, mode=0):
    skip1, skip2 = (zeros(2, 8, dtype=dtype) if number in skips else None for number in (1, 2))
    operands = zeros(experts, 8, dtype=dtype), ones(2, 2, dtype=scales or dtype), zeros(4, dtype=index)
    return torch_npu.npu_moe_finalize_routing(
        zeros(*rows, dtype=dtype), skip1, skip2, *operands, zeros(2, 2, dtype=INT), mode
    )


ranged = partial(route_v2, active_expert_range=[0, 1])
paired = partial(route_v2, expert_tokens_num_type=2)
padded = partial(route_v2, drop_pad_mode=1, expert_capacity=2, expert_tokens_num_type=1, expert_tokens_num_flag=True)
PERMUTE, COUNT = "npu::npu_moe_token_permute", "npu::npu_moe_compute_expert_tokens"
V2 = "moe-init-routing-v2"

CASES = [
    pair("moe-permute-dtype", permute, {"dtype": INT8}, {"dtype": INT}),
    pair("moe-permute-top-k", permute, {"k": 512}, {"k": 513}),
    pair("moe-permute-slots", partial(permute, k=1), {"tokens": 2**24 - 2}, {"tokens": 2**24 - 1}, stop_at=PERMUTE),
    pair("moe-unpermute-dtype", unpermute, {"dtype": FLOAT}, {"dtype": DOUBLE}),
    pair("moe-unpermute-dtype", unpermute, {"probs": FLOAT}, {"probs": DOUBLE}),
    pair("moe-unpermute-dtype", unpermute, {"index": INT}, {"index": LONG}),
    pair("moe-unpermute-top-k", unpermute, {"k": 512}, {"k": 513}),
    pair("moe-init-routing-dtype", route, {"dtype": FLOAT}, {"dtype": INT8}),
    pair("moe-init-routing-index-dtype", route, {"row": INT}, {"row": LONG}),
    pair("moe-init-routing-index-dtype", route, {"expert": INT}, {"expert": LONG}),
    pair("moe-init-routing-shapes", route, {"tokens": 2}, {"tokens": 3}),
    pair(f"{V2}-dtype", route_v2, {"dtype": INT8}, {"dtype": DOUBLE}),
    pair(f"{V2}-operand-dtype", route_v2, {"index": INT}, {"index": LONG}),
    pair(f"{V2}-operand-dtype", partial(route_v2, index=LONG), {"tokens": 0}, {"tokens": 1}),
    pair(f"{V2}-operand-dtype", route_v2, {"scale": FLOAT}, {"scale": HALF}),
    pair(f"{V2}-expert-num", ranged, {"expert_num": 1}, {"expert_num": -1}),
    pair(f"{V2}-experts", route_v2, {"expert_num": 10240}, {"expert_num": 10241}),
    pair(f"{V2}-experts", paired, {"expert_num": 5120}, {"expert_num": 5121}),
    pair(f"{V2}-empty-range", route_v2, {"active_expert_range": [1, 2]}, {"active_expert_range": [1, 1]}),
    pair(f"{V2}-capacity", padded, {"expert_capacity": 3}, {"expert_capacity": 4}),
    pair(f"{V2}-capacity", padded, {"expert_capacity": 1}, {"expert_capacity": 0}),
    pair(f"{V2}-padded-counts", padded, {"expert_tokens_num_type": 1}, {"expert_tokens_num_type": 0}),
    pair(f"{V2}-shapes", partial(route_v2, scale=FLOAT), {"scales": 3}, {"scales": 4}),
    pair(f"{V2}-shapes", route_v2, {"quant_mode": 1}, {"quant_mode": 0}),
    pair(f"{V2}-settings", route_v2, {"active_num": -1}, {"active_num": -2}),
    pair(f"{V2}-settings", padded, {"active_expert_range": [0, 4]}, {"active_expert_range": [0, 3]}),
    pair("moe-expert-tokens-dtype", count, {"dtype": INT}, {"dtype": LONG}),
    pair("moe-expert-tokens-rows", count, {"shape": (2**24,)}, {"shape": (2**24 + 1,)}, stop_at=COUNT),
    pair("moe-expert-tokens-experts", count, {"experts": 2048}, {"experts": 2049}),
    pair("moe-expert-tokens-ids", count, {"experts": 1}, {"experts": 0}),
    pair("moe-expert-tokens-ids", count, {"shape": (4,)}, {"shape": (2, 2)}),
    pair("moe-finalize-dtype", finalize, {"dtype": FLOAT}, {"dtype": DOUBLE}),
    pair("moe-finalize-dtype", finalize, {"index": INT}, {"index": LONG}),
    pair("moe-finalize-scales-dtype", partial(finalize, scales=FLOAT), {"dtype": BFLOAT}, {"dtype": HALF}),
    pair("moe-finalize-rank", partial(finalize, (2, 3, 8)), {"mode": 1}, {"mode": 0}),
    pair("moe-finalize-rank", finalize, {"mode": 2}, {"mode": 3}),
    pair("moe-finalize-rows", finalize, {"rows": (4, 8)}, {"rows": (3, 8)}),
    pair("moe-finalize-skip", finalize, {"skips": (1, 2)}, {"skips": (2,)}),
    pair("moe-finalize-experts", finalize, {"experts": 2}, {"experts": 1}),
    pair("moe-finalize-shapes", finalize, {"rows": (4, 8)}, {"rows": (4, 9)}),
    pair("moe-finalize-shapes", partial(finalize, (2, 3, 8)), {"mode": 3}, {"mode": 4}),
]
