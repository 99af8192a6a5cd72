from functools import partial

import torch
from rule_cases import pair, zeros

import torch_npu

HALF, FLOAT, DOUBLE = torch.float16, torch.float32, torch.float64


def mul(x=(1, 2, 2, 32), cos=None, sin=None, dtype=HALF, mode="half"):
    tables = (zeros(*shape, dtype=dtype) for shape in (cos or x, sin or cos or x))
    return torch_npu.npu_rotary_mul(zeros(*x, dtype=dtype), *tables, mode)


def bnsd(batch=2, heads=8, length=2, size=32, dtype=HALF):
    return mul((batch, heads, length, size), (1, 1, length, size), dtype=dtype)


def by_matrix(trained):
    x, table = zeros(1, 2, 2, 32).requires_grad_(trained), zeros(1, 1, 2, 32)
    return torch_npu.npu_rotary_mul(x, table, table, rotate=zeros(32, 32))


def learn_tables(heads):
    x, table = zeros(1, 2, heads, 32), zeros(1, 2, 1, 32).requires_grad_()
    return torch_npu.npu_rotary_mul_backward(x, x, table, table)


def apply(query=(2, 2, 2, 64), cos=None, dtype=HALF, tables=None, **settings):
    table = zeros(*(cos or (*query[:-2], 1, query[-1])), dtype=tables or dtype)
    heads = (zeros(*query, dtype=dtype) for _ in range(2))
    return torch_npu.npu_apply_rotary_pos_emb(*heads, table, table, **settings)


def interleave(x=(2, 2, 3, 64), cos=(2, 1, 3, 64), dtype=HALF, tables=None):
    table = zeros(*cos, dtype=tables or dtype)
    return torch_npu.npu_interleave_rope(zeros(*x, dtype=dtype), table, table)


def mrope(size=128, width=64, dtype=HALF, cache=None, positions=(2,), heads=(), sections=None):
    query, key = (zeros(2, *heads, size, dtype=dtype) for _ in range(2))
    table = zeros(4, width, dtype=cache or dtype)
    return torch_npu.npu_mrope(zeros(*positions, dtype=torch.int64), query, key, table, size, mrope_section=sections)


halves = partial(mul, (2, 3, 4, 32))
pairs = partial(halves, mode="interleave")
single = partial(apply, (1, 1, 1, 64))
sectioned = partial(mrope, positions=(3, 2), sections=[8, 12, 12])

