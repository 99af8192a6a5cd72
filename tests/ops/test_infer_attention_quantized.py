"""Inference attention with int8 and int4 caches, int8 queries and int8 outputs."""

import pytest
import torch
from infer_cases import (
    HEADS,
    KV_HEADS,
    SCALE,
    SIZE,
    ULPS,
    Pager,
    fused,
    fused_v2,
    in_layout,
    incremental,
    operands,
    padding_mask,
    prompt,
    reference,
)
from op_checks import HALF_TYPES, assert_identical, each_dtype, normal, rejected_by, uniform

import torch_npu

BATCH, KEYS, LENGTHS = 3, 21, [21, 0, 10]
CACHE = (BATCH, KV_HEADS, KEYS, SIZE)
PADDING = padding_mask([1] * BATCH, 1, LENGTHS, KEYS)

# For each mode, what its factors broadcast from, and the shape in which they are passed.
FACTORS = {
    "tensor": (0, (1, 1, 1, 1), (1,)),
    "channel": (0, (1, KV_HEADS, 1, SIZE), (1, KV_HEADS * SIZE)),
    "token": (1, (BATCH, 1, KEYS, 1), (1, BATCH, KEYS)),
    "head": (2, (1, KV_HEADS, 1, 1), (KV_HEADS,)),
    "head and token": (3, (BATCH, KV_HEADS, KEYS, 1), (BATCH, KV_HEADS, KEYS)),
}


def integers(shape, bits=8):
    return torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), shape, dtype=torch.int8)


def packed_int4(values):
    nibbles = (values.long() & 15).unflatten(-1, (-1, 8))
    return (nibbles << torch.arange(0, 32, 4)).sum(-1).int()


def quantized_cache(factor_shape, bits=8, dtype=torch.float32):
    """The integers, the scale, the offset, and what they stand for."""
    data = integers(CACHE, bits)
    scale, offset = uniform(factor_shape, 1, 2, dtype) / 2 ** (bits - 1), normal(factor_shape, dtype, std=2)
    return data, scale, offset, (data.double() + offset) * scale


@pytest.mark.parametrize("storage", ["BSH", "BNSD", "paged BSH", "paged NZ"])
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(("key_kind", "value_kind"), [*((kind, kind) for kind in FACTORS), ("channel", "token")])
def test_each_mode_of_factors(key_kind, value_kind, bits, storage):
    query, pager = normal((BATCH, HEADS, 1, SIZE), torch.bfloat16), Pager(BATCH, KEYS, 8)
    paged, layout = storage.startswith("paged"), "BSH" if "BSH" in storage else "BNSD"
    settings = {"input_layout": layout, "actual_seq_lengths_kv": LENGTHS, "block_table": pager.table if paged else None}
    meant = []
    for name, kind in [("key", key_kind), ("value", value_kind)]:
        mode, broadcast, passed = FACTORS[kind]
        data, scale, offset, values = quantized_cache(broadcast, bits)
        data = pager(data, storage.split()[1]) if paged else in_layout(data, layout)
        settings |= {
            name: packed_int4(data) if bits == 4 else data,
            f"{name}_antiquant_scale": scale.view(passed),
            f"{name}_antiquant_offset": offset.view(passed),
            f"{name}_antiquant_mode": mode,
        }
        meant.append(values)
    out, _ = fused(in_layout(query, layout), **settings)
    reference(query, *meant, PADDING).map(lambda tensor: in_layout(tensor, layout)).check(out, torch.bfloat16)


@pytest.mark.parametrize("pages", ["BNSD", "NZ"])
@pytest.mark.parametrize(("mode", "heads"), [(4, 1), (5, KV_HEADS)])
def test_factors_in_pages(mode, heads, pages):
    query, pager = normal((BATCH, HEADS, 1, SIZE), torch.float16), Pager(BATCH, KEYS, 8)
    settings, meant = {"block_table": pager.table, "actual_seq_kvlen": LENGTHS}, []
    for name in ("key", "value"):
        data, scale, offset, values = quantized_cache((BATCH, heads, KEYS, 1))
        settings |= {
            name: pager(data, pages),
            f"dequant_scale_{name}": pager(scale, "BNSD").squeeze(),
            f"dequant_offset_{name}": pager(offset, "BNSD").squeeze(),
            f"{name}_quant_mode": mode,
        }
        meant.append(values)
    reference(query, *meant, PADDING).check(fused_v2(query, **settings)[0], torch.float16)


