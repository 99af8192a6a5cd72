"""The cases of infer_attention.rules, infer_quantization.rules and infer_documented.rules."""

from functools import partial

import torch
from rule_cases import huge, ones, pair, zeros
from torch import bfloat16, float16, float32, int8, int32, int64

import torch_npu

V1 = "npu::npu_fused_infer_attention_score"
V2_NAMES = {
    "num_heads": "num_query_heads",
    "actual_seq_lengths": "actual_seq_qlen",
    "actual_seq_lengths_kv": "actual_seq_kvlen",
    "key_antiquant_scale": "dequant_scale_key",
    "value_antiquant_scale": "dequant_scale_value",
    "key_antiquant_offset": "dequant_offset_key",
    "value_antiquant_offset": "dequant_offset_value",
    "key_antiquant_mode": "key_quant_mode",
    "value_antiquant_mode": "value_quant_mode",
    "quant_scale2": "quant_scale_out",
    "quant_offset2": "quant_offset_out",
    "softmax_lse_flag": "return_softmax_lse",
}


def attend(
    *,
    v2=False,
    out=False,
    layout="BNSD",
    b=1,
    n=2,
    kv_n=None,
    s=2,
    kv_s=16,
    d=64,
    v_d=None,
    dtype=float16,
    cache=None,
    rope=0,
    page=0,
    order="BSH",
    strip=None,
    make=zeros,
    **options,
):
    """One call from its sizes. `page` makes the caches one page in `order`. A callable option is made on demand."""
    kv_n, cache = kv_n or n, cache or dtype
    axes = layout.split("_")[0]

    def tensor(axes, batch, heads, positions, size, dtype):
        size //= 8 if dtype == int32 else 1
        if axes == "NZ":
            width = strip or 32 // dtype.itemsize
            return make(batch, heads, size // width, positions, width, dtype=dtype)
        sizes = {"B": batch, "N": heads, "S": positions, "T": positions, "D": size, "H": heads * size}
        return make(*(sizes[axis] for axis in axes), dtype=dtype)

    queries = partial(tensor, axes, b, n, s)
    keys = partial(tensor, order, 1, kv_n, page) if page else partial(tensor, axes, b, kv_n, kv_s)
    given = {"query": queries(d, dtype), "key": keys(d, cache), "value": keys(v_d or d, cache)}
    given |= {"num_heads": n, "num_key_value_heads": kv_n, "input_layout": layout}
    if "T" in axes:
        given |= {"actual_seq_lengths": [s], "actual_seq_lengths_kv": [kv_s]}
    if page:
        given |= {"block_table": zeros(b, 1, dtype=int32), "block_size": page, "actual_seq_lengths_kv": [kv_s] * b}
    if rope:
        floating = bfloat16 if dtype == int8 else dtype
        given |= {"query_rope": queries(rope, floating), "key_rope": keys(rope, floating)}
    given |= {name: option() if callable(option) else option for name, option in options.items()}
    operator = torch_npu.npu_fused_infer_attention_score_v2 if v2 else torch_npu.npu_fused_infer_attention_score
    if v2:
        given = {V2_NAMES.get(name, name): option for name, option in given.items()}
    if out:
        return operator.out(**given, out=[torch.empty_like(given["query"]), zeros(1)])
    return operator(**given)


def case(rule, common, within, beyond, **options):
    return pair(f"infer-{rule}", attend, common | within, common | beyond, **options)


def both(rule, common, within, beyond):
    return [case(rule, common | {"v2": v2}, within, beyond) for v2 in (False, True)]


def large(rule, common, within, beyond):
    return case(rule, common | {"make": huge}, within, beyond, stop_at=V1)


def factor(*shape, dtype=float16):
    return partial(ones, *shape, dtype=dtype)


def mask(*shape, dtype=torch.bool):
    return {"atten_mask": partial(zeros, *shape, dtype=dtype)}


def causal(mode=3):
    return {"sparse_mode": mode, "atten_mask": lambda: torch.ones(2048, 2048, dtype=torch.bool).triu_(1).npu()}


def bias(*shape, dtype=float16):
    return {"pse_shift": factor(*shape, dtype=dtype)}


def scales(*shape, dtype=float16, mode=0):
    scale = factor(*shape, dtype=dtype)
    return {
        "key_antiquant_scale": scale,
        "value_antiquant_scale": scale,
        "key_antiquant_mode": mode,
        "value_antiquant_mode": mode,
    }


def out_scale(*shape, dtype=float32):
    return {"quant_scale2": factor(*shape, dtype=dtype)}


def padding(name, amount=0, dtype=int64):
    return {name: lambda: torch.tensor([amount], dtype=dtype).npu()}


def sinks(count=2, dtype=bfloat16):
    return {"learnable_sink": factor(count, dtype=dtype)}


def prefix(batch=1):
    return dict.fromkeys(("key_shared_prefix", "value_shared_prefix"), factor(batch, 2, 4, 64))


TND = {"layout": "TND"}
GROUPED = {"n": 4, "kv_n": 2}
DECODE = {"s": 1}
LATENT = {"d": 512, "rope": 64, "kv_n": 1, "page": 16}
LENGTHS = {"actual_seq_lengths": [1], "actual_seq_lengths_kv": [8]}
TREE = {"sparse_mode": 9} | mask(1, 2, 2)
INT8 = {"cache": int8, "s": 1} | scales(1, 128)
INT8_PROMPT = {"cache": int8, "dtype": bfloat16} | scales(128, dtype=bfloat16)
INT4 = INT8 | {"cache": int32}
BY_TOKEN = scales(1, 16, dtype=float32, mode=1)
MIXED = {"value_antiquant_scale": factor(1, 16, dtype=float32), "value_antiquant_mode": 1}
NZ = {"cache": int8, "dtype": bfloat16, "s": 1, "d": 128, "page": 128, "order": "NZ", "inner_precise": 1}
NZ |= scales(2, 1, 128, dtype=bfloat16)
NZ_OFFSETS = dict.fromkeys(("key_antiquant_offset", "value_antiquant_offset"), factor(2, 1, 128, dtype=bfloat16))
OUTPUT = out_scale(1)
OFFSET = OUTPUT | {"quant_offset2": factor(1, dtype=float32)}
STACKED = {"cache": int8, "antiquant_scale": factor(2)}
INT8_QUERY = {"dtype": int8}
INT8_QUERY |= dict.fromkeys(("dequant_scale1", "quant_scale1", "dequant_scale2"), factor(1, dtype=float32))
INT8_LATENT = LATENT | {"v2": True, "dtype": int8, "layout": "BSND_NBSD", "s": 1, "page": 128, "order": "NZ"}
INT8_LATENT |= scales(1, dtype=float32) | {"dequant_scale_query": factor(1, 1, 2, dtype=float32), "query_quant_mode": 3}
SINKS = TND | {"v2": True, "dtype": bfloat16}

SIZES = [
    *both("dtype", {}, {"dtype": bfloat16}, {"dtype": float32}),
    *both("head-size", {}, {"d": 512}, {"d": 528}),
    case("head-size", {"layout": "BSH", "out": True}, {"d": 512}, {"d": 528}),
    case("head-alignment", {}, {"d": 80}, {"d": 72}),
    case("head-alignment", {"d": 72}, DECODE, {}),
    case("value-size", {"v_d": 128}, {"d": 192}, {"d": 256}),
    case("value-size", TND | {"d": 192, "page": 16}, {"v_d": 128}, {"v_d": 64}),
    *both("heads", {}, {"n": 256}, {"n": 257}),
    case("group-size", {"kv_n": 1}, {"n": 64}, {"n": 65}),
    large("batch", {}, {"b": 65536}, {"b": 65537}),
    large("length", {}, {"s": 20971520}, {"s": 20971521}),
    large("length", {}, {"kv_s": 20971520}, {"kv_s": 20971521}),
]

LAYOUTS = [
    *both("packed-head-size", TND | GROUPED | causal(), {"d": 256}, {"d": 272}),
    case("packed-head-size", TND | {"page": 128}, {"d": 256}, {"d": 512}),
    case("packed-head-size", TND | {"d": 96}, causal(3), causal(2)),
    case("packed-head-size", TND | GROUPED | {"d": 96}, {}, {"inner_precise": 1}),
    *both("packed-wide-head", TND, {"d": 192}, {"d": 256}),
    *(
        case("packed-wide-head", TND | {"d": 256, "dtype": bfloat16}, served, {})
        for served in (GROUPED, causal(), {"page": 128}, {"softmax_lse_flag": True})
    ),
    case("layout-head-size", {"layout": "NTD_TND", "d": 192}, {"v_d": 128}, {}),
    case("layout-head-size", {"layout": "BSH_BNSD"}, {"d": 64}, {"d": 96}),
    case("decoding-layout", DECODE | {"layout": "BNSD_BSND"}, {"d": 128}, {"d": 96}),
    case("latent-layout", DECODE | LATENT | {"layout": "BNSD_NBSD", "order": "BNSD"}, {}, {"rope": 0}),
    case("latent-layout", LATENT | causal() | {"layout": "TND_NTD"}, {}, {"d": 128}),
    *both("packed-query-total", TND, {}, {"actual_seq_lengths": [1]}),
    *both("packed-key-total", TND, {}, {"actual_seq_lengths_kv": [15]}),
]

MASKS = [
    case("mask-matrix", mask(2, 16), {}, TND),
    case("mask-matrix", {"d": 128, "rope": 64}, mask(1, 2, 16), mask(2, 16)),
    case("mask-heads", {}, mask(1, 1, 2, 16), mask(1, 2, 2, 16)),
    case("packed-mask", TND | GROUPED, causal(), mask(1, 2, 16)),
    case("paged-mask-width", {"page": 32}, mask(1, 2, 32), mask(1, 2, 31)),
    *both("tree-mask", TREE, LATENT, {}),
    case("bias-dtype", {}, bias(1, 2, 2, 16), bias(1, 2, 2, 16, dtype=float32)),
    case("bias-shape", {}, bias(1, 2, 2, 16), bias(1, 1, 2, 16)),
    case("bias-kernel", bias(1, 2, 2, 16) | {"d": 128}, {}, {"rope": 64}),
    case("bias-head-alignment", DECODE | bias(1, 2, 1, 16), {"d": 32}, {"d": 24}),
    case("paged-bias-width", {"page": 32}, bias(1, 2, 2, 32), bias(1, 2, 2, 31)),
]

FEATURES = [
    *both("block-size", {}, {"page": 1024}, {"page": 1040}),
    case("block-size", TND, {"page": 16}, {"page": 24}),
    case("block-size", {"page": 16}, {}, {"block_size": 0}),
    case("block-table-dtype", {"page": 16}, {}, {"block_table": partial(zeros, 1, 1, dtype=int64)}),
    large("page-width", {"page": 16, "d": 512}, {"n": 127}, {"n": 128}),
    case("nz-strip", LATENT | {"order": "NZ"}, {"strip": 16}, {"strip": 32}),
    case("rope-sizes", {"rope": 64}, {"d": 128}, {"d": 192}),
    case("rope-sizes", {"layout": "BSH", "d": 128}, {"rope": 64}, {"rope": 32}),
    *both("latent-heads", LATENT, {"n": 128}, {"n": 20}),
    case("latent-heads", LATENT, {}, {"kv_n": 2}),
    case("latent-sparse-mode", LATENT, causal(3), causal(2)),
    case("rope-layout", LATENT, {"layout": "BSND"}, {"layout": "BNSD_BSND"}),
    case("padding-lengths", padding("query_padding_size"), LENGTHS, {}),
    case("padding-lengths", padding("kv_padding_size"), LENGTHS, {}),
    case("padding-dtype", LENGTHS, padding("kv_padding_size"), padding("kv_padding_size", dtype=int32)),
    case("padding-kernel", LENGTHS | padding("query_padding_size"), {}, {"page": 16}),
    case("padding-kernel", LENGTHS | padding("kv_padding_size") | {"d": 128}, {}, {"rope": 64}),
    case("sink-dtype", SINKS, sinks(), sinks(dtype=float32)),
    case("sink-dtype", SINKS | sinks(dtype=float16), {"dtype": float16}, {}),
    case("sink-features", SINKS | sinks(), {}, bias(1, 2, 2, 16, dtype=bfloat16)),
]

QUANTISED_CACHES = [
    case("cache-dtypes", INT8, {}, {"value": factor(1, 2, 16, 8, dtype=int32)}),
    case("int8-head-alignment", STACKED, {"d": 32}, {"d": 48}),
    case("int8-block-size", INT8, {"page": 32}, {"page": 48}),
    case("int8-block-size", INT8, {"page": 512}, {"page": 544}),
    case("int8-page-layout", INT8 | {"page": 32, "order": "BNSD"}, {}, {"layout": "BSND"}),
    case("int8-packed", INT8, {}, TND),
    case("int8-rope", INT8 | scales(1) | {"d": 128}, {}, {"rope": 64}),
    case("int8-precision", INT8, {"inner_precise": 1}, {"inner_precise": 2}),
    *both("cache-modes", INT8, MIXED, BY_TOKEN | {"value_antiquant_mode": 3}),
    case("cache-modes", INT8_PROMPT, BY_TOKEN, scales(2, dtype=bfloat16, mode=2)),
    case("mixed-modes", INT8 | MIXED, {}, {"dtype": bfloat16, "key_antiquant_scale": factor(1, 128, dtype=bfloat16)}),
    *both(
        "cache-offsets",
        INT8 | {"key_antiquant_offset": factor(1, 128)},
        {"value_antiquant_offset": factor(1, 128)},
        {},
    ),
    case("cache-factor-shapes", INT8, {}, {"value_antiquant_scale": factor(1)}),
    *both("cache-scale-dtype", INT8, {}, scales(1, 128, dtype=float32)),
    case("cache-scale-dtype", INT8 | BY_TOKEN, {}, {"value_antiquant_scale": factor(1, 16)}),
    *both("channel-scale-shape", INT8, scales(1, 2, 64), scales(2, 64)),
    case("int4-kernel", INT4, {}, {"s": 2}),
    case("int4-kernel", INT4 | scales(1, 16, dtype=float32, mode=1), {"d": 64}, {"d": 32}),
    case("int4-features", INT4, {}, OUTPUT),
    case("int4-features", INT4 | {"page": 64}, {"layout": "BSH"}, {}),
    case("int4-modes", INT4, {}, scales(1)),
    case("nz-query", NZ | causal(), {"s": 16}, {"s": 17}),
    case("nz-query", NZ, {}, {"d": 64} | scales(2, 1, 64, dtype=bfloat16)),
    *both("nz-settings", NZ, {"page": 512}, {"page": 256}),
    case("nz-settings", NZ, {}, {"inner_precise": 0}),
    case("nz-sparse-mode", NZ | {"s": 2}, causal(), {}),
    case("nz-sparse-mode", NZ, {}, causal()),
    *both("nz-features", NZ, {}, NZ_OFFSETS),
    case("nz-scale-shape", NZ, {}, scales(2, 128, dtype=bfloat16)),
    case("paged-scale-width", INT8 | {"page": 32}, scales(1, 32, dtype=float32, mode=1), BY_TOKEN),
    case("stacked-prompt", STACKED, {}, {"dtype": bfloat16, "antiquant_scale": factor(2, dtype=bfloat16)}),
    case("stacked-decoding", STACKED | DECODE, {}, {"antiquant_scale": factor(2, dtype=float32)}),
]

QUANTISED_QUERIES_AND_OUTPUTS = [
    *both("output-kernel", OUTPUT, {}, TND),
    case("output-scale-dtype", out_scale(1, dtype=bfloat16), {"dtype": bfloat16}, {}),
    case("output-offset", OFFSET, {}, {"quant_offset2": factor(128, dtype=float32)}),
    case("output-head-alignment", OUTPUT, {"d": 32}, {"d": 48}),
    *both("output-channels", {"softmax_lse_flag": True}, OUTPUT, out_scale(128)),
    case("output-band", OUTPUT | causal(4), {"next_tokens": 0}, {"next_tokens": -1}),
    *both("output-empty-rows", OFFSET | causal(), {"s": 16}, {"s": 17}),
    case("output-empty-rows", OFFSET | mask(2, 16), {"next_tokens": 0}, {"next_tokens": -1}),
    case("int8-query", INT8_QUERY, {}, DECODE),
    case("int8-latent", INT8_LATENT, {}, {"order": "BSH"}),
    case("int8-latent-scales", INT8_LATENT, {}, scales(1)),
]

ENFORCED = [
    case("head-counts", {}, {}, {"num_heads": 4}),
    case("head-counts", {"n": 4}, {"kv_n": 2}, {"kv_n": 3}),
    case("shapes", {}, {}, {"value": factor(1, 2, 15, 64)}),
    case("layout-name", {}, {}, {"input_layout": "SBH"}),
    case("key-dtype", {}, {}, {"cache": bfloat16}),
    case("sparse-mode", {}, causal(4), causal(5)),
    case("precision-range", {}, {"inner_precise": 3}, {"inner_precise": 4}),
    case("mask-dtype", {}, mask(2, 16, dtype=int8), mask(2, 16, dtype=float16)),
    case("mask-required", {"sparse_mode": 1}, mask(2, 16), {}),
    case("compressed-mask", causal(), {}, mask(2, 16)),
    case("mask-cover", {}, mask(2, 16), mask(1, 16)),
    case("mask-cover", prefix(), mask(2, 20), mask(2, 19)),
    case("tree-shape", LATENT | TREE, {}, mask(1, 2, 16)),
    case("tree-shape", LATENT | TREE, {"kv_s": 2}, {"kv_s": 1}),
    case("lengths", {}, {"actual_seq_lengths_kv": [16]}, {"actual_seq_lengths_kv": [17]}),
    case("lengths", {"b": 3}, {"actual_seq_lengths": [2]}, {"actual_seq_lengths": [2, 2]}),
    case("packed-lengths", TND, {}, {"actual_seq_lengths": None}),
    case("packed-lengths", TND | {"actual_seq_lengths": [1, 2]}, {"actual_seq_lengths_kv": [8, 16]}, {}),
    case("page-table", {"page": 16}, {"kv_s": 16}, {"kv_s": 17}),
    case("page-table", {"page": 16}, {}, {"actual_seq_lengths_kv": None}),
    case("page-ids", {"page": 16}, {}, {"block_table": factor(1, 1, dtype=int32)}),
    case("rope-pair", LATENT, {}, {"key_rope": None}),
    case("rope-pair", LATENT, {}, {"query_rope": factor(1, 2, 2, 64, dtype=bfloat16)}),
    case("cache-scales", INT8, {}, {"value_antiquant_scale": None}),
    case("cache-scales", INT8, {}, scales(1, 127)),
    case("cache-scales", INT8 | scales(1, 32, dtype=float32, mode=4), {"page": 32}, {}),
    case("output-scale-size", {}, out_scale(128), out_scale(64)),
    case("output-scale-size", OFFSET, {}, {"quant_scale2": None}),
    case("query-scales", INT8_QUERY, {}, {"quant_scale1": None}),
    case("query-scales", INT8_QUERY, {}, {"dtype": float16}),
    case("stacked-shape", STACKED, {}, {"antiquant_scale": factor(1)}),
    case("prefix", {}, prefix(1), prefix(2)),
    case("prefix", prefix(), {"actual_shared_prefix_len": [4]}, {"actual_shared_prefix_len": [5]}),
    case("prefix", prefix(), {}, {"page": 16}),
    case("padding-room", LENGTHS, padding("kv_padding_size", 8), padding("kv_padding_size", 9)),
    case("padding-room", LENGTHS | padding("kv_padding_size"), {}, {"page": 16}),
    case("sink-shape", SINKS, sinks(2), sinks(1)),
    case("query-mode", INT8_LATENT, {}, {"query_quant_mode": 0}),
]

CASES = [*SIZES, *LAYOUTS, *MASKS, *FEATURES, *QUANTISED_CACHES, *QUANTISED_QUERIES_AND_OUTPUTS, *ENFORCED]
