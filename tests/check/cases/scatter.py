from functools import partial

import torch
from rule_cases import ones, pair, zeros

import torch_npu

HALF, BFLOAT, FLOAT = torch.float16, torch.bfloat16, torch.float32
INT8, INT, LONG = torch.int8, torch.int32, torch.int64


def store(keys=HALF, values=None, heads=2, slot=0):
    sides = ((2, keys), (heads, values or keys))
    tokens = (zeros(1, count, 16, dtype=dtype) for count, dtype in sides)
    caches = (zeros(2, 4, count, 16, dtype=dtype) for count, dtype in sides)
    torch_npu.npu_scatter_pa_kv_cache(*tokens, *caches, torch.tensor([slot], dtype=INT).npu(), cache_mode="Norm")


def compress(lengths=INT, heads=1):
    tensors = (zeros(*shape) for shape in [(1, 2, 1, 16)] * 2 + [(2, 4, heads, 16)] * 2)
    counts = {"compress_lens": ones(1, 1, dtype=INT), "seq_lens": ones(1, dtype=lengths)}
    torch_npu.npu_scatter_pa_kv_cache(*tensors, zeros(1, 1, dtype=INT), **counts, cache_mode="Norm")


def gather(keys=HALF, values=None, table=INT, lengths=INT):
    caches = (zeros(2, 4, 2, 32, dtype=dtype) for dtype in (keys, values or keys))
    tokens = (zeros(1, 2, 32, dtype=dtype) for dtype in (keys, values or keys))
    torch_npu.npu_gather_pa_kv_cache(*caches, zeros(1, 1, dtype=table), ones(1, dtype=lengths), *tokens)


def points(op=torch_npu.npu_scatter_nd_update, dtype=HALF, indices=(1, 1), updates=(1, 4)):
    return op(zeros(2, 4, dtype=dtype), zeros(*indices, dtype=INT), zeros(*updates, dtype=dtype))


def along(op=torch_npu.scatter_update, dtype=HALF, batch=2, updates=(1,)):
    return op(zeros(batch, 2, dtype=dtype), zeros(batch, dtype=LONG), zeros(batch, *updates, dtype=dtype), 1)


def deep_points(rank):
    return torch_npu.npu_scatter_nd_update(zeros(*[1] * rank), zeros(1, 1, dtype=INT), zeros(*[1] * rank))


def deep_along(rank):
    return torch_npu.scatter_update(zeros(*[1] * rank), zeros(1, dtype=INT), zeros(*[1] * rank), 1)


CASES = [
    *(pair("rank", call, {"rank": 8}, {"rank": 9}) for call in (deep_points, deep_along)),
    pair("scatter-pa-dtype", store, {"keys": INT8}, {"keys": FLOAT}),
    pair("scatter-pa-mixed-dtypes", store, {"values": HALF}, {"values": BFLOAT}),
    pair("scatter-pa-heads", store, {"heads": 2}, {"heads": 1}),
    pair("scatter-pa-index-dtypes", compress, {"lengths": INT}, {"lengths": LONG}),
    pair("scatter-pa-shapes", store, {"slot": 7}, {"slot": 8}),
    pair("scatter-pa-compression", compress, {"heads": 1}, {"heads": 2}),
    pair("gather-pa-dtype", gather, {"keys": INT8}, {"keys": FLOAT}),
    pair("gather-pa-dtype", gather, {"values": HALF}, {"values": BFLOAT}),
    pair("gather-pa-index-dtype", gather, {"table": INT}, {"table": LONG}),
    pair("gather-pa-index-dtype", gather, {"lengths": INT}, {"lengths": LONG}),
    pair("scatter-nd-dtype", points, {"dtype": torch.int16}, {"dtype": torch.float64}),
    pair(
        "scatter-nd-dtype", partial(points, torch_npu.npu_scatter_nd_update_), {"dtype": INT8}, {"dtype": torch.uint8}
    ),
    pair("scatter-nd-index-rank", points, {"indices": (1, 1)}, {"indices": (1,), "updates": (4,)}),
    pair("scatter-nd-shapes", points, {"updates": (1, 4)}, {"updates": (1, 3)}),
    pair("scatter-nd-shapes", partial(points, updates=(1,)), {"indices": (1, 2)}, {"indices": (1, 3)}),
    pair("scatter-update-dtype", along, {"dtype": INT}, {"dtype": LONG}),
    pair("scatter-update-dtype", partial(along, torch_npu.scatter_update_), {"dtype": INT8}, {"dtype": torch.bool}),
    pair("scatter-update-empty", along, {"updates": (1,)}, {"updates": (0,)}),
    pair("scatter-update-indices", along, {"batch": 24548}, {"batch": 24549}),
    pair("scatter-update-shapes", along, {"updates": (2,)}, {"updates": (3,)}),
    pair("scatter-update-shapes", along, {"updates": (1,)}, {"updates": (1, 1)}),
]
