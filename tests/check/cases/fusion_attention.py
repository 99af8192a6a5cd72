import torch
from rule_cases import huge, ones, pair, zeros

import torch_npu

FIRST = "npu::npu_fusion_attention"
bf16, f32, f64 = torch.bfloat16, torch.float32, torch.float64


def made(options):
    """A function stands for a tensor, so that none is made at import."""
    return {name: value() if callable(value) else value for name, value in options.items()}


def mask(*shape, dtype=torch.bool):
    return lambda: zeros(*shape, dtype=dtype)


def floats(*shape, dtype=torch.float16):
    return lambda: zeros(*shape, dtype=dtype)


def triangle(rows=2048):
    return lambda: torch.ones(rows, 2048, dtype=torch.bool).triu_(1).npu()


def padded(b=2, n=2, q=4, k=4, d=16, dv=None, nk=None, layout="BNSD", dtype=torch.float16, version="", **options):
    def operand(heads, tokens, size):
        sizes = {"B": b, "N": heads, "S": tokens, "D": size, "H": heads * size}
        return huge(*(sizes[axis] for axis in layout.upper()), dtype=dtype)

    operands = operand(n, q, d), operand(nk or n, k, d), operand(nk or n, k, dv or d)
    return getattr(torch_npu, "npu_fusion_attention" + version)(*operands, n, layout, **made(options))


def packed(q=(4, 10), k=None, tokens=None, d=16, dtype=torch.float16, version="", lengths=list, **options):
    k = k or q
    query, key = (huge(count, 2, d, dtype=dtype) for count in tokens or (max(q), max(k)))
    options = {"actual_seq_qlen": lengths(q), "actual_seq_kvlen": lengths(k), **made(options)}
    return getattr(torch_npu, "npu_fusion_attention" + version)(query, key, key, 2, "TND", **options)


def gradient(statistics=f32, **options):
    x, rows = zeros(2, 2, 4, 16), ones(2, 2, 4, 8, dtype=statistics)
    saved = {"softmax_max": rows, "softmax_sum": rows, "attention_in": x}
    return torch_npu.npu_fusion_attention_grad(x, x, x, x, 2, "BNSD", **saved, **made(options))


def rope(size=16, **options):
    part = floats(10, 2, size, dtype=options.setdefault("dtype", bf16))
    return packed(**{"version": "_v2", "query_rope": part, "key_rope": part, "atten_mask": mask(6, 6), **options})


def padded_rope():
    part = floats(2, 2, 4, 16, dtype=bf16)
    return padded(version="_v2", dtype=bf16, query_rope=part, key_rope=part, atten_mask=mask(4, 4))


def on_device(lengths):
    return torch.tensor(lengths).npu()


def case(rule, call, within, beyond, stop_at="", **both):
    return pair("fusion-attention-" + rule, call, both | within, both | beyond, stop_at=stop_at)


def masks(rule, call, within, beyond, **both):
    return case(rule, call, {"atten_mask": mask(*within)}, {"atten_mask": mask(*beyond)}, **both)


def band(rule, call, within, beyond, **both):
    sides = ({"pre_tockens": before, "next_tockens": after} for before, after in (within, beyond))
    return case(rule, call, *sides, **both)


def sparse(mode):
    return {"sparse_mode": mode, "atten_mask": triangle(3072 if mode == 6 else 2048)}


def prefixes(count):
    return {"b": count, "prefix": [1] * count, "atten_mask": mask(count, 1, 4, 4)}


V2, V3 = {"version": "_v2"}, {"version": "_v3"}
V3_PACKED = {"version": "_v3", "lengths": torch.tensor}
SLOPES = {"version": "_v2", "pse_type": 2, "pse": floats(2, dtype=f32)}
ALIBI = {"pse": floats(1, 2, 1024, 6)}

