"""The fused-infer, prompt and incremental attention operators on floating tensors."""

import itertools
import math
import random

import pytest
import torch
from infer_cases import (
    HEADS,
    KV_HEADS,
    SCALE,
    SIZE,
    Pager,
    band_mask,
    call,
    compressed_mask,
    fused,
    fused_v2,
    in_layout,
    incremental,
    operands,
    padding_mask,
    prompt,
    reference,
)
from op_checks import arrange, assert_identical, each_dtype, normal, rejected_by
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import torch_npu

FLOAT = torch.float32
QUERY_LENGTHS, KEY_LENGTHS = [7, 0, 19, 4], [33, 5, 12, 0]
SHIFTS = [keys - queries for queries, keys in zip(QUERY_LENGTHS, KEY_LENGTHS, strict=True)]
LENGTHS = {"actual_seq_lengths": QUERY_LENGTHS, "actual_seq_lengths_kv": KEY_LENGTHS}
PADDING = padding_mask(QUERY_LENGTHS, 19, KEY_LENGTHS, 33)


@pytest.fixture(scope="module")
def triangle():
    return compressed_mask().npu()


def ends(lengths):
    return list(itertools.accumulate(lengths))


@each_dtype()
@pytest.mark.parametrize("queries", [1, 37])
def test_the_four_operators_agree_with_the_reference(dtype, queries):
    tensors = operands(2, queries, 150, dtype)
    expected = reference(*tensors)
    for out, lse in [fused(*tensors, softmax_lse_flag=True), fused_v2(*tensors, return_softmax_lse=True)]:
        expected.check(out, dtype, lse)
    expected.check(prompt(*tensors), dtype)
    expected.check(incremental(*tensors), dtype)
    assert fused(*tensors)[1].shape == (0,)


@pytest.mark.parametrize(
    "layout", ["BSH", "BSND", "BNSD", "BSH_BNSD", "BSND_BNSD", "BNSD_BSND", "BSH_NBSD", "BSND_NBSD", "BNSD_NBSD"]
)
def test_padded_layouts(layout):
    tensors = operands(4, 19, 33, value_size=10)
    arranged = [in_layout(tensor, layout.split("_")[0]) for tensor in tensors]
    out, lse = fused(*arranged, input_layout=layout, softmax_lse_flag=True, **LENGTHS)
    expected = reference(*tensors, PADDING)
    written = expected.map(lambda tensor: in_layout(tensor, layout.split("_")[-1]))
    written.lse = expected.lse
    written.check(out, FLOAT, lse)
    assert out.is_contiguous()


def test_one_unbatched_sequence_and_a_sloppy_layout_name():
    tensors = operands(1, 5, 9)
    out, _ = fused(*(tensor[0] for tensor in tensors), input_layout=" nsd ")
    reference(*tensors).check(out.unsqueeze(0), FLOAT)


@pytest.mark.parametrize("layout", ["TND", "NTD", "TND_NTD", "NTD_TND"])
def test_packed_layouts(layout, triangle):
    query, *caches = operands(4, 19, 33, value_size=10)
    out, lse = fused(
        in_layout(query, layout[:3], QUERY_LENGTHS),
        *(in_layout(cache, layout[:3], KEY_LENGTHS) for cache in caches),
        input_layout=layout,
        actual_seq_lengths=ends(QUERY_LENGTHS),
        actual_seq_lengths_kv=ends(KEY_LENGTHS),
        atten_mask=triangle,
        sparse_mode=3,
        softmax_lse_flag=True,
    )
    expected = reference(query, *caches, PADDING | band_mask(19, 33, SHIFTS))
    out = out if layout.endswith("TND") else out.transpose(0, 1)
    expected.map(lambda tensor: in_layout(tensor, "TND", QUERY_LENGTHS)).check(out, FLOAT, lse)