CASES = [
    pair("rotary-mul-dtype", mul, {"dtype": FLOAT}, {"dtype": DOUBLE}),
    pair("rotary-mul-rank", mul, {"x": (2, 2, 32)}, {"x": (2, 32)}),
    pair("rotary-mul-rank", mul, {"x": (1, 2, 2, 32)}, {"x": (1, 1, 2, 2, 32)}),
    pair("rotary-mul-rank", mul, {"cos": (1, 1, 2, 32)}, {"cos": (1, 2, 32)}),
    pair("rotary-mul-table-shapes", mul, {"sin": (1, 2, 2, 32)}, {"sin": (1, 1, 2, 32)}),
    pair("rotary-mul-head-size", mul, {"x": (1, 1, 1, 896)}, {"x": (1, 1, 1, 898)}),
    pair("rotary-mul-half-broadcast", halves, {"cos": (2, 1, 4, 32)}, {"cos": (1, 3, 4, 32)}),
    pair("rotary-mul-interleave-broadcast", pairs, {"cos": (1, 3, 1, 32)}, {"cos": (2, 3, 1, 32)}),
    pair("rotary-mul-interleave-broadcast", partial(pairs, cos=(1, 1, 1, 32)), {"mode": "half"}, {}),
    pair("rotary-mul-short-bnsd", bnsd, {"heads": 8}, {"heads": 9}),
    pair("rotary-mul-short-bnsd", partial(bnsd, heads=32), {"length": 1}, {"length": 2}),
    pair("rotary-mul-short-bnsd", partial(bnsd, heads=32), {"batch": 1}, {"batch": 2}),
    pair("rotary-mul-short-bnsd", partial(bnsd, heads=2, size=16), {"length": 281}, {"length": 280}),
    pair("rotary-mul-short-bnsd", partial(bnsd, size=16), {"dtype": FLOAT}, {"dtype": HALF}),
    pair("rotary-mul-short-bnsd", bnsd, {"size": 80}, {"size": 78}),
    pair("rotary-mul-matrix-gradient", by_matrix, {"trained": False}, {"trained": True}),
    pair("rotary-mul-table-gradient", learn_tables, {"heads": 1024}, {"heads": 1025}),
    pair("rotary-mul-shapes", mul, {"x": (1, 1, 1, 2)}, {"x": (1, 1, 1, 3)}),
    pair("rotary-mul-shapes", mul, {"mode": "half"}, {"mode": "quarter"}),
    pair("apply-rotary-dtype", apply, {"dtype": FLOAT}, {"dtype": DOUBLE}),
    pair("apply-rotary-table-dtype", apply, {"tables": HALF}, {"tables": FLOAT}),
    pair("apply-rotary-layout", single, {"layout": "BSH"}, {"layout": "BNSD"}),
    pair("apply-rotary-layout", single, {"layout": "BSND"}, {"layout": "SBND"}),
    pair("apply-rotary-mode", apply, {"rotary_mode": "half"}, {"rotary_mode": "interleave"}),
    pair(
        "apply-rotary-head-size",
        partial(apply, cos=(2, 2, 1, 64)),
        {"query": (2, 2, 2, 128)},
        {"query": (2, 2, 2, 96)},
    ),
    pair("apply-rotary-head-size", apply, {"cos": (2, 2, 1, 64)}, {"cos": (2, 2, 1, 32)}),
    pair("apply-rotary-table-shapes", apply, {"cos": (2, 2, 1, 64)}, {"cos": (1, 2, 1, 64)}),
    pair("apply-rotary-table-shapes", partial(apply, (3, 2, 64), layout="TND"), {}, {"cos": (3, 2, 64)}),
    pair("apply-rotary-empty", apply, {"query": (1, 1, 2, 64)}, {"query": (1, 0, 2, 64)}),
    pair("apply-rotary-shapes", apply, {"layout": "BSND"}, {"layout": "TND"}),
    pair("interleave-rope-dtype", interleave, {"dtype": torch.bfloat16}, {"dtype": FLOAT}),
    pair("interleave-rope-table-dtype", interleave, {"tables": HALF}, {"tables": FLOAT}),
    pair("interleave-rope-shape", interleave, {}, {"x": (2, 2, 3, 128), "cos": (2, 1, 3, 128)}),
    pair("interleave-rope-shape", interleave, {}, {"x": (2, 3, 64), "cos": (1, 3, 64)}),
    pair("interleave-rope-table-shapes", interleave, {"cos": (2, 1, 1, 64)}, {"cos": (1, 1, 3, 64)}),
    pair("interleave-rope-table-shapes", interleave, {"cos": (2, 1, 3, 64)}, {"cos": (2, 2, 3, 64)}),
    pair("interleave-rope-positions", interleave, {"cos": (2, 1, 1, 64)}, {"cos": (2, 1, 2, 64)}),
    pair("mrope-dtype", mrope, {"dtype": FLOAT}, {"dtype": DOUBLE}),
    pair("mrope-cache-dtype", mrope, {"cache": HALF}, {"cache": FLOAT}),
    pair("mrope-rank", mrope, {"heads": ()}, {"heads": (2,)}),
    pair("mrope-alignment", partial(mrope, size=80), {"dtype": FLOAT}, {"dtype": HALF}),
    pair("mrope-alignment", mrope, {"width": 32}, {"width": 48}),
    pair("mrope-sections", sectioned, {"sections": [11, 11, 10]}, {"sections": [12, 10, 10]}),
    pair("mrope-positions", partial(sectioned, positions=(2,)), {"sections": [0, 0, 0]}, {}),
    pair("mrope-shapes", mrope, {"width": 128}, {"width": 160}),
    pair("mrope-settings", sectioned, {"width": 64}, {"width": 128}),
]
