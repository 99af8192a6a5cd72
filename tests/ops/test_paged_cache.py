"""Storing tokens in paged caches and reading them back."""

import contextlib
import itertools
import random

import pytest
import torch
from op_checks import (
    LAYOUTS,
    arrange,
    assert_identical,
    each_dtype,
    each_layout,
    normal,
    rejected_by,
    threads,
    to_device,
)

import torch_npu

BLOCKS, BLOCK_SIZE, HEADS = 5, 6, 2
SLOTS = BLOCKS * BLOCK_SIZE
WRITABLE_LAYOUTS = [layout for layout in LAYOUTS if layout != "expanded"]
STORED_TYPES = [torch.float16, torch.bfloat16, torch.float32, torch.int8, torch.uint16]


def values(shape, dtype=torch.float16):
    return torch.randint(0, 100, shape).to(dtype)


def indices(numbers, dtype=torch.int32):
    return torch.tensor(numbers, dtype=dtype, device="npu")


def operands(tokens, dtype=torch.float16, head_sizes=(32, 48)):
    """key, value, key_cache and value_cache on the CPU, with the caches in dense order."""
    return [values((*lead, HEADS, size), dtype) for lead in [(tokens,), (BLOCKS, BLOCK_SIZE)] for size in head_sizes]


def stored(cache, tokens, slots):
    cache = cache.clone()
    for token, slot in zip(tokens, slots, strict=True):
        if slot >= 0:
            cache[divmod(slot, cache.shape[1])] = token
    return cache


def fractal(cache, width=16):
    return cache.flatten(2).unflatten(2, (-1, width)).transpose(1, 2).contiguous()


def npu(*tensors):
    return [tensor.npu() for tensor in tensors]


def test_serving_operators_are_attributes_of_the_package():
    assert torch_npu._npu_reshape_and_cache is torch.ops.atb._npu_reshape_and_cache
    assert "_npu_reshape_and_cache" not in torch_npu.__all__


@each_dtype(dtypes=STORED_TYPES)
@each_dtype("index_dtype", [torch.int32, torch.int64])
def test_tokens_go_to_their_slots(dtype, index_dtype):
    slots = [29, 0, -1, 7, 6]
    key, value, *caches = operands(len(slots), dtype)
    key_cache, value_cache = npu(*caches)
    result = torch_npu._npu_reshape_and_cache(*npu(key, value), key_cache, value_cache, indices(slots, index_dtype))
    assert result is None
    assert_identical(key_cache, stored(caches[0], key, slots))
    assert_identical(value_cache, stored(caches[1], value, slots))


def test_one_cache():
    key, _, cache, _ = operands(3)
    on_device = cache.npu()
    torch_npu._npu_reshape_and_cache_siso(key.npu(), on_device, indices([4, -1, 17]))
    assert_identical(on_device, stored(cache, key, [4, -1, 17]))


@pytest.mark.parametrize("private", [False, True])
def test_fractal_caches_of_two_dtypes(private):
    torch_npu.npu.config.allow_internal_format = private
    slots = [3, 28, 11]
    key, _, key_cache, _ = operands(3, torch.int8)
    _, value, _, value_cache = operands(3, torch.bfloat16)
    caches = npu(fractal(key_cache, 32), fractal(value_cache))
    caches = [torch_npu.npu_format_cast(cache, 29) for cache in caches] if private else caches
    torch_npu._npu_reshape_and_cache(*npu(key, value), *caches, indices(slots))
    assert_identical(caches[0], fractal(stored(key_cache, key, slots), 32))
    assert_identical(caches[1], fractal(stored(value_cache, value, slots)))


@each_dtype(dtypes=[torch.int8, torch.bfloat16])
def test_private_caches_of_whole_fractals(dtype):
    torch_npu.npu.config.allow_internal_format = True
    width, slots = 32 // dtype.itemsize, [3, 40, 127]
    tokens, cache = values((3, HEADS, 64), dtype), values((4, 32, HEADS, 64), dtype)
    caches = [torch_npu.npu_format_cast(fractal(cache, width).npu(), 29) for _ in range(2)]
    args = [*npu(tokens, tokens), *caches, indices(slots)]
    torch_npu.npu_scatter_pa_kv_cache(*args)
    for written in caches:
        assert torch_npu.get_npu_format(written) == 29
        assert_identical(torch_npu.npu_format_cast(written, 2), fractal(stored(cache, tokens, slots), width))


@pytest.mark.parametrize("layout", WRITABLE_LAYOUTS)
def test_strided_caches(layout):
    key, value, *caches = operands(4)
    slots = [8, 9, 1, 22]
    views = [arrange(cache, layout) for cache in caches]
    torch_npu._npu_reshape_and_cache(*npu(key, value), *views, indices(slots))
    for view, cache, tokens in zip(views, caches, (key, value), strict=True):
        assert_identical(view, stored(cache, tokens, slots))
        assert view._base.isnan().sum() == view._base.numel() - view.numel()