def test_tokens_after_the_last_sequence_give_zeros():
    tensors = operands(1, 9, 9)
    packed = [in_layout(tensor, "TND", [9]) for tensor in tensors]
    lengths = {"actual_seq_lengths": [6], "actual_seq_lengths_kv": [7]}
    out, lse = fused(*packed, input_layout="TND", softmax_lse_flag=True, **lengths)
    expected = reference(*tensors, padding_mask([6], 9, [7], 9))
    expected.map(lambda tensor: in_layout(tensor, "TND", [9])).check(out, FLOAT, lse)


@pytest.mark.parametrize(("lengths", "used"), [([4], [4, 4]), ([4, 2, 99], [4, 2]), ([], [9, 9])])
def test_one_length_serves_all_and_spare_ones_are_ignored(lengths, used):
    tensors = operands(2, 1, 9)
    expected = reference(*tensors, padding_mask([1, 1], 1, used, 9))
    # Decoding ignores the lengths of its queries, and the incremental operator gives that name to those of the keys.
    expected.check(fused(*tensors, actual_seq_lengths=[5, 0], actual_seq_lengths_kv=lengths)[0], FLOAT)
    expected.check(incremental(*tensors, actual_seq_lengths=lengths), FLOAT)


@pytest.mark.parametrize(
    ("mode", "tokens", "band"),
    [
        (2, (3, 1), ([0], math.inf, 0)),
        (3, (3, 1), (SHIFTS, math.inf, 0)),
        (4, (3, 1), (SHIFTS, 3, 1)),
        (4, (5, -2), (SHIFTS, 5, -2)),
        (4, (-1, 2**63 - 1), (SHIFTS, -1, math.inf)),
    ],
)
def test_compressed_masks(mode, tokens, band, triangle):
    tensors = operands(4, 19, 33)
    expected = reference(*tensors, PADDING | band_mask(19, 33, *band))
    settings = {"pre_tokens": tokens[0], "next_tokens": tokens[1], **LENGTHS}
    out, lse = fused(*tensors, atten_mask=triangle, sparse_mode=mode, softmax_lse_flag=True, **settings)
    expected.check(out, FLOAT, lse)
    for prompt_mode in (mode, mode + 10):
        expected.check(prompt(*tensors, atten_mask=triangle[None, None], sparse_mode=prompt_mode, **settings), FLOAT)


@pytest.mark.parametrize("mode", [2, 3, 4])
def test_a_compressed_mask_must_be_the_triangle(mode, triangle):
    for mask in (~triangle, triangle.T):
        with rejected_by("npu_fused_infer_attention_score: .*True above its diagonal"):
            fused(*operands(1, 5, 9), atten_mask=mask, sparse_mode=mode)


def test_a_windowed_call_as_vllm_ascend_makes_it(triangle):
    """Its lengths are tensors, and some of its versions draw the window into the compressed mask."""
    query, *caches = operands(4, 19, 33)
    pager = Pager(4, 33, 8)
    out, _ = torch_npu.npu_fused_infer_attention_score_v2(
        in_layout(query, "TND", QUERY_LENGTHS).npu(),
        *(pager(cache, "BSH").npu() for cache in caches),
        num_query_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        input_layout="TND",
        pre_tokens=4,
        next_tokens=0,
        atten_mask=triangle | torch.ones_like(triangle).tril_(-5),
        sparse_mode=4,
        softmax_scale=SCALE,
        block_table=pager.table.npu(),
        block_size=8,
        actual_seq_qlen=torch.tensor(QUERY_LENGTHS).cumsum(0),
        actual_seq_kvlen=torch.tensor(KEY_LENGTHS, dtype=torch.int32),
    )
    expected = reference(query, *caches, PADDING | band_mask(19, 33, SHIFTS, 4))
    expected.map(lambda tensor: in_layout(tensor, "TND", QUERY_LENGTHS)).check(out, FLOAT)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.uint8])
