import torch
from op_checks import accumulation_type, normal, uniform

TOKENS, K, WIDTH, EXPERTS = 5, 3, 37, 4
SLOTS = TOKENS * K
ENDS = [2, 2, 13, 15]


def choices():
    return torch.randint(EXPERTS, (TOKENS, K), dtype=torch.int32)


def slots():
    return torch.randperm(SLOTS, dtype=torch.int32)


def rows(count, dtype):
    return normal((count, WIDTH), dtype)


def whole(shape, dtype):
    """Small numbers, whose products and sums are exact in every dtype and every order."""
    return torch.randint(-2, 3, shape).to(dtype)


def unpermute(dtype):
    return [(rows(SLOTS, dtype), slots(), None), (rows(11, dtype), slots(), normal((TOKENS, K), dtype))]


def unpermute_grad(dtype):
    return [
        (x, rows(SLOTS if probs is None else TOKENS, dtype), indices, probs) for x, indices, probs in unpermute(dtype)
    ]


def unpermute_grad_v2(dtype):
    return [(grad, indices, len(x), dtype, probs, False, None, x) for x, grad, indices, probs in unpermute_grad(dtype)]


def init_routing_v2(dtype):
    settings = [
        {"scale": normal(TOKENS), "active_num": 7, "expert_tokens_num_type": 2},
        {"drop_pad_mode": 1, "expert_capacity": 3, "quant_mode": 0, "scale": normal(1), "offset": normal(1)},
        {"quant_mode": 1, "active_expert_range": [1, 3], "row_idx_type": 1},
        {"quant_mode": 1, "scale": rows(EXPERTS, torch.float32)},
    ]
    return [(rows(TOKENS, dtype), choices(), {"expert_num": EXPERTS, **each}) for each in settings]


def finalize_routing(dtype):
    terms = rows(TOKENS, dtype), rows(TOKENS, dtype), rows(EXPERTS, dtype), normal((TOKENS, K), dtype)
    return [
        (rows(SLOTS, dtype), *terms, slots(), choices(), 0),
        (normal((EXPERTS, 4, WIDTH), dtype), *terms, slots() - 1, choices(), 1),
        (normal((EXPERTS, 4, WIDTH), dtype), *[None] * 4, slots() - 1, None, 3, K),
    ]


def grouped_matmul(dtype):
    x, weight, terms = whole((SLOTS, 32), dtype), whole((EXPERTS, 32, 24), dtype), whole((EXPERTS, 24), dtype)
    by_rows = {"group_list": torch.tensor(ENDS), "group_type": 0, "split_item": 2}
    return [
        ([x], [weight], by_rows | {"bias": [terms], "act_type": 1}),
        ([x.T], [x], by_rows | {"group_type": 2}),
        ([x, x[:3].view(3, 1, 32)], [weight[0], weight[1, :, :5]], {"group_type": -1}),
        ([x], [weight.char()], by_rows | {"antiquant_scale": [terms], "antiquant_offset": [terms]}),
        ([x.char()], [weight.char()], by_rows | {"scale": [terms], "output_dtype": dtype}),
    ]


def grouped_matmul_list(dtype):
    x, weights = whole((SLOTS, 19), dtype), [*whole((EXPERTS, 19, 13), dtype)]
    return [([x], weights, {"group_list": ENDS, "split_item": split_item}) for split_item in (1, 3)]


def grouped_matmul_add(dtype):
    total = whole((EXPERTS * 19, 13), accumulation_type(dtype))
    return [(total, whole((SLOTS, 19), dtype), whole((SLOTS, 13), dtype), torch.tensor(ENDS))]


SAMPLES = {
    "npu::npu_moe_token_permute": lambda dtype: [(rows(TOKENS, dtype), choices(), limit) for limit in (None, 7)],
    "npu::npu_moe_token_permute_grad": lambda dtype: [(rows(TOKENS, dtype), rows(11, dtype), choices(), slots())],
    "npu::npu_moe_token_permute_grad_v2": lambda dtype: [(rows(SLOTS, dtype), slots(), TOKENS, dtype, K)],
    "npu::npu_moe_token_unpermute": unpermute,
    "npu::npu_moe_token_unpermute_grad": unpermute_grad,
    "npu::npu_moe_token_unpermute_grad_v2": unpermute_grad_v2,
    "npu::npu_moe_init_routing": lambda dtype: [(rows(TOKENS, dtype), slots().view(TOKENS, K), choices(), 4)],
    "npu::npu_moe_init_routing_v2": init_routing_v2,
    "npu::npu_moe_compute_expert_tokens": lambda _: [(choices().flatten().sort().values, EXPERTS)],
    "npu::npu_moe_finalize_routing": finalize_routing,
    "npu::npu_moe_gating_top_k": lambda dtype: [(normal((TOKENS, 8), dtype), K, {"group_count": 2, "norm_type": 1})],
    "npu::npu_moe_gating_top_k_backward": lambda dtype: [
        (uniform((TOKENS, 8), 0, 1), normal((TOKENS, K), dtype), choices())
    ],
    "npu::npu_moe_gating_top_k_softmax": lambda dtype: [(normal((2, TOKENS, 8), dtype), normal((2, TOKENS)) > 0, K)],
    "npu::npu_grouped_matmul": grouped_matmul,
    "npu::npu_grouped_matmul.List": grouped_matmul_list,
    "npu::npu_grouped_matmul_add": grouped_matmul_add,
    "npu::npu_grouped_matmul_add_": grouped_matmul_add,
}
