"""_npu_paged_attention and _npu_flash_attention."""

import math
import random

import pytest
import torch
from infer_cases import HEADS, KV_HEADS, SCALE, SIZE, Pager, band_mask, in_layout, operands, padding_mask, reference
from op_checks import arrange, assert_identical, each_dtype, normal, rejected_by, to_device

import torch_npu

UNTOUCHED = 7.0


def new_out(tokens, dtype, size=SIZE):
    return torch.full((tokens, HEADS, size), UNTOUCHED, dtype=dtype, device="npu")


def paged_case(lengths, dtype=torch.float32, page_size=16, value_size=SIZE):
    """The arguments by name, and the result."""
    batch, keys = len(lengths), max(lengths)
    query, key, value = operands(batch, 1, keys, dtype, value_size)
    pager = Pager(batch, keys, page_size)
    expected = reference(query, key, value, padding_mask([1] * batch, 1, lengths, keys))
    arguments = {
        "query": query[:, :, 0].npu(),
        "key_cache": pager(key, "BSND").npu(),
        "value_cache": pager(value, "BSND").npu(),
        "num_kv_heads": KV_HEADS,
        "num_heads": HEADS,
        "scale_value": SCALE,
        "block_table": pager.table.npu(),
        "context_lens": torch.tensor(lengths, dtype=torch.int32),
        "out": new_out(batch, dtype, value_size),
    }
    return arguments, expected.map(lambda tensor: tensor[:, :, 0])


@each_dtype()
@pytest.mark.parametrize(("page_size", "value_size"), [(1, SIZE), (5, 7), (128, 40)])
def test_paged_attention(dtype, page_size, value_size):
    arguments, expected = paged_case([1, 300, 0, 128, 129], dtype, page_size, value_size)
    assert torch_npu._npu_paged_attention(**arguments) is None
    expected.check(arguments["out"], dtype)


def test_paged_attention_takes_device_lengths_merged_heads_and_a_workspace():
    arguments, expected = paged_case([20, 3])
    out = arguments["out"]
    arguments |= {
        "query": arguments["query"].flatten(1),
        "out": out.flatten(1),
        "context_lens": arguments["context_lens"].long().npu(),
    }
    workspace = torch_npu._npu_paged_attention_get_workspace(**arguments)
    assert workspace.device == out.device
    torch_npu._npu_paged_attention(**arguments, workspace=workspace)
    expected.check(out, torch.float32)


def test_paged_attention_leaves_the_padding_after_the_last_sequence():
    arguments, expected = paged_case([20, 3, 9])
    torch_npu._npu_paged_attention(**arguments | {"context_lens": arguments["context_lens"][:2]})
    expected.map(lambda tensor: tensor[:2]).check(arguments["out"][:2], torch.float32)
    assert (arguments["out"][2] == UNTOUCHED).all()


@pytest.mark.parametrize("layout", ["offset", "stepped", "padded_rows", "reversed_dims"])
def test_paged_attention_on_strided_tensors(layout):
    arguments, expected = paged_case([20, 3])
    arguments |= {name: arrange(arguments[name], layout) for name in ("query", "key_cache", "value_cache", "out")}
    torch_npu._npu_paged_attention(**arguments)
    expected.check(arguments["out"], torch.float32)


def test_paged_attention_can_overwrite_its_query():
    arguments, expected = paged_case([700, 3])
    torch_npu._npu_paged_attention(**arguments | {"out": arguments["query"]})
    expected.check(arguments["query"], torch.float32)


