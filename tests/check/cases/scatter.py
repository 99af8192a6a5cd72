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
    counts = dict(compress_lens=ones(1, 1, dtype=INT), seq_lens=ones(1, dtype=lengths))
    torch_npu.npu_scatter_pa_kv_cache(*tensors, zeros(1, 1, dtype=INT), **counts, cache_mode="Norm")


def gather(keys=HALF, values=None, table=INT, lengths=INT):
    caches = (zeros(2, 4, 2, 32, dtype=dtype) for dtype in (keys, values or keys))
    tokens = (zeros(1, 2, 32, dtype=dtype) for dtype in (keys, values or keys))
    torch_npu.npu_gather_pa_kv_cache(*caches, zeros(1, 1, dtype=table), ones(1, dtype=lengths), *tokens)


def points(op=torch_npu.npu_scatter_nd_update, dtype=HALF, indices=(1, 1), updates=(1, 4)):
    return op(zeros(2, 4, dtype=dtype), zeros(*indices, dtype=INT), zeros(*updates, dtype=dtype))


def along(op=torch_npu.scatter_update, dtype=HALF, batch=2, updates=(1,)):
    return op(zeros(batch, 2, dtype=dtype), zeros(batch, dtype=LONG), zeros(batch, *updates, dtype=dtype), 1)


CASES = [
    pair("scatter-pa-dtype", store, dict(keys=INT8), dict(keys=FLOAT)),
    pair("scatter-pa-mixed-dtypes", store, dict(values=HALF), dict(values=BFLOAT)),
    pair("scatter-pa-heads", store, dict(heads=2), dict(heads=1)),
    pair("scatter-pa-index-dtypes", compress, dict(lengths=INT), dict(lengths=LONG)),
    pair("scatter-pa-shapes", store, dict(slot=7), dict(slot=8)),
    pair("scatter-pa-compression", compress, dict(heads=1), dict(heads=2)),
    pair("gather-pa-dtype", gather, dict(keys=INT8), dict(keys=FLOAT)),
    pair("gather-pa-dtype", gather, dict(values=HALF), dict(values=BFLOAT)),
    pair("gather-pa-index-dtype", gather, dict(table=INT), dict(table=LONG)),
    pair("gather-pa-index-dtype", gather, dict(lengths=INT), dict(lengths=LONG)),
    pair("scatter-nd-dtype", points, dict(dtype=torch.int16), dict(dtype=torch.float64)),
    pair(
        "scatter-nd-dtype", partial(points, torch_npu.npu_scatter_nd_update_), dict(dtype=INT8), dict(dtype=torch.uint8)
    ),
    pair("scatter-nd-index-rank", points, dict(indices=(1, 1)), dict(indices=(1,), updates=(4,))),
    pair("scatter-nd-shapes", points, dict(updates=(1, 4)), dict(updates=(1, 3))),
    pair("scatter-nd-shapes", partial(points, updates=(1,)), dict(indices=(1, 2)), dict(indices=(1, 3))),
    pair("scatter-update-dtype", along, dict(dtype=INT), dict(dtype=LONG)),
    pair("scatter-update-dtype", partial(along, torch_npu.scatter_update_), dict(dtype=INT8), dict(dtype=torch.bool)),
    pair("scatter-update-empty", along, dict(updates=(1,)), dict(updates=(0,))),
    pair("scatter-update-indices", along, dict(batch=24548), dict(batch=24549)),
    pair("scatter-update-shapes", along, dict(updates=(2,)), dict(updates=(3,))),
    pair("scatter-update-shapes", along, dict(updates=(1,)), dict(updates=(1, 1))),
]