@each_layout
def test_strided_tokens_and_slots(layout):
    key, _, cache, _ = operands(4)
    key, on_device = arrange(key, layout), cache.npu()
    torch_npu._npu_reshape_and_cache_siso(key, on_device, indices([8, 99, 9, 99, 1, 99, 22, 99])[::2])
    assert_identical(on_device, stored(cache, key.cpu(), [8, 9, 1, 22]))


def test_caches_that_interleave_in_one_pool_and_tokens_cut_from_one_projection():
    pool, projection = values((BLOCKS, 2, BLOCK_SIZE, HEADS, 8)), values((3, 3, HEADS, 8))
    on_device, slots = pool.npu(), [5, 6, 20]
    torch_npu._npu_reshape_and_cache(*projection.npu().unbind(1)[1:], *on_device.unbind(1), indices(slots))
    for side in range(2):
        assert_identical(on_device[:, side], stored(pool[:, side], projection[:, side + 1], slots))


def test_tokens_that_lie_in_the_cache_are_read_before_it_changes():
    cache = operands(0)[2]
    on_device, slots = cache.npu(), [1, 2, 3, 0]
    torch_npu._npu_reshape_and_cache_siso(on_device[0, :4], on_device, indices(slots))
    assert_identical(on_device, stored(cache, cache[0, :4], slots))


def test_the_later_of_two_writes_wins_on_any_number_of_threads():
    key, cache = normal((300, 4, 128)), normal((8, 16, 4, 128))
    slots = torch.randint(-1, 128, (300,)).tolist()
    for count in (1, 3):
        on_device = cache.npu()
        with threads(count):
            torch_npu._npu_reshape_and_cache_siso(key.npu(), on_device, indices(slots))
        assert_identical(on_device, stored(cache, key, slots))


def test_many_slots_that_repeat_and_lie_a_power_of_two_apart():
    slots = (torch.randint(700, (3000,)) * 8).tolist()
    key, cache = normal((3000, 1, 2)), normal((350, 16, 1, 2))
    on_device = cache.npu()
    torch_npu._npu_reshape_and_cache_siso(key.npu(), on_device, indices(slots, torch.int64))
    assert_identical(on_device, stored(cache, key, slots))


def test_no_tokens():
    tensors = operands(0)
    on_device = npu(*tensors)
    torch_npu._npu_reshape_and_cache(*on_device, indices([]))
    assert_identical(on_device[2], tensors[2])


@pytest.mark.parametrize(
    ("position", "spoil", "message"),
    [
        (0, lambda key: key[0], "key to have 3 dimensions"),
        (0, lambda key: key.float(), "key to be Half"),
        (1, lambda value: value[:2], "slot_indices to have shape"),
        (1, lambda value: value[..., :7], r"value_cache to be \[blocks, block_size"),
        (2, lambda cache: cache[0], "key_cache to have 4 dimensions"),
        (2, lambda cache: cache[:1].expand_as(cache), "not to share memory"),
        (3, lambda cache: cache[:, :3], "same blocks and block size"),
        (4, lambda slots: slots.float(), "int32 or int64"),
        (4, lambda slots: slots.cpu(), "same device"),
    ],
)
def test_bad_arguments(position, spoil, message):
    args = [*npu(*operands(3)), indices([0, 1, 2])]
    args[position] = spoil(args[position])
    with rejected_by(message) as caught:
        torch_npu._npu_reshape_and_cache(*args)
    assert "_npu_reshape_and_cache" in str(caught.value)


def test_fuzzed_slots_are_stored_or_refused_whole():
    draw = random.Random(0)
    choices = [*range(-2, SLOTS + 2), 2**31 - 1, 2**32, 2**63 - 1, -(2**63)]
    for _ in range(200):
        slots = draw.choices(choices, k=draw.randint(1, 6))
        key, value, *caches = operands(len(slots))
        args = [*npu(key, value, *caches), indices(slots, torch.int64)]
        if max(slots) < SLOTS:
            torch_npu._npu_reshape_and_cache(*args)
            caches = [stored(caches[0], key, slots), stored(caches[1], value, slots)]
        else:
            with pytest.raises(IndexError, match=r"_npu_reshape_and_cache.*30 slots"):
                torch_npu._npu_reshape_and_cache(*args)
        assert_identical(args[2], caches[0])
        assert_identical(args[3], caches[1])