def test_paged_attention_without_sequences():
    arguments, _ = paged_case([4])
    empty = {name: arguments[name][:0] for name in ("query", "block_table", "context_lens", "out")}
    torch_npu._npu_paged_attention(**arguments | empty)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("num_heads", lambda _: 0),
        ("num_heads", lambda _: 4),
        ("num_kv_heads", lambda _: -1),
        ("num_kv_heads", lambda _: 3),
        ("query", lambda query: query[0, 0]),
        ("query", lambda query: query.int()),
        ("key_cache", lambda cache: cache[..., 1:]),
        ("key_cache", lambda cache: cache.half()),
        ("value_cache", lambda cache: cache[1:]),
        ("value_cache", lambda cache: cache.flatten(2)),
        ("block_table", lambda table: table[:1]),
        ("block_table", lambda table: table[:, :1]),
        ("block_table", lambda table: table.float()),
        ("context_lens", lambda lengths: lengths.repeat(2)),
        ("context_lens", lambda lengths: lengths.float()),
        ("out", lambda out: out[:1]),
        ("out", lambda out: out.half()),
    ],
)
def test_paged_attention_refuses(name, spoil):
    arguments, _ = paged_case([20, 3])
    with rejected_by("_npu_paged_attention"):
        torch_npu._npu_paged_attention(**arguments | {name: spoil(arguments[name])})


def test_paged_attention_refuses_an_out_that_overlaps_itself():
    arguments, _ = paged_case([20, 3])
    with rejected_by("single memory location"):
        torch_npu._npu_paged_attention(**arguments | {"out": arguments["out"][:1].expand(2, -1, -1)})


def test_fuzzed_tables_and_lengths_give_the_result_or_change_nothing():
    rng = random.Random(0)
    pages, page_size, width = 5, 4, 3
    query = normal((3, HEADS, SIZE))
    caches = [normal((pages, page_size, KV_HEADS, SIZE)) for _ in range(2)]
    on_device = to_device([query, *caches])
    outcomes = set()
    for _ in range(200):
        table = [[rng.randrange(pages) for _ in range(width)] for _ in range(3)]
        lengths = [rng.randint(0, width * page_size) for _ in range(3)]
        if rng.random() < 0.5:
            rng.choice(table)[rng.randrange(width)] = rng.choice([-1, pages, 2**31 - 1, -(2**31), 2**32, 2**63 - 1])
        if rng.random() < 0.3:
            lengths[rng.randrange(3)] = rng.choice([-1, width * page_size + 1, 2**32 + 1, 2**63 - 1, -(2**63)])
        valid = all(
            0 <= length <= width * page_size and all(0 <= page < pages for page in row[: math.ceil(length / page_size)])
            for row, length in zip(table, lengths, strict=True)
        )
        outcomes.add(valid)
        out = new_out(3, torch.float32)
        arguments = (*on_device, KV_HEADS, HEADS, SCALE, torch.tensor(table).npu(), torch.tensor(lengths), out)
        if valid:
            torch_npu._npu_paged_attention(*arguments)
            gathered = [
                cache[torch.tensor(table).clamp(0, pages - 1)].flatten(1, 2).transpose(1, 2) for cache in caches
            ]
            hidden = padding_mask([1] * 3, 1, lengths, width * page_size)
            reference(query.unsqueeze(2), *gathered, hidden).check(out.unsqueeze(2), torch.float32)
        else:
            with rejected_by("_npu_paged_attention"):
                torch_npu._npu_paged_attention(*arguments)
            assert (out == UNTOUCHED).all()
    assert outcomes == {True, False}
    for cache, original in zip(on_device[1:], caches, strict=True):
        assert_identical(cache, original)


def as_mask(hidden, dtype):
    return torch.zeros(hidden.shape, dtype=dtype).masked_fill(hidden, 1 if dtype == torch.bfloat16 else -math.inf)