CASES = [
    case("dtype", padded, {"dtype": f32}, {"dtype": f64}),
    case("head-size", padded, {"d": 768}, {"d": 769}),
    case("head-size", padded, {"d": 768}, {"d": 769}, layout="sbh"),
    case("head-size", packed, {"d": 768}, {"d": 769}, **V3_PACKED),
    case("value-size", padded, {"dv": 16}, {"dv": 17}, layout="BSH", nk=1),
    *(
        masks("mask-shape", padded, (2, 1, 3, 5), (2, 1, 1, 5), q=3, k=5, n=4, layout=layout)
        for layout in ("BSH", "SBH", "BSND", "BNSD")
    ),
    masks("mask-shape", padded, (2, 2, 4, 4), (1, 2, 4, 4), **V2),
    masks("mask-shape", padded, (1, 1, 4, 4), (1, 1, 4, 1), **V3),
    masks("mask-shape", gradient, (4, 4), (1, 4)),
    case("mask-shape", padded, {"q": 1}, {"q": 2}, atten_mask=mask(2, 1, 1, 4)),
    *(case("compressed-mask", padded, {}, {"atten_mask": mask(4, 4)}, **sparse(mode)) for mode in (2, 3, 4)),
    case("compressed-mask", padded, {}, {"atten_mask": mask(4, 4)}, prefix=[1, 1], **sparse(6)),
    case("compressed-mask", packed, {"atten_mask": None}, {"atten_mask": mask(6, 6)}, sparse_mode=3),
    case("statistics-dtype", gradient, {}, {"statistics": bf16}),
    case("heads", padded, {"n": 256}, {"n": 257}),
    case("batch", padded, {"b": 2**21}, {"b": 2**21 + 1}, FIRST, n=1, q=1, k=1, d=1),
    case("length", padded, {"k": 2**20}, {"k": 2**20 + 1}, FIRST),
    case("sink-dtype", padded, {"sink": floats(2, dtype=f32)}, {"sink": floats(2)}),
    case("unused-tokens", packed, {"q": (4, 10, 0)}, {}, tokens=(16, 16)),
    case("unused-tokens", packed, {"tokens": (10, 16)}, {"tokens": (11, 11)}, **V2),
    case("unused-tokens", packed, {"q": (4, 10, 0, 0)}, {"q": (4, 10, 10)}, tokens=(16, 16), **V3_PACKED),
    case("sequences", packed, {"q": range(1, 20001)}, {"q": range(1, 20002)}, FIRST),
    case("packed-tokens", packed, {"k": (4, 10**6)}, {"k": (4, 10**6 + 1)}, FIRST + "_v2", **V2),
    masks("packed-mask", packed, (6, 6), (7, 7)),
    masks("packed-mask", packed, (10, 10), (2048, 2048), q=(4, 10, 0), tokens=(16, 16)),
    case("lengths-on-host", packed, {}, {"lengths": on_device}, **V3_PACKED),
    band("empty-band", padded, (2, -2), (1, -2), atten_mask=mask(4, 4)),
    band("empty-band", padded, (9, -2), (9, -3), q=3, k=5, atten_mask=mask(3, 5)),
    band("empty-band", padded, (-4, 9), (-5, 9), q=3, k=5, atten_mask=mask(3, 5)),
    band("empty-band", padded, (9, -4), (9, -5), q=3, k=5, **sparse(4)),
    case("packed-empty-rows", packed, {"k": (5, 11)}, {"k": (6, 11)}, **sparse(3)),
    case("packed-empty-rows", packed, {"d": 128}, {"d": 64}, q=(4, 8), k=(2, 4), **sparse(3)),
    band("packed-empty-rows", packed, (9, 1), (9, 0), k=(3, 9), **sparse(4)),
    band("packed-empty-rows", packed, (9, 0), (9, -1), atten_mask=mask(6, 6)),
    band("packed-empty-rows", packed, (1, 0), (0, 0), k=(3, 9), atten_mask=mask(6, 6)),
    band("split-band", packed, (6, -2), (5, -2), q=(3, 5), k=(3, 9), **sparse(7)),
    band("split-band", packed, (6, 0), (6, 1), q=(3, 5), k=(3, 9), **sparse(7)),
    band("split-band", packed, (4, 1), (3, 1), q=(3, 8, 12), k=(4, 9, 13), **sparse(8)),
    case("prefix-range", padded, {"prefix": [2, 6]}, {"prefix": [1, 6]}, k=6, **sparse(6)),
    case("prefix-range", packed, {"prefix": [4, 6]}, {"prefix": [5, 6]}, **sparse(6)),
    case("prefix-batch", padded, prefixes(2048), prefixes(2049), FIRST, sparse_mode=5),
    masks("prefix-mask", padded, (2, 1, 4, 4), (4, 4), sparse_mode=5, prefix=[1, 2]),
    case("pse-dtype", padded, {"pse": floats(1, 2, 4, 4)}, {"pse": floats(1, 2, 4, 4, dtype=f32)}),
    case("pse-dtype", padded, {}, {"pse": floats(2)}, **SLOPES),
    case("pse-shape", padded, {"pse": floats(2, 2, 1, 4)}, {"pse": floats(2, 1, 1, 4)}),
    case("pse-shape", packed, ALIBI, {"pse": floats(1, 2, 1024, 7)}, **sparse(2)),
    case("pse-empty-sequence", packed, {"q": (4, 10, 0, 0)}, {"q": (4, 4, 10)}, **ALIBI, **sparse(2)),
    case("pse-empty-sequence", packed, {}, {"q": (4, 10, 10)}, **ALIBI, **sparse(2)),
    case("pse-split", packed, {}, {"pse": floats(20)}, next_tockens=0, **sparse(7)),
    case("pse-type", padded, {"pse_type": 1}, {"pse_type": 0}, **V2),
    case("slopes-lengths", padded, {}, {"k": 5}, **SLOPES),
    case("rope", lambda call: call(), {"call": rope}, {"call": padded_rope}),
    case("rope", rope, {}, {"dtype": torch.float16}),
    case("rope", rope, {}, {"size": 24}),
    case("rope", rope, {}, {"atten_mask": None}),
    case("rope", rope, {}, {"pse": floats(20, dtype=bf16)}),
    case("rope", rope, {}, {"keep_prob": 0.9}),
    case("rope", rope, sparse(3), dict(prefix=[1, 1], **sparse(6))),
    case("softmax-layout", packed, {"sink": floats(2, dtype=f32)}, {}, softmax_layout="TND", **V2),
    case("operands", padded, {"nk": 2}, {"nk": 3}, n=4),
    case("operands", padded, {}, {"dtype": torch.int8}),
    case("operands", padded, {}, {"layout": "SBND"}),
    case("options", padded, {"keep_prob": 0.1}, {"keep_prob": 0.0}),
    case("options", padded, {}, {"softmax_layout": "TND"}),
    case("options", padded, {"sink": floats(2, dtype=f32)}, {"sink": floats(3, dtype=f32)}),
    case("options", padded, {"dropout_mask": mask(16, dtype=torch.uint8)}, {"dropout_mask": mask(16)}, keep_prob=0.9),
    case("options", padded, {}, {"padding_mask": mask(4, 4)}),
    case("sparse-mode", padded, {"sparse_mode": 6}, {"sparse_mode": 7}),
    case("sparse-mode", packed, {"sparse_mode": 8}, {"sparse_mode": 5}),
    case("sparse-mode", padded, {"prefix": [0, 0]}, {"prefix": [0, -1]}, **sparse(6)),
    case("lengths", packed, {}, {"q": (10, 4)}),
    case("lengths", packed, {}, {"k": (10,)}),
    case("lengths", packed, {}, {"lengths": lambda ends: torch.tensor([ends])}, **V3_PACKED),
    case("mask", padded, {"atten_mask": mask(4, 4, dtype=torch.uint8)}, {"atten_mask": floats(4, 4)}),
    masks("mask", packed, (6, 6), (1, 1, 6, 6)),
    case("mask", padded, {}, {"atten_mask": mask(2048, 2048)}, **sparse(2)),
    case("alibi", packed, sparse(2), {}, **ALIBI),
    case("alibi", packed, {}, {"k": (5, 11)}, **ALIBI, **sparse(2)),
]