@pytest.mark.parametrize("mode", [None, "Norm", " norm ", "PA_NZ", "default"])
def test_scatter_and_its_functional_form(mode):
    slots, arranged = [3, -1, 28], fractal if mode in ("PA_NZ", "default") else torch.clone
    key, value, *caches = operands(3)
    expected = [arranged(stored(cache, tokens, slots)) for cache, tokens in zip(caches, (key, value), strict=True)]
    args = [*npu(key, value, *map(arranged, caches)), indices(slots)]
    keywords = {} if mode == "default" else {"cache_mode": mode}
    results = torch_npu.npu_scatter_pa_kv_cache_functional(*args, **keywords)
    assert_identical(args[2], arranged(caches[0]))
    torch_npu.npu_scatter_pa_kv_cache(*args, **keywords)
    for actual, wanted in zip([*results, *args[2:4]], expected * 2, strict=True):
        assert_identical(actual, wanted)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "key_cache to be in NZ order"),
        ({"cache_mode": "paged"}, "one of Norm, PA_NZ"),
        ({"cache_mode": "Norm", "seq_lens": torch.tensor([1])}, "for compression"),
    ],
)
def test_scatter_with_bad_settings(keywords, message):
    keywords = {name: to_device(setting) for name, setting in keywords.items()}
    with rejected_by(f"npu_scatter_pa_kv_cache: .*{message}"):
        torch_npu.npu_scatter_pa_kv_cache(*npu(*operands(1)), indices([0]), **keywords)


