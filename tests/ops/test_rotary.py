import random
from functools import partial

import pytest
import torch
from op_checks import (
    AWKWARD_SIZES,
    FLOAT_TYPES,
    LAYOUTS,
    arrange,
    assert_identical,
    assert_rounded,
    each_dtype,
    each_layout,
    each_misaligned,
    leaf,
    normal,
    rejected_by,
    run,
    threads,
    uniform,
    wide,
)

import torch_npu

MODES = ["half", "interleave"]
each_mode = pytest.mark.parametrize("mode", MODES)


def turn_matrix(width, mode):
    """x @ turn_matrix takes each pair (a, b) to (-b, a)."""
    matrix = torch.zeros(width, width, dtype=torch.float64)
    if mode == "quarter":
        return torch.block_diag(*[turn_matrix(width // 2, "half")] * 2)
    for pair in range(width // 2):
        a, b = (pair, pair + width // 2) if mode == "half" else (2 * pair, 2 * pair + 1)
        matrix[a, b], matrix[b, a] = 1, -1
    return matrix


def assert_turned(actual, x, cos, sin, matrix):
    """Elements beyond the tables' width must have passed through."""
    width = cos.shape[-1]
    part = wide(x)[..., :width]
    along, across = part * wide(cos), part @ matrix * wide(sin)
    assert_rounded(actual[..., :width], along + across, x.dtype, magnitude=along.abs() + across.abs())
    assert_identical(actual[..., width:], x[..., width:])


def tables(shape, dtype=torch.float32):
    return uniform(shape, -1, 1, dtype), uniform(shape, -1, 1, dtype)


def check_mul(x, cos, sin, mode):
    matrix = turn_matrix(x.shape[-1], mode)
    y = run(torch_npu.npu_rotary_mul, x, cos, sin, mode)
    assert y.is_contiguous()
    assert_turned(y, x, cos, sin, matrix)

    def gradients(dy, *inputs, matrix):
        a, c, s = (tensor.requires_grad_() for tensor in inputs)
        return torch.autograd.grad(a * c + a @ matrix * s, (a, c, s), dy)

    operands = [x.flip(-1), x, cos, sin]
    exact = gradients(*map(wide, operands), matrix=matrix)
    terms = gradients(*(wide(tensor).abs() for tensor in operands), matrix=matrix.abs())
    for got, expected, size in zip(run(torch_npu.npu_rotary_mul_backward, *operands, mode), exact, terms, strict=True):
        assert_rounded(got, expected, x.dtype, magnitude=size)


def test_worked_example():
    x, cos, sin = torch.tensor([1.0, 2, 3, 4]), torch.full((4,), 100.0), torch.ones(4)
    assert run(torch_npu.npu_rotary_mul, x, cos, sin).tolist() == [97, 196, 301, 402]
    assert run(torch_npu.npu_rotary_mul, x, cos, sin, " Interleave ").tolist() == [98, 201, 296, 403]
    assert run(torch_npu.npu_interleave_rope, x, cos, sin).tolist() == [98, 296, 201, 403]


@each_dtype()
@each_mode
def test_widths_around_vector_widths(mode, dtype):
    for pairs in AWKWARD_SIZES:
        check_mul(normal((3, 2, 2 * pairs), dtype), *tables((3, 1, 2 * pairs), dtype), mode)


@each_dtype(dtypes=[torch.float32, torch.bfloat16])
@each_mode
def test_misaligned_operands_and_rows(mode, dtype):
    operands = [normal((3, 2, 32), dtype), *tables((3, 1, 32), dtype)]
    for misaligned in each_misaligned(*operands):
        check_mul(*misaligned, mode)
    for i, tensor in enumerate(operands):
        first_row_aligned = torch.cat([tensor, tensor[..., :2]], -1).npu()[..., :32]
        check_mul(*operands[:i], first_row_aligned, *operands[i + 1 :], mode)


@each_mode
@pytest.mark.parametrize("seed", range(25))
def test_random_broadcasts_and_layouts(seed, mode):
    rng = random.Random(seed)
    shape = [*(rng.randint(1, 4) for _ in range(rng.randint(0, 5))), 2 * rng.randint(1, 40)]
    dtype = rng.choice(FLOAT_TYPES)

    def table():
        sizes = [rng.choice([1, size]) for size in shape[rng.randrange(len(shape)) : -1]]
        return uniform([*sizes, shape[-1]], -1, 1, dtype)

    cos = table()
    operands = (normal(shape, dtype), cos, uniform(cos.shape, -1, 1, dtype) if seed % 3 else table())
    check_mul(*(arrange(tensor, rng.choice(["contiguous", *LAYOUTS])) for tensor in operands), mode)


@each_dtype()
@each_mode
def test_transposed_heads_split_between_threads(mode, dtype):
    x = normal((2, 131, 7, 64), dtype).npu().transpose(1, 2)
    with threads(3):
        check_mul(x, *tables((2, 1, 131, 64), dtype), mode)


@pytest.mark.parametrize("rows", [1024, 20_000])
def test_table_gradients_of_many_rows(rows):
    check_mul(normal((rows, 6)), *tables((1, 6)), "half")


@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_empty_tensors(shape):
    check_mul(normal(shape), *tables((1, *shape[1:])), "half")


def test_tables_are_rounded_to_the_inputs_dtype():
    x, (cos, sin) = normal((3, 2, 38), torch.bfloat16), tables((3, 1, 38))
    y = run(torch_npu.npu_rotary_mul, x, cos, sin)
    assert_turned(y, x, cos.bfloat16(), sin.bfloat16(), turn_matrix(38, "half"))


@each_dtype()
def test_a_matrix_replaces_the_mode(dtype):
    x, (cos, sin) = normal((3, 2, 10), dtype), tables((3, 1, 10), dtype)
    matrix = torch.block_diag(turn_matrix(4, "half"), turn_matrix(6, "interleave"))
    assert_turned(run(torch_npu.npu_rotary_mul, x, cos, sin, "half", matrix.bfloat16()), x, cos, sin, matrix)


@pytest.mark.parametrize("variant", [*MODES, "matrix"])
@pytest.mark.parametrize("wanted", [(True, True, True), (True, False, False), (False, False, True)])
def test_first_and_second_derivatives_match_finite_differences(wanted, variant):
    tensors = [normal(shape, torch.float64).npu() for shape in [(2, 2, 4), (2, 1, 4), (4,)]]
    inputs = [tensor.requires_grad_(flag) for tensor, flag in zip(tensors, wanted, strict=True)]
    keywords = {"rotate": normal((4, 4)).npu()} if variant == "matrix" else {"rotary_mode": variant}
    assert torch.autograd.gradcheck(partial(torch_npu.npu_rotary_mul, **keywords), inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(partial(torch_npu.npu_rotary_mul, **keywords), inputs, fast_mode=True)


@each_dtype()
@each_mode
def test_constant_tables_leave_the_inputs_gradient_unchanged(mode, dtype):
    x, dy, (cos, sin) = leaf(normal((3, 2, 38), dtype)), normal((3, 2, 38), dtype), tables((3, 1, 38), dtype)
    torch_npu.npu_rotary_mul(x, cos.npu(), sin.npu(), mode).backward(dy.npu())
    assert_identical(x.grad, run(torch_npu.npu_rotary_mul_backward, dy, x.detach(), cos, sin, mode)[0])


BAD_OPERANDS = {
    "odd": (torch.ones(2, 3), torch.ones(3), torch.ones(3)),
    "scalar": (torch.ones(()), torch.ones(()), torch.ones(())),
    "scalar_input": (torch.ones(()), torch.ones(2), torch.ones(2)),
    "narrow_cos": (torch.ones(2, 4), torch.ones(2, 1), torch.ones(2, 4)),
    "short_sin": (torch.ones(3, 4), torch.ones(3, 4), torch.ones(2, 4)),
    "input_would_broadcast": (torch.ones(1, 4), torch.ones(3, 4), torch.ones(3, 4)),
    "integer_input": (torch.ones(4).int(), torch.ones(4), torch.ones(4)),
    "integer_table": (torch.ones(4), torch.ones(4).int(), torch.ones(4)),
}


@pytest.mark.parametrize("case", BAD_OPERANDS)
def test_bad_operands_are_rejected(case):
    x, cos, sin = BAD_OPERANDS[case]
    for name, first in [("npu_rotary_mul", []), ("npu_rotary_mul_backward", [x.float()]), ("npu_interleave_rope", [])]:
        with rejected_by(f"{name}: expected"):
            run(getattr(torch_npu, name), *first, x, cos, sin)


def test_bad_mode_matrix_and_gradient_are_rejected():
    x = torch.ones(2, 4)
    with rejected_by("npu_rotary_mul should be half or interleave, but got quarter"):
        run(torch_npu.npu_rotary_mul, x, x, x, "quarter")
    with rejected_by("expected rotate to have shape"):
        run(torch_npu.npu_rotary_mul, x, x, x, "half", x)
    with rejected_by("expected grad to have shape"):
        run(torch_npu.npu_rotary_mul_backward, x[:1], x, x, x)


@each_dtype()
def test_interleave_rope_returns_halves(dtype):
    for pairs in AWKWARD_SIZES:
        x, (cos, sin) = normal((2, 3, 2, 2 * pairs), dtype), tables((2, 1, 2, 2 * pairs), dtype)
        halves = torch.cat([x[..., ::2], x[..., 1::2]], -1)
        y = run(torch_npu.npu_interleave_rope, x, cos, sin)
        assert_turned(y, halves, cos, sin, turn_matrix(2 * pairs, "half"))


@each_dtype()
@pytest.mark.parametrize("mode", [*MODES, "quarter"])
@pytest.mark.parametrize("width", [72, 36])
@pytest.mark.parametrize("layout", ["BSND", "SBND", "BNSD", "TND"])
def test_apply_turns_query_and_key_in_place(layout, width, mode, dtype):
    def shape(heads, size):
        return [{"B": 2, "S": 3, "T": 5, "N": heads, "D": size}[letter] for letter in layout]

    inputs, (cos, sin) = (normal(shape(4, 72), dtype), normal(shape(2, 72), dtype)), tables(shape(1, width), dtype)
    updated = [tensor.npu() for tensor in inputs]
    results = torch_npu.npu_apply_rotary_pos_emb(*updated, cos.npu(), sin.npu(), layout, mode)
    for result, written, x in zip(results, updated, inputs, strict=True):
        assert result is written
        assert_turned(written, x, cos, sin, turn_matrix(width, mode))


@pytest.mark.parametrize("layout", [layout for layout in LAYOUTS if layout != "expanded"])
def test_apply_writes_through_strides(layout):
    x, (cos, sin) = normal((2, 3, 4, 38)), tables((2, 3, 1, 38))
    for y in torch_npu.npu_apply_rotary_pos_emb(arrange(x, layout), x.npu(), arrange(cos, layout), sin.npu()):
        assert_turned(y, x, cos, sin, turn_matrix(38, "half"))


@pytest.mark.parametrize(
    "change",
    [
        lambda good: {"layout": "NBSD"},
        lambda good: {"layout": "TND"},
        lambda good: {"rotary_mode": "third"},
        lambda good: {"rotary_mode": "quarter"},
        lambda good: {"key": good["key"].half()},
        lambda good: {"key": good["key"][:, :2]},
        lambda good: {"key": good["key"][..., :4]},
        lambda good: {"key": good["query"].flatten()[:72].view(2, 3, 2, 6)},
        lambda good: {"key": good["key"][:, :, :1].expand(2, 3, 4, 6)},
        lambda good: {"sin": good["sin"][..., :4]},
        lambda good: {"cos": good["cos"].repeat(1, 1, 1, 2), "sin": good["sin"].repeat(1, 1, 1, 2)},
    ],
)
def test_apply_rejects_before_writing(change):
    heads = {"query": 4, "key": 2, "cos": 1, "sin": 1}
    good = {name: torch.ones(2, 3, count, 6, device="npu") for name, count in heads.items()}
    with rejected_by("npu_apply_rotary_pos_emb"):
        torch_npu.npu_apply_rotary_pos_emb(**good | change(good))
    assert good["query"].eq(1).all()


def assert_turned_by_rows(actual, x, rows, head_size, mode):
    """`rows` is [tokens, width]: each token's cosines, then its sines."""
    halves = rows.unsqueeze(1).tensor_split(2, -1)
    cos, sin = (half.repeat(1, 1, 2) if mode == "half" else half.repeat_interleave(2, -1) for half in halves)
    assert actual.shape == x.shape
    shape = (len(rows), -1, head_size)
    assert_turned(actual.reshape(shape), x.reshape(shape), cos, sin, turn_matrix(rows.shape[1], mode))


def check_cached(positions, query, key, head_size, cache, mode):
    """query and key are on the device, and are overwritten."""
    before, rows = (query.cpu(), key.cpu()), cache.cpu()[positions.flatten()]
    mrope = partial(torch_npu.npu_mrope, rotary_mode=mode)
    results = run(mrope, positions.flatten(), query, key, cache, head_size)
    torch_npu._npu_rotary_embedding(positions.npu(), query, key, head_size, cache.npu(), mode == "half")
    for actual, x in zip((*results, query, key), before * 2, strict=True):
        assert_turned_by_rows(actual, x, rows, head_size, mode)


@each_dtype()
@each_mode
@pytest.mark.parametrize("passed_through", [0, 5])
def test_cached_widths_around_vector_widths(passed_through, mode, dtype):
    for pairs in AWKWARD_SIZES:
        size = 2 * pairs + passed_through
        query, key = normal((3, 2 * size), dtype).npu(), normal((3, size), dtype).npu()
        check_cached(torch.tensor([6, 0, 6]), query, key, size, normal((7, 2 * pairs), dtype), mode)


@each_dtype(dtypes=[torch.float32, torch.float16])
@each_mode
def test_cached_heads_of_whole_packs(mode, dtype):
    operands = [normal((3, 96), dtype), normal((3, 48), dtype), normal((7, 32), dtype)]
    for query, key, cache in [operands, *each_misaligned(*operands)]:
        check_cached(torch.tensor([6, 0, 6]), query.npu(), key.npu(), 48, cache, mode)


@each_mode
def test_mrope_changes_axis_within_a_pack(mode):
    positions, cache, x = torch.randint(50, (3, 4)), normal((50, 32)), normal((4, 64), torch.bfloat16)
    mrope = partial(torch_npu.npu_mrope, mrope_section=[3, 6, 7], rotary_mode=mode)
    axes = ([0] * 3 + [1] * 6 + [2] * 7) * 2
    rows = torch.stack([cache[positions[axis], column] for column, axis in enumerate(axes)], 1)
    assert_turned_by_rows(run(mrope, positions, x, x, cache, 32)[0], x, rows, 32, mode)


@each_dtype("cache_dtype")
def test_slices_of_a_fused_projection_leave_the_values_alone(cache_dtype):
    fused = normal((301, 7 * 64), torch.bfloat16).npu()
    query, key, value = fused.split([5 * 64, 64, 64], 1)
    before = value.cpu()
    with threads(3):
        check_cached(
            torch.randint(9, (301,), dtype=torch.int32), query, key, 64, uniform((9, 64), -1, 1, cache_dtype), "half"
        )
    assert_identical(value, before)


@pytest.mark.parametrize("shape", [(6, 3, 8), (2, 3, 24), (2, 3, 3, 8)])
@each_layout
def test_cached_shapes_and_layouts(layout, shape):
    query = arrange(normal(shape), "contiguous" if layout == "expanded" else layout)
    cache = normal((5, 8))
    for table in (cache, arrange(cache, layout)):
        check_cached(torch.randint(5, (2, 3)), query, normal((6, 8)).npu(), 8, table, "interleave")


@each_dtype()
@pytest.mark.parametrize("layout", ["contiguous", "padded_rows", "stepped"])
def test_one_tensor_passed_as_query_and_key_is_turned_once(layout, dtype):
    x, cache = normal((3, 2, 8), dtype), normal((3, 8), dtype)
    cached, given = arrange(x, layout), arrange(x, layout)
    torch_npu._npu_rotary_embedding(torch.arange(3).npu(), cached, cached[:], 8, cache.npu(), True)
    cos, sin = (half.repeat(1, 1, 2) for half in cache.npu().unsqueeze(1).chunk(2, -1))
    for y in (cached, *torch_npu.npu_apply_rotary_pos_emb(given, given[:], cos, sin, "TND")):
        assert_turned_by_rows(y, x, cache, 8, "half")


def test_cached_without_tokens_or_key_heads():
    cache = normal((5, 8))
    results = run(torch_npu.npu_mrope, torch.zeros(0).long(), torch.ones(0, 16), torch.ones(0, 8), cache, 8)
    assert [result.shape for result in results] == [(0, 16), (0, 8)]
    query = normal((2, 16))
    turned, key = run(torch_npu.npu_mrope, torch.tensor([4, 1]), query, torch.ones(2, 0), cache, 8)
    assert_turned_by_rows(turned, query, cache[[4, 1]], 8, "half")
    assert key.shape == (2, 0)


@each_dtype()
@each_mode
@pytest.mark.parametrize(
    ("sections", "cache_mode", "axes"),
    [
        ([2, 5, 4], "default", "00111112222"),
        ([3, 0, 2, 6], "default", "00022333333"),
        ([6, 3, 2], "interleave", "01201201000"),
        ([1, 5, 5], "interleave", "01201201201"),
    ],
)
def test_mrope_takes_each_pair_from_its_axis(sections, cache_mode, axes, mode, dtype):
    positions, cache = torch.randint(50, (len(sections), 4)), normal((50, 22), dtype)
    inputs = normal((4, 72), dtype), normal((4, 24), dtype)
    mrope = partial(torch_npu.npu_mrope, mrope_section=sections, rotary_mode=mode, cache_mode=cache_mode)
    rows = torch.stack([cache[positions[int(axis)], column] for column, axis in enumerate(axes * 2)], 1)
    for actual, x in zip(run(mrope, positions.t().contiguous().npu().t(), *inputs, cache, 24), inputs, strict=True):
        assert_turned_by_rows(actual, x, rows, 24, mode)


@pytest.mark.parametrize("seed", range(20))
def test_a_position_outside_the_cache_changes_nothing(seed):
    rng = random.Random(seed)
    tokens, rows, dtype = rng.randint(1, 9), seed % 9, rng.choice(FLOAT_TYPES)
    positions = torch.randint(max(rows, 1), (3, tokens))
    positions[2, rng.randrange(tokens)] = rng.choice([-1, rows, 2**31, 2**32, 2**63 - 1, -(2**63)])
    x, cache = normal((tokens, 16), dtype), normal((rows, 8), dtype).npu()
    query, key = x.npu(), x.npu()
    with pytest.raises(IndexError, match="_npu_rotary_embedding: expected an element of positions"):
        torch_npu._npu_rotary_embedding(positions[2].npu(), query, key, 8, cache, True)
    with pytest.raises(IndexError, match="npu_mrope: expected an element of positions"):
        torch_npu.npu_mrope(positions.npu(), query, key, cache, 8, mrope_section=[2, 1, 1])
    assert_identical(query, x)
    assert_identical(key, x)


GOOD_CACHED = {
    "positions": torch.zeros(3, dtype=torch.int64),
    "query": torch.ones(3, 16),
    "key": torch.ones(3, 8),
    "cos_sin_cache": torch.ones(5, 8),
    "head_size": 8,
}
BAD_CACHED = [
    {"positions": torch.zeros(3)},
    {"positions": torch.zeros(2, dtype=torch.int64)},
    {"query": torch.ones(3, 12)},
    {"query": torch.ones(48)},
    {"key": torch.ones(4, 8)},
    {"key": torch.ones(3, 8).half()},
    {"cos_sin_cache": torch.ones(8)},
    {"cos_sin_cache": torch.ones(5, 7)},
    {"cos_sin_cache": torch.ones(5, 16)},
    {"head_size": 0},
    {"head_size": -8},
]
THREE_AXES = {"positions": torch.zeros(3, 3, dtype=torch.int64)}
BAD_MROPE = [
    {"rotary_mode": "quarter"},
    {"cache_mode": "shuffled"},
    THREE_AXES,
    THREE_AXES | {"mrope_section": [1, 1, 1]},
    THREE_AXES | {"mrope_section": [5, -2, 1]},
    THREE_AXES | {"mrope_section": [1, 1, 1, 1]},
    {"mrope_section": [2, 2]},
    {"mrope_section": [1, 1, 1, 1], "cache_mode": "interleave"},
]


def on_device(keywords):
    return {name: value.npu() if torch.is_tensor(value) else value for name, value in keywords.items()}


@pytest.mark.parametrize("change", BAD_CACHED)
def test_rotary_embedding_rejects(change):
    with rejected_by("_npu_rotary_embedding: expected"):
        torch_npu._npu_rotary_embedding(**on_device(GOOD_CACHED | change), is_neox_style=True)


@pytest.mark.parametrize("change", BAD_CACHED + BAD_MROPE)
def test_mrope_rejects(change):
    with rejected_by("npu_mrope: "):
        torch_npu.npu_mrope(**on_device(GOOD_CACHED | change))