@pytest.mark.parametrize("shape", [(19, 33), (1, 32, 64), (4, 19, 33), (4, 1, 19, 40), (1, HEADS, 19, 33)])
def test_whole_masks(shape, dtype):
    tensors = operands(4, 19, 33)
    mask = torch.rand(shape) < 0.4
    mask[..., 2, :] = True
    hidden = PADDING | (mask.unsqueeze(1) if len(shape) == 3 else mask)[..., :19, :33]
    settings = {"atten_mask": mask.to(dtype), "pre_tokens": 4, "next_tokens": 2, "softmax_lse_flag": True, **LENGTHS}
    for mode, band in [(0, band_mask(19, 33, [0], 4, 2)), (1, False)]:
        out, lse = fused(*tensors, sparse_mode=mode, **settings)
        reference(*tensors, hidden | band).check(out, FLOAT, lse)


def test_the_band_applies_only_with_a_mask():
    tensors = operands(1, 9, 9)
    reference(*tensors).check(prompt(*tensors, pre_tokens=1), FLOAT)
    nothing = torch.zeros(9, 9, dtype=torch.bool)
    reference(*tensors, band_mask(9, 9, [0])).check(prompt(*tensors, atten_mask=nothing), FLOAT)


@pytest.mark.parametrize("shape", [(3, 9), (3, 1, 9), (3, 1, 1, 16)])
def test_decoding_has_a_mask_row_for_each_sequence_and_no_band(shape):
    tensors = operands(3, 1, 9)
    mask = torch.rand(shape) < 0.4
    expected = reference(*tensors, mask.view(3, 1, 1, -1)[..., :9])
    expected.check(incremental(*tensors, atten_mask=mask), FLOAT)
    for mode in range(5):
        expected.check(fused(*tensors, atten_mask=mask, sparse_mode=mode, pre_tokens=1, next_tokens=0)[0], FLOAT)


@pytest.mark.parametrize("shape", [(4, HEADS, 19, 33), (1, HEADS, 20, 64)])
def test_pse_shift_is_added_after_scaling(shape, triangle):
    tensors = operands(4, 19, 33, torch.bfloat16)
    bias = normal(shape, torch.bfloat16)
    expected = reference(*tensors, PADDING | band_mask(19, 33, SHIFTS), bias[..., :19, :33].double())
    expected.check(fused(*tensors, pse_shift=bias, atten_mask=triangle, sparse_mode=3, **LENGTHS)[0], torch.bfloat16)


def test_left_padding_moves_the_mask_and_the_bias_along(triangle):
    tensors = operands(4, 21, 36)
    first_queries, first_keys = [19 - each for each in QUERY_LENGTHS], [33 - each for each in KEY_LENGTHS]
    padding = padding_mask(QUERY_LENGTHS, 21, KEY_LENGTHS, 36, first_queries, first_keys)
    mask, bias = torch.rand(4, 1, 21, 36) < 0.3, normal((1, HEADS, 21, 36))
    settings = {"query_padding_size": torch.tensor([2]), "kv_padding_size": torch.tensor([3]), **LENGTHS}
    out, lse = fused(*tensors, atten_mask=mask, pse_shift=bias, next_tokens=0, softmax_lse_flag=True, **settings)
    reference(*tensors, padding | mask, bias).check(out, FLOAT, lse)
    out, _ = fused(*tensors, atten_mask=triangle, sparse_mode=3, **settings)
    reference(*tensors, padding | band_mask(21, 36, [33 - 19])).check(out, FLOAT)


@pytest.mark.parametrize(
    ("padding", "lengths", "first"), [(-5, [9, 2], [0, 7]), (3, [0, 2], [0, 4]), (2**63 - 1, [0, 0], [0, 0])]
)
def test_left_padding_in_decoding_empties_a_sequence_that_starts_too_early(padding, lengths, first):
    tensors = operands(2, 1, 9)
    out = incremental(*tensors, actual_seq_lengths=[9, 2], kv_padding_size=torch.tensor([padding]))
    reference(*tensors, padding_mask([1, 1], 1, lengths, 9, None, first)).check(out, FLOAT)


