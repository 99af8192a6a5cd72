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
    table = zeros(1, 2, 1, 32).requires_grad_()
    torch_npu.npu_rotary_mul(zeros(1, 2, heads, 32), table, table).sum().backward()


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
    pair("rotary-mul-dtype", mul, dict(dtype=FLOAT), dict(dtype=DOUBLE)),
    pair("rotary-mul-rank", mul, dict(x=(2, 2, 32)), dict(x=(2, 32))),
    pair("rotary-mul-rank", mul, dict(x=(1, 2, 2, 32)), dict(x=(1, 1, 2, 2, 32))),
    pair("rotary-mul-rank", mul, dict(cos=(1, 1, 2, 32)), dict(cos=(1, 2, 32))),
    pair("rotary-mul-table-shapes", mul, dict(sin=(1, 2, 2, 32)), dict(sin=(1, 1, 2, 32))),
    pair("rotary-mul-head-size", mul, dict(x=(1, 1, 1, 896)), dict(x=(1, 1, 1, 898))),
    pair("rotary-mul-half-broadcast", halves, dict(cos=(2, 1, 4, 32)), dict(cos=(1, 3, 4, 32))),
    pair("rotary-mul-interleave-broadcast", pairs, dict(cos=(1, 3, 1, 32)), dict(cos=(2, 3, 1, 32))),
    pair("rotary-mul-interleave-broadcast", partial(pairs, cos=(1, 1, 1, 32)), dict(mode="half"), {}),
    pair("rotary-mul-short-bnsd", bnsd, dict(heads=8), dict(heads=9)),
    pair("rotary-mul-short-bnsd", partial(bnsd, heads=32), dict(length=1), dict(length=2)),
    pair("rotary-mul-short-bnsd", partial(bnsd, heads=32), dict(batch=1), dict(batch=2)),
    pair("rotary-mul-short-bnsd", partial(bnsd, heads=2, size=16), dict(length=281), dict(length=280)),
    pair("rotary-mul-short-bnsd", partial(bnsd, size=16), dict(dtype=FLOAT), dict(dtype=HALF)),
    pair("rotary-mul-short-bnsd", bnsd, dict(size=80), dict(size=78)),
    pair("rotary-mul-matrix-gradient", by_matrix, dict(trained=False), dict(trained=True)),
    pair("rotary-mul-table-gradient", learn_tables, dict(heads=1024), dict(heads=1025)),
    pair("rotary-mul-shapes", mul, dict(x=(1, 1, 1, 2)), dict(x=(1, 1, 1, 3))),
    pair("rotary-mul-shapes", mul, dict(mode="half"), dict(mode="quarter")),
    pair("apply-rotary-dtype", apply, dict(dtype=FLOAT), dict(dtype=DOUBLE)),
    pair("apply-rotary-table-dtype", apply, dict(tables=HALF), dict(tables=FLOAT)),
    pair("apply-rotary-layout", single, dict(layout="BSH"), dict(layout="BNSD")),
    pair("apply-rotary-layout", single, dict(layout="BSND"), dict(layout="SBND")),
    pair("apply-rotary-mode", apply, dict(rotary_mode="half"), dict(rotary_mode="interleave")),
    pair(
        "apply-rotary-head-size",
        partial(apply, cos=(2, 2, 1, 64)),
        dict(query=(2, 2, 2, 128)),
        dict(query=(2, 2, 2, 96)),
    ),
    pair("apply-rotary-head-size", apply, dict(cos=(2, 2, 1, 64)), dict(cos=(2, 2, 1, 32))),
    pair("apply-rotary-table-shapes", apply, dict(cos=(2, 2, 1, 64)), dict(cos=(1, 2, 1, 64))),
    pair("apply-rotary-table-shapes", partial(apply, (3, 2, 64), layout="TND"), {}, dict(cos=(3, 2, 64))),
    pair("apply-rotary-empty", apply, dict(query=(1, 1, 2, 64)), dict(query=(1, 0, 2, 64))),
    pair("apply-rotary-shapes", apply, dict(layout="BSND"), dict(layout="TND")),
    pair("interleave-rope-dtype", interleave, dict(dtype=torch.bfloat16), dict(dtype=FLOAT)),
    pair("interleave-rope-table-dtype", interleave, dict(tables=HALF), dict(tables=FLOAT)),
    pair("interleave-rope-shape", interleave, {}, dict(x=(2, 2, 3, 128), cos=(2, 1, 3, 128))),
    pair("interleave-rope-shape", interleave, {}, dict(x=(2, 3, 64), cos=(1, 3, 64))),
    pair("interleave-rope-table-shapes", interleave, dict(cos=(2, 1, 1, 64)), dict(cos=(1, 1, 3, 64))),
    pair("interleave-rope-table-shapes", interleave, dict(cos=(2, 1, 3, 64)), dict(cos=(2, 2, 3, 64))),
    pair("interleave-rope-positions", interleave, dict(cos=(2, 1, 1, 64)), dict(cos=(2, 1, 2, 64))),
    pair("mrope-dtype", mrope, dict(dtype=FLOAT), dict(dtype=DOUBLE)),
    pair("mrope-cache-dtype", mrope, dict(cache=HALF), dict(cache=FLOAT)),
    pair("mrope-rank", mrope, dict(heads=()), dict(heads=(2,))),
    pair("mrope-alignment", partial(mrope, size=80), dict(dtype=FLOAT), dict(dtype=HALF)),
    pair("mrope-alignment", mrope, dict(width=32), dict(width=48)),
    pair("mrope-sections", sectioned, dict(sections=[11, 11, 10]), dict(sections=[12, 10, 10])),
    pair("mrope-positions", partial(sectioned, positions=(2,)), dict(sections=[0, 0, 0]), {}),
    pair("mrope-shapes", mrope, dict(width=128), dict(width=160)),
    pair("mrope-settings", sectioned, dict(width=64), dict(width=128)),
]
