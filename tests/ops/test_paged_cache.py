"""Storing tokens in paged caches and reading them back."""

import random

import pytest
import torch
from op_checks import LAYOUTS, arrange, assert_identical, each_dtype, each_layout, normal, rejected_by, threads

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