@pytest.mark.parametrize("pages", ["BSH", "BNSD", "NZ"])
@pytest.mark.parametrize("layout", ["BSH", "BNSD", "TND"])
def test_paged_prompts(layout, pages, triangle):
    query, *caches = operands(4, 19, 33, torch.float16, value_size=16)
    pager = Pager(4, 33, 8)
    out, _ = fused_v2(
        in_layout(query, layout, QUERY_LENGTHS),
        *(pager(cache, pages) for cache in caches),
        input_layout=layout,
        block_table=pager.table,
        block_size=8,
        actual_seq_qlen=ends(QUERY_LENGTHS) if layout == "TND" else QUERY_LENGTHS,
        actual_seq_kvlen=KEY_LENGTHS,
        atten_mask=triangle,
        sparse_mode=3,
    )
    expected = reference(query, *caches, PADDING | band_mask(19, 33, SHIFTS))
    expected.map(lambda tensor: in_layout(tensor, layout, QUERY_LENGTHS)).check(out, torch.float16)


@pytest.mark.parametrize(("layout", "window"), [("BSH", 6), ("BNSD", math.inf)])
def test_paged_decoding_has_a_window_only_in_the_layout_bsh(layout, window):
    query, *caches = operands(4, 1, 33)
    pager = Pager(4, 33, 8)
    tensors = [in_layout(query, layout), *(pager(cache, layout) for cache in caches)]
    settings = {"input_layout": layout, "block_table": pager.table, "block_size": 8}
    padding = padding_mask([1] * 4, 1, KEY_LENGTHS, 33)
    outside = band_mask(1, 33, [keys - 1 for keys in KEY_LENGTHS], window - 1)
    for out, hidden in [
        (incremental(*tensors, actual_seq_lengths=KEY_LENGTHS, **settings), padding),
        (fused(*tensors, actual_seq_lengths_kv=KEY_LENGTHS, pre_tokens=6, **settings)[0], padding | outside),
    ]:
        reference(query, *caches, hidden).map(lambda tensor: in_layout(tensor, layout)).check(out, FLOAT)


@pytest.mark.parametrize("pages", [None, "BSH", "NZ"])
@pytest.mark.parametrize("layout", ["BSND", "TND"])
def test_rope_extends_the_queries_and_keys(layout, pages):
    query, key, _ = operands(4, 19, 33, torch.bfloat16)
    query_rope, key_rope = normal((4, HEADS, 19, 8), torch.bfloat16), normal((4, KV_HEADS, 33, 8), torch.bfloat16)
    pager, packed = Pager(4, 33, 8), layout == "TND"
    latent, rope = ((pager(each, pages) if pages else in_layout(each, layout, KEY_LENGTHS)) for each in (key, key_rope))
    latent = latent.npu()
    out, _ = fused(
        in_layout(query, layout, QUERY_LENGTHS),
        latent,
        latent,
        query_rope=in_layout(query_rope, layout, QUERY_LENGTHS),
        key_rope=rope,
        input_layout=layout,
        block_table=pager.table if pages else None,
        actual_seq_lengths=ends(QUERY_LENGTHS) if packed else QUERY_LENGTHS,
        actual_seq_lengths_kv=ends(KEY_LENGTHS) if packed and not pages else KEY_LENGTHS,
    )
    expected = reference(torch.cat([query, query_rope], -1), torch.cat([key, key_rope], -1), key, PADDING)
    expected.map(lambda tensor: in_layout(tensor, layout, QUERY_LENGTHS)).check(out, torch.bfloat16)


