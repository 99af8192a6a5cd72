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
    pair("kv-rmsnorm-dtype", store, dict(dtype=torch.bfloat16), dict(dtype=FLOAT)),
    pair("kv-rmsnorm-dtype", store, dict(index=torch.int64), dict(index=torch.int32)),
    pair("kv-rmsnorm-dtype", store, dict(c_kv_scale=(512, FLOAT)), dict(c_kv_scale=(512, HALF))),
    pair("kv-rmsnorm-mixed-dtypes", store, dict(gamma=HALF), dict(gamma=FLOAT)),
    pair("kv-rmsnorm-sizes", store, dict(kv=(2, 1, 1, 576)), dict(kv=(2, 1, 1, 320))),
    pair("kv-rmsnorm-sizes", store, dict(rope=64), dict(rope=32)),
    pair("kv-rmsnorm-sizes", split, dict(v=128), dict(v=64)),
    pair("kv-rmsnorm-heads", store, dict(kv=(2, 1, 1, 576)), dict(kv=(2, 2, 1, 576))),
    pair("kv-rmsnorm-heads", split, dict(kv=(2, 4, 1, 192)), dict(kv=(2, 3, 1, 192))),
    pair("kv-rmsnorm-table-batch", store, dict(tables=2), dict(tables=1)),
    pair("kv-rmsnorm-scale-shape", quantized, {}, dict(k_rope_scale=(1, FLOAT))),
    pair("kv-rmsnorm-scale-shape", quantized, {}, dict(c_kv_scale=(1, FLOAT))),
    pair("kv-rmsnorm-quantized-mode", quantized, dict(mode="PA"), dict(mode="Norm")),
    pair("kv-rmsnorm-cache-length", partial(store, (2, 1, 3, 576), mode="Norm"), dict(slots=3), dict(slots=2)),
    pair("kv-rmsnorm-offsets", quantized, {}, dict(c_kv_offset=(512, FLOAT))),
    pair("kv-rmsnorm-shapes", store, dict(tables=2), dict(tables=3)),
    pair("kv-rmsnorm-shapes", partial(store, (2, 1, 3, 576)), dict(mode="PA_BNSD"), dict(mode="PA_BLK_BNSD")),
    pair("kv-rmsnorm-cache-dtype", store, dict(cache=HALF), dict(cache=torch.int8)),
]
