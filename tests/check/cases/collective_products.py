"""These calls stop before they look for their group."""

import torch
from rule_cases import Case, huge, ones, pair

import torch_npu

GATHER, SCATTER, REDUCE = "npu_all_gather_base_mm", "npu_mm_reduce_scatter_base", "npu_mm_all_reduce_base"


def sharded(name):
    def call(k=256, world_size=2, dtype=torch.float16, transposed=False, **keywords):
        x1 = ones(k, 16, dtype=dtype).t() if transposed else huge(16, k, dtype=dtype)
        if dtype == torch.int8:
            keywords["x2_scale"] = ones(1, 4, dtype=torch.float32)
        getattr(torch_npu, name)(x1, huge(k, 4, dtype=dtype), "group", world_size, **keywords)

    limits = [
        ("ranks", {"world_size": 8}, {"world_size": 16}),
        ("ranks", {"world_size": 2}, {"world_size": 1}),
        ("depth", {"k": 256}, {"k": 255}),
        ("depth", {"k": 65534}, {"k": 65535}),
        ("transposed", {}, {"transposed": True}),
        ("dtype", {"dtype": torch.bfloat16}, {"dtype": torch.float32}),
        ("mode", {"dtype": torch.int8, "comm_mode": "aiv"}, {"dtype": torch.int8}),
        ("turn", {"comm_turn": 0}, {"comm_turn": 1}),
    ]
    return [pair(f"collective-product-{rule}", call, *sides, stop_at=f"npu::{name}") for rule, *sides in limits]


def floating(dtype=torch.float16, **keywords):
    torch_npu.npu_mm_all_reduce_base(ones(2, 8, dtype=dtype), ones(8, 4, dtype=dtype), "group", **keywords)


def weight_only(k=64, n=4, group=0):
    scale = ones(-(-k // group), n) if group else ones(1)
    x2 = huge(k, n, dtype=torch.int8)
    torch_npu.npu_mm_all_reduce_base(huge(2, k), x2, "group", antiquant_scale=scale, antiquant_group_size=group)


def quantized(n=4, transposed=False):
    x2 = ones(n, 2, dtype=torch.int8).t() if transposed else ones(2, n, dtype=torch.int8)
    torch_npu.npu_mm_all_reduce_base(
        ones(2, 2, dtype=torch.int8), x2, "group", dequant_scale=ones(1, dtype=torch.bfloat16)
    )


def reduced(*arguments):
    return pair(*arguments, stop_at=f"npu::{REDUCE}")


def exchanged(name):
    return lambda: getattr(torch_npu, name)(ones(8, 4), ones(1, 4, 4), "group", 8, [1] * 8, [1] * 8)


CASES = [
    *sharded(GATHER),
    *sharded(SCATTER),
    reduced("collective-product-dtype", floating, {"dtype": torch.bfloat16}, {"dtype": torch.float32}),
    reduced("collective-product-turn", floating, {"comm_turn": 0}, {"comm_turn": 1}),
    reduced("mm-all-reduce-size", weight_only, {"k": 65535}, {"k": 65536}),
    reduced("mm-all-reduce-size", weight_only, {"n": 65535}, {"n": 65536}),
    reduced("mm-all-reduce-size", quantized, {"n": 65536, "transposed": True}, {"n": 65536}),
    reduced("mm-all-reduce-group-size", weight_only, {"group": 32}, {"group": 16}),
    reduced("mm-all-reduce-group-size", weight_only, {"k": 65, "group": 64}, {"k": 64, "group": 64}),
    Case("other-chip", floating, exchanged("npu_alltoallv_gmm"), stop_at=f"npu::{REDUCE}"),
    Case("other-chip", floating, exchanged("npu_gmm_alltoallv"), stop_at=f"npu::{REDUCE}"),
]