def check_flash(dtype, lengths, mask, hidden=False, bias=0.0, key_lengths=None, spare=0, merged=False):
    key_lengths, seq_len = (key_lengths, [lengths, key_lengths]) if key_lengths else (lengths, lengths)
    query, key, value = operands(len(lengths), max(lengths), max(key_lengths), dtype, value_size=9)
    hidden = padding_mask(lengths, max(lengths), key_lengths, max(key_lengths)) | hidden
    expected = reference(query, key, value, hidden, bias).map(lambda tensor: in_layout(tensor, "TND", lengths))
    tokens = [in_layout(query, "TND", lengths), *(in_layout(cache, "TND", key_lengths) for cache in (key, value))]
    tokens = [torch.cat([each, each.new_full((spare, *each.shape[1:]), math.nan)]).npu() for each in tokens]
    out = new_out(sum(lengths) + spare, dtype, 9)
    *tokens, target = (tensor.flatten(1) if merged else tensor for tensor in (*tokens, out))
    torch_npu._npu_flash_attention(*tokens, mask.npu(), torch.tensor(seq_len).int(), SCALE, HEADS, KV_HEADS, target)
    expected.check(out[: sum(lengths)], dtype)
    assert (out[sum(lengths) :] == UNTOUCHED).all()


@each_dtype()
def test_causal_flash_attention(dtype):
    mask = as_mask(band_mask(160, 160, [0])[0, 0], dtype)
    check_flash(dtype, [5, 150, 0, 1], mask, band_mask(150, 150, [0]), spare=3)
    check_flash(dtype, [5, 9], mask, band_mask(9, 7, [0]), key_lengths=[7, 2], merged=True)


@each_dtype()
@pytest.mark.parametrize("flipped", [(3, 1), (3, 5), (8, 0), (0, 8)])
def test_flash_attention_reads_a_mask_that_is_nearly_causal(dtype, flipped):
    hidden = band_mask(9, 9, [0])[0, 0]
    hidden[flipped] = ~hidden[flipped]
    check_flash(dtype, [4, 9], as_mask(hidden, dtype), hidden)


@each_dtype()
@pytest.mark.parametrize("shape", [(1, 9, 9), (2, 9, 9), (2, 1, 9, 9), (2, HEADS, 9, 9)])
def test_flash_attention_takes_a_mask_for_each_sequence(dtype, shape):
    hidden = torch.rand(shape) < 0.5
    hidden[..., 0] = False
    check_flash(dtype, [4, 9], as_mask(hidden, dtype), hidden if len(shape) == 4 else hidden.unsqueeze(1))


def test_flash_attention_adds_a_float16_mask():
    mask = normal((9, 9), torch.float16)
    check_flash(torch.float16, [4, 9], mask, bias=mask.double())


@pytest.mark.parametrize(
    "changes",
    [
        {"seq_len": torch.tensor([5, 6])},
        {"seq_len": torch.tensor([-1, 6])},
        {"seq_len": torch.tensor([1, 2**63 - 1])},
        {"seq_len": torch.tensor([9])},
        {"seq_len": torch.tensor([[4, 6], [6, 5]])},
        {"seq_len": torch.ones(3, 2, dtype=torch.int32)},
        {"seq_len": torch.tensor([4.0])},
        {"mask": torch.zeros(8)},
        {"mask": torch.zeros(1, 8)},
        {"mask": torch.zeros(3, 8, 8)},
        {"mask": torch.zeros(8, 8, dtype=torch.bool)},
        {"key": torch.zeros(10, KV_HEADS, SIZE + 1)},
        {"value": torch.zeros(9, KV_HEADS, SIZE)},
        {"num_heads": 2},
        {"num_kv_heads": 0},
    ],
)
def test_flash_attention_refuses(changes):
    out = new_out(10, torch.float32)
    query, key, value = (in_layout(tensor, "TND", [10]) for tensor in operands(1, 10, 10))
    arguments = {"query": query, "key": key, "value": value, "mask": torch.zeros(8, 8), "seq_len": torch.tensor([4, 6])}
    arguments |= {"scale_value": SCALE, "num_heads": HEADS, "num_kv_heads": KV_HEADS} | changes
    with rejected_by("_npu_flash_attention"):
        torch_npu._npu_flash_attention(**{name: to_device(each) for name, each in arguments.items()}, out=out)
    assert (out == UNTOUCHED).all()