@pytest.mark.parametrize("layout", ["BNSD", "TND"])
def test_tree_masks_cover_the_last_keys(layout):
    query_lengths, key_lengths = [4, 2], [9, 2]
    query, *caches = operands(2, 4, 9)
    trees = torch.rand(2, 4, 4) < 0.5
    hidden = padding_mask(query_lengths, 4, key_lengths, 9)
    hidden[0, 0, :, 5:] = trees[0]
    hidden[1, 0, :2, :2] = trees[1, :2, :2]
    packed = layout == "TND"
    out, _ = fused_v2(
        in_layout(query, layout, query_lengths),
        *(in_layout(cache, layout, key_lengths) for cache in caches),
        input_layout=layout,
        actual_seq_qlen=ends(query_lengths) if packed else query_lengths,
        actual_seq_kvlen=ends(key_lengths) if packed else key_lengths,
        atten_mask=torch.cat([trees[0].flatten(), trees[1, :2, :2].flatten()]) if packed else trees,
        sparse_mode=9,
    )
    reference(query, *caches, hidden).map(lambda tensor: in_layout(tensor, layout, query_lengths)).check(out, FLOAT)


@pytest.mark.parametrize("layout", ["BSH", "BNSD"])
@pytest.mark.parametrize("length", [None, 0, 4])
def test_a_shared_prefix_comes_before_each_sequence(layout, length, triangle):
    query, *caches = operands(4, 19, 33)
    _, *prefixes = operands(1, 1, 6)
    used = 6 if length is None else length
    whole = [
        torch.cat([prefix[:, :, :used].expand(4, -1, -1, -1), cache], 2)
        for prefix, cache in zip(prefixes, caches, strict=True)
    ]
    hidden = padding_mask(QUERY_LENGTHS, 19, [used + keys for keys in KEY_LENGTHS], used + 33)
    hidden |= band_mask(19, used + 33, [used + shift for shift in SHIFTS])
    out, _ = fused(
        *(in_layout(tensor, layout) for tensor in (query, *caches)),
        key_shared_prefix=in_layout(prefixes[0], layout),
        value_shared_prefix=in_layout(prefixes[1], layout),
        actual_shared_prefix_len=None if length is None else [length],
        input_layout=layout,
        atten_mask=triangle,
        sparse_mode=3,
        **LENGTHS,
    )
    reference(query, *whole, hidden).map(lambda tensor: in_layout(tensor, layout)).check(out, FLOAT)


@pytest.mark.parametrize("seed", range(24))
def test_random_paged_batches(seed, triangle):
    """Sequences of a few rows and of many take different kernels, whose blocks these sizes straddle."""
    rng = random.Random(seed)
    dtype = rng.choice([FLOAT, torch.float16, torch.bfloat16])
    batch, kv_heads, group = rng.randint(1, 4), rng.choice([1, 2, 3, 11]), rng.choice([1, 2, 3, 5])
    size, value_size = (rng.choice([1, 16, 20, 48]) for _ in range(2))
    query_lengths = [rng.choice([1, 1, 2, 3, 9, 41]) for _ in range(batch)]
    key_lengths = [rng.choice([0, 1, 31, 33, 100, 200]) for _ in range(batch)]
    queries, keys, window = max(query_lengths), max(key_lengths) + 1, rng.choice([0, 7, 70, 999])
    query = normal((batch, kv_heads * group, queries, size), dtype)
    caches = [normal((batch, kv_heads, keys, each), dtype) for each in (size, value_size)]
    pager, pages = Pager(batch, keys, rng.choice([1, 5, 16, 128])), rng.choice(["BSH", "BNSD"])
    out, lse = fused(
        in_layout(query, "TND", query_lengths),
        *(pager(cache, pages) for cache in caches),
        input_layout="TND",
        num_heads=kv_heads * group,
        num_key_value_heads=kv_heads,
        block_table=pager.table,
        actual_seq_lengths=ends(query_lengths),
        actual_seq_lengths_kv=key_lengths,
        atten_mask=triangle,
        sparse_mode=4,
        pre_tokens=window,
        next_tokens=0,
        softmax_lse_flag=True,
    )
    shifts = [length - count for count, length in zip(query_lengths, key_lengths, strict=True)]
    hidden = padding_mask(query_lengths, queries, key_lengths, keys) | band_mask(queries, keys, shifts, window)
    expected = reference(query, *caches, hidden)
    expected.map(lambda tensor: in_layout(tensor, "TND", query_lengths)).check(out, dtype, lse)