@each_dtype(dtypes=HALF_TYPES)
@pytest.mark.parametrize("kind", ["tensor", "channel", "token"])
@pytest.mark.parametrize("queries", [1, 20])
def test_stacked_factors(queries, kind, dtype):
    mode, broadcast, passed = FACTORS[kind]
    query = normal((BATCH, HEADS, queries, SIZE), dtype)
    data, scales, offsets, meant = zip(*(quantized_cache(broadcast, dtype=dtype) for _ in range(2)), strict=True)
    scale, offset = (torch.cat([each.view(passed) for each in pair]) for pair in (scales, offsets))
    out, _ = fused(query, *data, antiquant_scale=scale, antiquant_offset=offset, antiquant_mode=mode)
    reference(query, *meant).check(out, dtype)
    if mode == 0:
        symmetric = [values.double() * each for values, each in zip(data, scales, strict=True)]
        reference(query, *symmetric).check(incremental(query, *data, antiquant_scale=scale), dtype)
    own = {"key_antiquant_scale": torch.tensor([0.01]), "value_antiquant_scale": torch.tensor([0.02])}
    assert_identical(fused(query, *data, antiquant_scale=scale, **own)[0], fused(query, *data, **own)[0])


def test_token_factors_span_a_shared_prefix_and_left_padding():
    query = normal((BATCH, HEADS, 1, SIZE))
    scale = uniform((BATCH, KEYS), 0.01, 0.02)
    data = integers(CACHE)
    data[:, :, :5] = data[:1, :, :5].clone()
    meant = data.double() * scale.view(BATCH, 1, KEYS, 1)
    factors = {"antiquant_scale": torch.stack([scale, scale]), "antiquant_mode": 1}
    prefix, rest = data[:1, :, :5], data[:, :, 5:]
    out, _ = fused(query, rest, rest, key_shared_prefix=prefix, value_shared_prefix=prefix, **factors)
    reference(query, meant, meant).check(out, torch.float32)
    out, _ = fused(query, data, data, actual_seq_lengths_kv=LENGTHS, kv_padding_size=torch.tensor([0]), **factors)
    reference(query, meant, meant, PADDING.flip(-1)).check(out, torch.float32)


def assert_quantized(out, expected, scale, offset=0.0):
    """Each element is the nearest integer, or a neighbour of a value that is within rounding error of a tie."""
    exact = (expected.out * scale + offset).clamp(-128, 127)
    slack = ULPS * torch.finfo(torch.float32).eps * (expected.magnitude * scale + 128)
    assert out.dtype == torch.int8
    assert ((out.cpu() - exact).abs() <= 0.5 + slack).all()


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (1, HEADS, 1, SIZE)])
def test_int8_outputs(shape):
    tensors = operands(BATCH, 5, KEYS, torch.bfloat16)
    scale, offset = uniform(shape, 50, 400), normal(shape, std=9)
    expected = reference(*tensors, padding_mask([5, 5, 2], 5, LENGTHS, KEYS))
    arranged = [in_layout(tensor, "BSH") for tensor in tensors]
    lengths = {"actual_seq_lengths": [5, 5, 2], "actual_seq_lengths_kv": LENGTHS}
    out, _ = fused(
        *arranged, input_layout="BSH", quant_scale2=scale.flatten(), quant_offset2=offset.flatten(), **lengths
    )
    assert_quantized(out.unflatten(2, (HEADS, SIZE)).transpose(1, 2), expected, scale, offset)
    assert {-128, 127} <= set(out.flatten().tolist())
    assert_quantized(prompt(*tensors, quant_scale2=scale, **lengths), expected, scale)
    out, _ = fused_v2(*tensors, quant_scale_out=scale.bfloat16(), out_dtype=torch.int8)
    assert_quantized(out, reference(*tensors), scale.bfloat16())


@pytest.mark.parametrize("packed", [None, torch.int64, torch.uint64])
def test_int8_queries_with_a_scale_for_each_product(packed):
    query, key, value = integers((BATCH, HEADS, 5, SIZE)), integers(CACHE), integers(CACHE)
    # These fit the 19 bits that the chip's matrix unit keeps.
    first, weights, second = torch.tensor([3 / 2**14]), torch.tensor([127.0]), torch.tensor([5 / 2**15])
    expected = reference(query, key, value.double() * weights * second, scale=SCALE * first.item())
    first, second = (each.view(torch.int32).long().view(packed) if packed else each for each in (first, second))
    out = prompt(query, key, value, deq_scale1=first, quant_scale1=weights, deq_scale2=second)
    expected.check(out, torch.float16)
    scales = {"dequant_scale1": first, "quant_scale1": weights, "dequant_scale2": second}
    assert_quantized(fused(query, key, value, quant_scale2=torch.tensor([40.0]), **scales)[0], expected, 40)