def compressed(cache, tokens, slots, counts, offsets, lengths):
    """The cache afterwards, or None if the numbers are out of range."""
    cache = cache.clone()
    for i, (slot, count) in enumerate(zip(slots, counts, strict=True)):
        length, offset = lengths[i // HEADS], None if offsets is None else offsets[i]
        rows = list(tokens[i // HEADS, : max(length, 0), i % HEADS])
        if len(rows) != length or (offset != -1 and not (count >= 0 and 0 <= (offset or 0) <= length - count)):
            return None
        if offset is None:
            rows = rows[length - count :]
        elif offset >= 0 and count > 0:
            rows[offset : offset + count] = [torch.stack(rows[offset : offset + count]).double().mean(0)]
        if slot + len(rows) > SLOTS:
            return None
        for place, row in enumerate(rows if slot >= 0 else [], slot):
            cache.view(SLOTS, -1)[place] = row if cache.is_floating_point() else row.double().round()
    return cache


@each_dtype(dtypes=[torch.float16, torch.int8])
def test_fuzzed_compression(dtype):
    draw, outcomes = random.Random(0), set()

    def numbers(count, *usual):
        return [draw.choice([-2, 8, 29, 2**63 - 1] if draw.random() < 0.04 else usual) for _ in range(count)]

    for _ in range(200):
        tokens = [values((2, 7, HEADS, size), dtype) for size in (3, 5)]
        caches = [values((BLOCKS, BLOCK_SIZE, 1, size), dtype) for size in (3, 5)]
        slots, counts, lengths = numbers(4, 0, 7, 14, 21, -1), numbers(4, 0, 1, 2, 3), numbers(2, 5, 6, 7)
        offsets = numbers(4, -1, 0, 1, 2) if draw.random() < 0.7 else None
        expected = [compressed(*pair, slots, counts, offsets, lengths) for pair in zip(caches, tokens, strict=True)]
        args, refused = npu(*tokens, *caches), expected[0] is None
        outcomes.add(refused)
        with pytest.raises(IndexError, match="npu_scatter_pa_kv_cache") if refused else contextlib.nullcontext():
            torch_npu.npu_scatter_pa_kv_cache(
                *args,
                indices(slots, torch.int64).view(2, HEADS),
                compress_lens=indices(counts, torch.int64).view(2, HEADS),
                compress_seq_offsets=offsets and indices(offsets, torch.int64),
                seq_lens=indices(lengths, torch.int64),
            )
        for actual, wanted in zip(args[2:], caches if refused else expected, strict=True):
            assert_identical(actual, wanted)
    assert outcomes == {False, True}


def gathered(out, cache, tables, lengths, offsets, first=0):
    """`out` afterwards, or None if the numbers are out of range."""
    out = out.clone()
    if min(lengths) < 0 or first + sum(lengths) > len(out):
        return None
    for table, length, offset in zip(tables, lengths, offsets, strict=True):
        for position in range(length):
            entry = offset // BLOCK_SIZE + position // BLOCK_SIZE
            if not (0 <= entry < len(table) and 0 <= table[entry] < BLOCKS):
                return None
            out[first] = cache[table[entry], position % BLOCK_SIZE]
            first += 1
    return out


TABLES, LENGTHS = [[4, 0, -1], [2, 2, 2], [1, 3, 0]], [8, 0, 13]


@each_dtype(dtypes=STORED_TYPES)
@pytest.mark.parametrize("order", ["dense", "fractal", "fractal_flat"])
def test_gather_and_its_functional_form(dtype, order):
    key, value, *caches = operands(23, dtype)
    outs = npu(key.flatten(1), value.flatten(1)) if order == "fractal_flat" else npu(key, value)
    args = [*npu(*(caches if order == "dense" else map(fractal, caches))), indices(TABLES), indices(LENGTHS), *outs]
    results = torch_npu.npu_gather_pa_kv_cache_functional(*args)
    assert_identical(outs[0].view_as(key), key)
    torch_npu.npu_gather_pa_kv_cache(*args)
    for actual, out, cache in zip([*results, *outs], [key, value] * 2, caches * 2, strict=True):
        assert_identical(actual.view_as(out), gathered(out, cache, TABLES, LENGTHS, [0] * 3))


@pytest.mark.parametrize("layout", WRITABLE_LAYOUTS)
def test_gather_between_strided_tensors(layout):
    tensors = operands(21)
    key, value, *caches = (arrange(tensor, layout) for tensor in tensors)
    torch_npu.npu_gather_pa_kv_cache(*caches, indices(TABLES), indices(LENGTHS), key, value)
    assert_identical(value, gathered(tensors[1], tensors[3], TABLES, LENGTHS, [0] * 3))
    assert value._base.isnan().sum() == value._base.numel() - value.numel()


@pytest.mark.parametrize("cumulative", [False, True])
def test_fuzzed_gather(cumulative):
    draw, outcomes = random.Random(0), set()

    def numbers(count, limit):
        wild = [-1, -7, 19, 2**31, 2**61]
        return [draw.choice(wild) if draw.random() < 0.06 else draw.randrange(limit) for _ in range(count)]

    for _ in range(200):
        key, value, *caches = operands(20, head_sizes=(3, 5))
        tables, lengths, offsets = [numbers(3, BLOCKS) for _ in range(2)], numbers(2, 13), numbers(2, 14)
        first = draw.randrange(3) if cumulative else 0
        given = list(itertools.accumulate(lengths, initial=first)) if cumulative else lengths
        expected = [gathered(*pair, tables, lengths, offsets, first) for pair in zip((key, value), caches, strict=True)]
        outs, refused = npu(key, value), expected[0] is None
        outcomes.add(refused)
        with pytest.raises(IndexError, match="npu_gather_pa_kv_cache") if refused else contextlib.nullcontext():
            torch_npu.npu_gather_pa_kv_cache(
                *npu(*caches),
                *(indices(each, torch.int64) for each in (tables, given)),
                *outs,
                seq_offset=indices(offsets, torch.int64),
                is_seq_lens_cumsum=cumulative,
            )
        for actual, wanted in zip(outs, (key, value) if refused else expected, strict=True):
            assert_identical(actual, wanted)
    assert outcomes == {False, True}


@pytest.mark.parametrize(
    ("lengths", "keywords", "message"),
    [
        ([1] * 4, {}, "at most 3 sequences"),
        ([], {"is_seq_lens_cumsum": True}, "at most 3 sequences"),
        ([[1]], {}, "seq_lens to have 1 dimension,"),
        ([1, 1], {"seq_offset": torch.tensor([0])}, "seq_offset to have 2 elements"),
    ],
)
def test_gather_with_bad_shapes(lengths, keywords, message):
    key, value, *caches = npu(*operands(5))
    keywords = {name: to_device(setting) for name, setting in keywords.items()}
    with rejected_by(f"npu_gather_pa_kv_cache: .*{message}"):
        torch_npu.npu_gather_pa_kv_cache(*caches, indices(TABLES), indices(lengths), key, value, **keywords)


def test_caches_without_slots():
    tokens, cache = torch.ones(1, 2, 4).npu(), torch.ones(3, 0, 2, 4).npu()
    torch_npu._npu_reshape_and_cache_siso(tokens, cache, indices([-1]))
    with pytest.raises(IndexError):
        torch_npu._npu_reshape_and_cache_siso(tokens, cache, indices([0]))
    with pytest.raises(IndexError):
        torch_npu.npu_gather_pa_kv_cache(cache, cache, indices([[0]]), indices([1]), tokens, tokens.clone())


def test_gathering_countless_empty_tokens_lists_no_slots():
    cache, tokens = torch.empty(1, 2**40, 2, 0).npu(), torch.empty(2**40, 2, 0).npu()
    args = cache, cache, indices([[0]]), indices([2**40], torch.int64), tokens, tokens
    assert torch_npu.npu_gather_pa_kv_cache_functional(*args)[0].shape == tokens.shape