@pytest.mark.parametrize("queries", [1, 19])
@pytest.mark.parametrize("spoiled", range(3), ids=["query", "key", "value"])
def test_nan_reaches_the_rows_that_read_it(spoiled, queries):
    tensors = operands(2, queries, 250)
    tensors[spoiled][1, 1, 0, 3] = math.nan
    assert torch.equal(fused(*tensors)[0].isnan().cpu(), reference(*tensors).out.isnan())


def test_sinks_take_a_share_of_each_row():
    tensors, sinks = operands(2, 5, 9, torch.bfloat16), normal(HEADS, torch.bfloat16, mean=2)
    out, lse = fused_v2(*tensors, learnable_sink=sinks, actual_seq_kvlen=[9, 0], return_softmax_lse=True)
    reference(*tensors, padding_mask([5, 5], 5, [9, 0], 9), sinks=sinks).check(out, torch.bfloat16, lse)


@pytest.mark.parametrize("shape", [(0, 3, 5), (2, 0, 5), (2, 3, 0)])
def test_empty_operands(shape):
    tensors = operands(*shape)
    out, lse = fused(*tensors, softmax_lse_flag=True)
    reference(*tensors).check(out, FLOAT, lse)


@pytest.mark.parametrize("layout", ["offset", "stepped", "padded_rows", "reversed_dims"])
def test_strided_operands(layout):
    tensors = operands(2, 5, 9)
    out, _ = fused(*(arrange(in_layout(tensor, "BSH"), layout) for tensor in tensors), input_layout="BSH")
    reference(*tensors).map(lambda tensor: in_layout(tensor, "BSH")).check(out, FLOAT)


@pytest.mark.parametrize(
    ("suffix", "heads", "flag"),
    [("", "num_heads", "softmax_lse_flag"), ("_v2", "num_query_heads", "return_softmax_lse")],
)
def test_out_overloads_with_outputs_allocated_beforehand(suffix, heads, flag):
    name = f"npu_fused_infer_attention_score{suffix}"
    operator = getattr(torch_npu, name)
    query, key, value = tensors = [tensor.npu() for tensor in operands(2, 5, 9, value_size=7)]
    settings = {heads: HEADS, "num_key_value_heads": KV_HEADS, "input_layout": "BNSD_BSND", flag: True}
    expected = operator(*tensors, **settings)
    outs = getattr(torch_npu, f"_{name}_infer_output")(query, value, **settings)
    workspace = getattr(torch_npu, f"_{name}_get_max_workspace")(query, key, value, **settings)
    results = operator.out(*tensors, **settings, workspace=workspace, out=outs)
    for result, out, wanted in zip(results, outs, expected, strict=True):
        assert result is out
        assert_identical(out, wanted)

    strided, unused = arrange(torch.zeros(outs[0].shape), "stepped"), torch.ones(1, dtype=torch.float16).npu()
    operator.out(*tensors, **settings | {flag: False}, out=[strided, unused])
    assert_identical(strided, expected[0])
    assert unused.item() == 1
    for bad in ([outs[0]], [outs[0], unused], [outs[0][:1], outs[1]], [outs[0].cpu(), outs[1]]):
        with rejected_by(name):
            operator.out(*tensors, **settings, out=bad)


