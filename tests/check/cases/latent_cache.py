from functools import partial

import torch
from rule_cases import ones, pair, zeros

import torch_npu

HALF, FLOAT = torch.float16, torch.float32


def store(kv=(2, 1, 1, 576), rope=64, v=0, dtype=HALF, gamma=None, index=torch.int64, tables=2, mode="PA", **options):
    """`options` are the caches' `slots` and `cache` dtype, and the operator's optional tensors."""
    batch, heads, length, size = kv
    slots = options.pop("slots", 4)
    pages = (batch, heads, slots) if mode == "Norm" else (batch, slots, heads)
    table = zeros(tables, heads, length, rope, dtype=dtype)
    caches = (
        zeros(*pages, width, dtype=torch.int8 if scale in options else options.get("cache", dtype))
        for scale, width in (("k_rope_scale", size if v else rope), ("c_kv_scale", v or size - rope))
    )
    inputs = (zeros(*kv, dtype=dtype), ones(size if v else size - rope, dtype=gamma or dtype), table, table)
    positions = zeros(*((batch, length) if mode == "Norm" else (batch * length,)), dtype=index)
    tensors = {name: ones(value[0], dtype=value[1]) for name, value in options.items() if name != "cache"}
    values = zeros(batch, heads, length, v, dtype=dtype) if v else None
    return torch_npu.npu_kv_rmsnorm_rope_cache(*inputs, positions, *caches, v=values, cache_mode=mode, **tensors)


split = partial(store, kv=(2, 1, 1, 192), v=128)
quantized = partial(store, k_rope_scale=(64, FLOAT), c_kv_scale=(512, FLOAT))

CASES = [
    pair("kv-rmsnorm-dtype", store, {"dtype": torch.bfloat16}, {"dtype": FLOAT}),
    pair("kv-rmsnorm-dtype", store, {"index": torch.int64}, {"index": torch.int32}),
    pair("kv-rmsnorm-dtype", store, {"c_kv_scale": (512, FLOAT)}, {"c_kv_scale": (512, HALF)}),
    pair("kv-rmsnorm-mixed-dtypes", store, {"gamma": HALF}, {"gamma": FLOAT}),
    pair("kv-rmsnorm-sizes", store, {"kv": (2, 1, 1, 576)}, {"kv": (2, 1, 1, 320)}),
    pair("kv-rmsnorm-sizes", store, {"rope": 64}, {"rope": 32}),
    pair("kv-rmsnorm-sizes", split, {"v": 128}, {"v": 64}),
    pair("kv-rmsnorm-heads", store, {"kv": (2, 1, 1, 576)}, {"kv": (2, 2, 1, 576)}),
    pair("kv-rmsnorm-heads", split, {"kv": (2, 4, 1, 192)}, {"kv": (2, 3, 1, 192)}),
    pair("kv-rmsnorm-table-batch", store, {"tables": 2}, {"tables": 1}),
    pair("kv-rmsnorm-scale-shape", quantized, {}, {"k_rope_scale": (1, FLOAT)}),
    pair("kv-rmsnorm-scale-shape", quantized, {}, {"c_kv_scale": (1, FLOAT)}),
    pair("kv-rmsnorm-quantized-mode", quantized, {"mode": "PA"}, {"mode": "Norm"}),
    pair("kv-rmsnorm-cache-length", partial(store, (2, 1, 3, 576), mode="Norm"), {"slots": 3}, {"slots": 2}),
    pair("kv-rmsnorm-offsets", quantized, {}, {"c_kv_offset": (512, FLOAT)}),
    pair("kv-rmsnorm-shapes", store, {"tables": 2}, {"tables": 3}),
    pair("kv-rmsnorm-shapes", partial(store, (2, 1, 3, 576)), {"mode": "PA_BNSD"}, {"mode": "PA_BLK_BNSD"}),
    pair("kv-rmsnorm-cache-dtype", store, {"cache": HALF}, {"cache": torch.int8}),
]