@pytest.mark.parametrize("layout", ["BSH", "BNSD", "TND"])
def test_int8_latent_attention_scales_the_rotary_part_too(layout):
    query, latent = integers((BATCH, HEADS, 2, SIZE)), integers(CACHE)
    query_rope = normal((BATCH, HEADS, 2, 8), torch.bfloat16, std=4000)
    key_rope = normal((BATCH, KV_HEADS, KEYS, 8), torch.bfloat16)
    query_scale, cache_scale = uniform((BATCH, HEADS, 2, 1), 0.01, 0.02), torch.tensor([0.0123])
    pager = Pager(BATCH, KEYS, 8)
    cache = pager(latent, "NZ").npu()

    def arranged(tensor):
        return in_layout(tensor, layout, [2] * BATCH)

    out, _ = fused_v2(
        arranged(query),
        cache,
        cache,
        query_rope=arranged(query_rope),
        key_rope=pager(key_rope, "NZ"),
        dequant_scale_query=arranged(query_scale).squeeze(-1),
        dequant_scale_key=cache_scale,
        dequant_scale_value=cache_scale,
        query_quant_mode=3,
        block_table=pager.table,
        actual_seq_qlen=[2, 4, 6] if layout == "TND" else None,
        actual_seq_kvlen=LENGTHS,
        input_layout=layout,
    )
    queries = torch.cat([query.double(), query_rope], -1) * query_scale
    keys = torch.cat([latent.double(), key_rope], -1) * cache_scale
    reference(queries, keys, latent.double() * cache_scale, PADDING).map(arranged).check(out, torch.bfloat16)


ONE = torch.ones(1)
SCALES = {"dequant_scale_key": ONE, "dequant_scale_value": ONE}
INT8_QUERY = {"query": integers((BATCH, HEADS, 1, SIZE)), "query_quant_mode": 3, **SCALES}


def test_int8_queries_choose_their_output_dtype():
    settings = {"key": integers(CACHE), "value": integers(CACHE), "dequant_scale_query": torch.ones(BATCH, HEADS, 1)}
    assert fused_v2(**INT8_QUERY, **settings)[0].dtype == torch.float16
    assert fused_v2(**INT8_QUERY, **settings, out_dtype=torch.bfloat16, key_dtype=torch.int8)[0].dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "expected dequant_scale_key with key"),
        ({"dequant_scale_key": ONE}, "expected dequant_scale_value with value"),
        (SCALES | {"key": normal(CACHE)}, "no dequant_scale_key unless"),
        (SCALES | {"dequant_scale_key": torch.ones(SIZE)}, "1 or 48 elements"),
        (SCALES | {"dequant_offset_key": ONE.int()}, "dequant_offset_key to be"),
        (SCALES | {"key_quant_mode": -1}, "from 0 to 5"),
        (SCALES | {"dequant_scale_key": torch.ones(BATCH, KEYS - 1), "key_quant_mode": 1}, r"shape \[3, 21\]"),
        (SCALES | {"dequant_scale_key": torch.ones(KV_HEADS, BATCH, KEYS), "key_quant_mode": 3}, "to have shape"),
        (SCALES | {"dequant_scale_key": torch.ones(BATCH, KEYS), "key_quant_mode": 4}, "expected a block_table"),
        (SCALES | {"dequant_scale_query": ONE}, "unless query is int8"),
        (SCALES | {"quant_offset_out": ONE}, "expected quant_scale_out with"),
        (SCALES | {"quant_scale_out": torch.ones(SIZE)}, "1 or 144 elements"),
        (SCALES | {"out_dtype": torch.float16}, "out_dtype to be"),
        (SCALES | {"learnable_sink": ONE}, "learnable_sink to have shape"),
        (INT8_QUERY, "expected dequant_scale_query with"),
        (INT8_QUERY | {"dequant_scale_query": ONE}, "dequant_scale_query to have shape"),
    ],
)
def test_refuses(settings, message):
    arguments = {"query": normal((BATCH, HEADS, 1, SIZE)), "key": integers(CACHE), "value": integers(CACHE)}
    with rejected_by(f"npu_fused_infer_attention_score_v2: .*{message}"):
        fused_v2(**arguments | settings)


def test_the_first_operator_refuses_incomplete_scales():
    query, cache = normal((BATCH, HEADS, 2, SIZE)), integers(CACHE)
    with rejected_by("stack the key's on the value's"):
        fused(query, cache, cache, antiquant_scale=ONE)
    with rejected_by("expected dequant_scale2 with an int8 query"):
        fused(query.char(), cache, cache, dequant_scale1=ONE, quant_scale1=ONE)
    with rejected_by("no dequant_scale1 unless query is int8"):
        fused(query, cache, cache, dequant_scale1=ONE)


@pytest.mark.parametrize(
    "settings",
    [
        {"key_quant_mode": 6},
        {"key_dtype": torch_npu.hifloat8},
        {"key_dtype": torch_npu.int4},
        {"quant_scale_out": ONE, "out_dtype": torch.float8_e5m2},
        {"key": torch.zeros(CACHE).to(torch.float8_e4m3fn)},
        INT8_QUERY | {"dequant_scale_query": ONE, "query_quant_mode": 7},
    ],
)
def test_modes_of_other_chips_are_not_implemented(settings):
    arguments = {"query": normal((BATCH, HEADS, 1, SIZE)), "key": integers(CACHE), "value": integers(CACHE), **SCALES}
    with pytest.raises(NotImplementedError, match="npu_fused_infer_attention_score_v2"):
        fused_v2(**arguments | settings)