def test_shapes_stay_symbolic():
    with FakeTensorMode(shape_env=ShapeEnv()) as mode:
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            real = [torch.empty(3, positions, heads * 8) for positions, heads in [(5, HEADS), (7, KV_HEADS)]]
        query, key = (mode.from_tensor(tensor, static_shapes=False) for tensor in real)
        out, lse = torch_npu.npu_fused_infer_attention_score(
            query,
            key,
            key,
            num_heads=HEADS,
            num_key_value_heads=KV_HEADS,
            actual_seq_lengths_kv=[key.shape[1]],
            softmax_lse_flag=True,
        )
    assert isinstance(out.shape[1], torch.SymInt)
    assert out.shape[1].node.expr == lse.shape[2].node.expr == query.shape[1].node.expr
    assert query.shape[1].node.expr.is_symbol


def flags(*shape):
    return torch.zeros(shape, dtype=torch.bool)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"input_layout": "SBH"}, "input_layout to be one of"),
        ({"input_layout": "BSH"}, "dimensions BSH"),
        ({"num_heads": 0}, "positive multiple"),
        ({"num_heads": 4}, "hold 4 heads"),
        ({"num_key_value_heads": 4}, "positive multiple"),
        ({"num_key_value_heads": 0}, "hold 6 heads"),
        ({"key": torch.zeros(3, KV_HEADS, 8, SIZE)}, "expected key to have"),
        ({"value": torch.zeros(2, KV_HEADS, 9, SIZE)}, "expected value to have"),
        ({"key": torch.zeros(3, KV_HEADS, 9, SIZE).half()}, "like query"),
        ({"query": torch.zeros(3, HEADS, 5, SIZE).long()}, "expected query to be"),
        ({"inner_precise": 4}, "inner_precise"),
        ({"actual_seq_lengths": [1, 2]}, "1 or at least 3"),
        ({"actual_seq_lengths": [6]}, "from 0 to 5"),
        ({"actual_seq_lengths_kv": [1, -1, 1]}, "from 0 to 9"),
        ({"actual_seq_lengths_kv": [8], "kv_padding_size": torch.tensor([2])}, "add up to at most 9"),
        ({"actual_seq_lengths": [2], "query_padding_size": torch.tensor([1, 1])}, "one integer"),
        ({"sparse_mode": 5}, "sparse_mode to be"),
        ({"sparse_mode": -(2**63)}, "sparse_mode to be"),
        ({"sparse_mode": 3}, "expected an atten_mask"),
        ({"sparse_mode": 3, "atten_mask": flags(5, 9)}, "2048"),
        ({"sparse_mode": 9, "atten_mask": flags(3, 5, 9)}, "atten_mask to have shape"),
        ({"sparse_mode": 9, "atten_mask": flags(3, 5, 5), "actual_seq_lengths_kv": [4]}, "as many keys"),
        ({"atten_mask": torch.zeros(5, 9)}, "bool, uint8 or int8"),
        ({"atten_mask": flags(9)}, "2 to 4 dimensions"),
        ({"atten_mask": flags(5, 8)}, "cover scores"),
        ({"atten_mask": flags(2, 5, 9)}, "cover scores"),
        ({"pse_shift": torch.zeros(1, 2, 5, 9)}, "cover scores"),
        ({"query_rope": torch.zeros(3, HEADS, 5, 8)}, "both or neither"),
        ({"query_rope": torch.zeros(3, HEADS, 5, 8), "key_rope": torch.zeros(3, KV_HEADS, 9, 4)}, "key_rope to have"),
        ({"key_shared_prefix": torch.zeros(1, KV_HEADS, 2, SIZE)}, "both or neither"),
        (dict.fromkeys(["key_shared_prefix", "value_shared_prefix"], torch.zeros(3, KV_HEADS, 2, SIZE)), "prefix"),
        ({"block_table": torch.zeros(3, 1).int()}, "actual_seq_lengths_kv with a block_table"),
        ({"block_table": torch.zeros(2, 1).int(), "actual_seq_lengths_kv": [1]}, "a row for each"),
        ({"block_table": torch.zeros(3, 1).int(), "actual_seq_lengths_kv": [1], "block_size": 8}, "block_size"),
    ],
)
def test_refuses(settings, message):
    arguments = dict(zip(["query", "key", "value"], operands(3, 5, 9), strict=True)) | settings
    with rejected_by(f"npu_fused_infer_attention_score: .*{message}"):
        fused(**arguments)


