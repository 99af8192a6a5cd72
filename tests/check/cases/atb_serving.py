"""The cases of atb_serving.rules."""

import torch
from rule_cases import pair, zeros
from torch import bfloat16, float16, float32, int8, int32, int64

import torch_npu


def written(*shape, dtype, strided):
    return zeros(*shape[:-1], 2 * shape[-1], dtype=dtype)[..., : shape[-1]] if strided else zeros(*shape, dtype=dtype)


def flash(dtype=float16, mask=None, size=16, value_size=None, index=int32, device="cpu", flat=False, strided=False):
    query, value = zeros(2, 2, size, dtype=dtype), zeros(2, 2, value_size or size, dtype=dtype)
    lengths = torch.tensor([2], dtype=index, device=device)
    out = written(*value.shape, dtype=dtype, strided=strided)
    key = query.flatten(1) if flat else query
    torch_npu._npu_flash_attention(query, key, value, zeros(2, 2, dtype=mask or dtype), lengths, 1.0, 2, 2, out)


def paged(dtype=float16, size=16, block=16, table=int32, index=int32, device="cpu", flat=False, strided=False):
    query, cache = zeros(1, 2, size, dtype=dtype), zeros(1, block, 2, size, dtype=dtype)
    lengths = torch.tensor([2], dtype=index, device=device)
    out = written(*query.shape, dtype=dtype, strided=strided)
    query = query.flatten(1) if flat else query
    torch_npu._npu_paged_attention(query, cache, cache, 2, 2, 1.0, zeros(1, 1, dtype=table), lengths, out)


def store(dtype=float16, value=None, index=int32, shape=(1, 16, 2, 32), acl_format=None, strided=""):
    dtypes = {"key": dtype, "value": value or dtype}
    caches = [
        written(*shape, dtype=each, strided=strided == name)
        if acl_format is None
        else torch_npu.empty_with_format(shape, dtype=each, device="npu", acl_format=acl_format)
        for name, each in dtypes.items()
    ]
    tokens = [zeros(1, 2, 32, dtype=each) for each in dtypes.values()]
    torch_npu._npu_reshape_and_cache(*tokens, *caches, zeros(1, dtype=index))


def turn(dtype=float16, table=None, size=32, width=None, heads=2, halves=True, shape=None, strided=""):
    query = written(*(shape or (2, heads * size)), dtype=dtype, strided=strided == "query")
    key = written(2, 2 * size, dtype=dtype, strided=strided == "key")
    table = zeros(1, width or size, dtype=table or dtype)
    torch_npu._npu_rotary_embedding(zeros(2, dtype=int64), query, key, size, table, halves)


def accumulate(dtype=float16, strided=False):
    x = zeros(2, 2, dtype=dtype)
    torch_npu._npu_matmul_add_fp32(x, x, written(2, 2, dtype=float32, strided=strided))


NZ = {"shape": (1, 4, 16, 16), "acl_format": 29}

CASES = [
    *(pair("atb-dtype", call, {"dtype": bfloat16}, {"dtype": float32}) for call in (flash, paged, turn, accumulate)),
    pair("atb-index-dtype", paged, {}, {"table": int64}),
    pair("atb-index-dtype", store, {}, {"index": int64}),
    *(pair("atb-lengths", call, {}, bad) for call in (flash, paged) for bad in ({"index": int64}, {"device": "npu"})),
    *(pair("atb-contiguous-output", call, {}, {"strided": True}) for call in (flash, paged, accumulate)),
    *(pair("atb-contiguous-output", turn, {}, {"strided": name}) for name in ("query", "key")),
    *(pair("atb-contiguous-output", store, {}, {"strided": name}) for name in ("key", "value")),
    pair("atb-flash-mask-dtype", flash, {}, {"mask": float32}),
    pair("atb-flash-ranks", flash, {}, {"flat": True}),
    pair("atb-flash-head-size", flash, {"size": 576}, {"size": 577}),
    pair("atb-flash-head-size", flash, {"size": 1024, "value_size": 16}, {"size": 1025, "value_size": 16}),
    pair("atb-paged-ranks", paged, {}, {"flat": True}),
    pair("atb-paged-head-size", paged, {"size": 576}, {"size": 577}),
    pair("atb-paged-block-size", paged, {"size": 272, "block": 128}, {"size": 272, "block": 129}),
    pair("atb-paged-block-size", paged, {"size": 256, "block": 256}, {"size": 257, "block": 256}),
    pair("atb-cache-dtype", store, {"dtype": int8}, {"dtype": float32}),
    pair("atb-cache-dtype", store, NZ | {"value": bfloat16}, {"value": bfloat16}),
    pair("atb-cache-dtype", store, NZ | {"acl_format": None, "value": bfloat16}, NZ | {"value": float32}),
    pair("atb-cache-format", store, NZ, NZ | {"acl_format": 3}),
    pair("atb-cache-nz-shape", store, NZ, NZ | {"shape": (1, 4, 8, 16)}),
    pair("atb-cache-nz-shape", store, {}, {"acl_format": 29}),
    pair("atb-rope-ranks", turn, {"shape": (1, 2, 2, 32)}, {"shape": (2, 2, 32)}),
    pair("atb-rope-table-dtype", turn, {"table": float32}, {"dtype": bfloat16, "table": float32}),
    pair("atb-rope-width", turn, {"size": 16}, {"size": 14}),
    pair("atb-rope-width", turn, {"size": 4096}, {"size": 4098}),
    pair("atb-rope-heads", turn, {"heads": 4}, {"heads": 3}),
    pair("atb-rope-partial", turn, {"halves": False}, {"halves": False, "width": 16}),
    pair("atb-rope-partial", turn, {}, {"width": 24}),
    pair("atb-rope-partial-halves", turn, {}, {"width": 16}),
]