def test_an_absurd_output_is_refused_before_it_is_allocated():
    query, value = torch.zeros(1, 1, 1).npu().expand(1, 2**20, 1), torch.zeros(1, 1, 2**17).npu()
    with pytest.raises(torch.OutOfMemoryError, match="npu_prompt_flash_attention"):
        call(torch_npu.npu_prompt_flash_attention, query, query[:, :1], value)


def test_an_absurd_batch_is_refused():
    query = torch.zeros(1, 1, 1).npu().expand(2**33, 1, 1)
    with rejected_by("npu_incre_flash_attention: .*sequences"):
        torch_npu.npu_incre_flash_attention(query, query, query[..., :0])


@pytest.mark.parametrize("pages", ["BSH", "NZ"])
def test_fuzzed_tables_and_lengths_give_the_result_or_an_error(pages):
    rng = random.Random(0)
    count, page_size, width, tokens = 5, 4, 3, 6
    query = normal((tokens, HEADS, SIZE))
    dense = normal((count, KV_HEADS, page_size, SIZE))
    cache = (dense.unflatten(3, (-1, 8)).transpose(2, 3) if pages == "NZ" else in_layout(dense, pages)).npu()
    outcomes = set()
    for _ in range(150):
        table = [[rng.randrange(count) for _ in range(width)] for _ in range(3)]
        query_ends = sorted(rng.sample(range(1, tokens + 1), 3))
        lengths = [rng.randint(0, width * page_size) for _ in range(3)]
        if rng.random() < 0.7:
            spoiled = rng.choice([*table, query_ends, lengths])
            spoiled[rng.randrange(3)] = rng.choice([-1, 13, 2**31, 2**32 + 1, 2**63 - 1, -(2**62)])
        valid = all(0 <= a <= b <= tokens for a, b in itertools.pairwise([0, *query_ends])) and all(
            0 <= length <= width * page_size and all(0 <= page < count for page in row[: math.ceil(length / page_size)])
            for row, length in zip(table, lengths, strict=True)
        )
        outcomes.add(valid)
        table = torch.tensor(table)
        settings = {"block_table": table, "actual_seq_lengths": query_ends, "actual_seq_lengths_kv": lengths}
        if not valid:
            with rejected_by("npu_fused_infer_attention_score"):
                fused(query, cache, cache, input_layout="TND", **settings)
            continue
        out, _ = fused(query, cache, cache, input_layout="TND", **settings)
        for (first, end), row, length in zip(itertools.pairwise([0, *query_ends]), table, lengths, strict=True):
            keys = dense[row.clamp(0, count - 1)].transpose(0, 1).flatten(1, 2)[None, :, :length]
            rows, results = (tensor[first:end].transpose(0, 1)[None] for tensor in (query, out))
            reference(rows, keys, keys).check(results, FLOAT)
    assert outcomes == {True, False}


@pytest.mark.parametrize(("query_ends", "key_ends"), [([], []), ([2, 5], [9]), ([2, 5], [4, 3]), ([2, 5], [4, 10])])
def test_packed_lengths_are_checked(query_ends, key_ends):
    tensors = [in_layout(tensor, "TND", [9]) for tensor in operands(1, 5, 9)]
    with rejected_by("npu_prompt_flash_attention: expected actual_seq_lengths"):
        prompt(*tensors, input_layout="TND", actual_seq_lengths=query_ends, actual_seq_lengths_kv=key_ends)
