import functools
import math
import random

import pytest
import torch
from op_checks import (
    AWKWARD_SIZES,
    FLOAT_TYPES,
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
    wide,
)
from torch.fx.experimental.proxy_tensor import make_fx

import torch_npu

permute, unpermute = torch_npu.npu_moe_token_permute, torch_npu.npu_moe_token_unpermute


def ranks(ids):
    return ids.flatten().argsort(stable=True).argsort().int()


def reference_unpermute(permuted, sorted_indices, probs):
    """As a product with the matrix of each token's share of each row."""
    rows = sorted_indices.view(probs.shape).unsqueeze(2) == torch.arange(len(permuted))
    return (rows * probs.unsqueeze(2)).sum(1) @ permuted


def check_permute(tokens, ids, limit=None):
    k = math.prod(ids.shape[1:])
    order = ids.flatten().argsort(stable=True)[: limit or None]
    permuted, sorted_indices = run(permute, tokens, ids, limit)
    assert_identical(permuted, tokens.cpu()[order // max(k, 1)])
    assert_identical(sorted_indices, ranks(ids))

    grad, ones = normal(permuted.shape, tokens.dtype), torch.ones(len(tokens), k, dtype=torch.float64)
    exact, terms = (reference_unpermute(g, sorted_indices, ones) for g in (wide(grad), wide(grad).abs()))
    dtokens = run(torch_npu.npu_moe_token_permute_grad, tokens, grad, ids, sorted_indices)
    assert_rounded(dtokens, exact, tokens.dtype, magnitude=terms)
    from_sizes = run(torch_npu.npu_moe_token_permute_grad_v2, grad, sorted_indices, len(tokens), tokens.dtype, k)
    assert_identical(from_sizes, dtokens)


def check_unpermute(permuted, sorted_indices, probs):
    weights = torch.ones(len(sorted_indices), 1) if probs is None else probs
    grad = normal((len(weights), permuted.shape[1]), permuted.dtype)

    def reference(transform):
        inputs = [transform(wide(tensor)).requires_grad_() for tensor in (permuted, weights)]
        out = reference_unpermute(inputs[0], sorted_indices, inputs[1])
        return out.detach(), *torch.autograd.grad(out, inputs, transform(wide(grad)))

    exact, terms = reference(torch.clone), reference(torch.abs)
    assert_rounded(run(unpermute, permuted, sorted_indices, probs), exact[0], permuted.dtype, magnitude=terms[0])
    grads = run(torch_npu.npu_moe_token_unpermute_grad, permuted, grad, sorted_indices, probs)
    assert_rounded(grads[0], exact[1], permuted.dtype, magnitude=terms[1])
    if probs is not None:
        assert_rounded(grads[1], exact[2], probs.dtype, magnitude=terms[2])
    saved = (len(permuted), permuted.dtype, probs, False, None, None if probs is None else permuted)
    from_sizes = run(torch_npu.npu_moe_token_unpermute_grad_v2, grad, sorted_indices, *saved)
    for actual, expected in zip(from_sizes, grads, strict=True):
        assert_identical(actual, expected)


def test_worked_example():
    tokens, ids = torch.tensor([[1.0], [2.0], [3.0]]), torch.tensor([[4, 0], [0, 1], [1, 4]])
    permuted, sorted_indices = run(permute, tokens, ids)
    assert (permuted.flatten().tolist(), sorted_indices.tolist()) == ([1, 2, 2, 3, 1, 3], [4, 0, 1, 2, 3, 5])
    probs = torch.tensor([[1, 2], [0.5, 0], [-1, 4]])
    assert run(unpermute, permuted, sorted_indices, probs).flatten().tolist() == [3, 1, 9]


@each_dtype()
def test_widths_around_vector_widths(dtype):
    for width in AWKWARD_SIZES:
        ids = torch.randint(4, (5, 3))
        check_permute(normal((5, width), dtype), ids)
        check_unpermute(normal((15, width), dtype), ranks(ids), normal((5, 3), dtype))


@each_dtype(dtypes=[torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("tokens", "k", "width"), [(150, 2, 8), (7, 9, 520), (2, 5, 16_400)])
def test_rows_of_whole_packs(tokens, k, width, dtype):
    ids = torch.randint(16, (tokens, k))
    check_permute(normal((tokens, width), dtype), ids)
    check_unpermute(normal((tokens * k, width), dtype), ranks(ids), normal((tokens, k)))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize(
    ("count", "low", "high"), [(1025, -4, 4), (2100, 1015, 1025), (3000, 7, 8), (70_001, -1, 1021), (2**18 + 1, -9, 9)]
)
def test_many_ids_are_ranked_stably(count, low, high, dtype):
    """Across a GPU's blocks and tiles, either side of the ids that it counts, and beyond the number that it counts."""
    ids = torch.randint(low, high, (count,), dtype=dtype)
    assert_identical(run(permute, torch.empty(count, 0), ids)[1], ranks(ids))


def test_misaligned_operands():
    ids = torch.randint(4, (5, 3))
    check_permute(arrange(normal((5, 64), torch.float16), "offset"), ids)
    for permuted, probs in each_misaligned(normal((15, 64), torch.float16), normal((5, 3))):
        check_unpermute(permuted, ranks(ids), probs)


@pytest.mark.parametrize("slots", [[0, 1, 1, 3], [2, -1, 0, 3], [3, 3, 3, 3], [-1] * 4], ids=str)
def test_slots_that_are_no_permutation(slots):
    check_unpermute(normal((4, 16)), torch.tensor(slots), normal((2, 2)))


@pytest.mark.parametrize("limit", [0, 1, 11, 18, 1000, -1, -18])
def test_num_out_tokens_drops_the_last_rows(limit):
    ids = torch.randint(4, (6, 3), dtype=torch.int32)
    check_permute(normal((6, 19)), ids, limit)
    check_unpermute(normal((18, 19))[: limit or None], ranks(ids), normal((6, 3)))


@each_dtype()
def test_one_choice_and_no_probs(dtype):
    ids = torch.randint(3, (9,))
    check_permute(normal((9, 21), dtype), ids)
    check_unpermute(normal((9, 21), dtype), ranks(ids), None)


def test_float_probs_beside_half_tokens():
    check_unpermute(normal((12, 21), torch.bfloat16), torch.randperm(12), normal((4, 3)))


def test_ids_are_only_compared():
    extremes = torch.iinfo(torch.int64)
    check_permute(normal((3, 4)), torch.tensor([[extremes.max, -1], [extremes.min, 7], [-1, 0]]))


@pytest.mark.parametrize("width", [3, 8, 300])
def test_permuting_keeps_any_bits(width):
    ids = torch.randint(4, (5, 2))
    for dtype in (torch.int8, torch.float16, torch.float32):
        stored = torch.randint(256, ((5 * width + 1) * dtype.itemsize,), dtype=torch.uint8)
        for skipped in (0, 1):
            tokens = stored.npu().view(dtype)[skipped:][: 5 * width].view(5, width)
            expected = tokens.cpu()[ids.flatten().argsort(stable=True) // 2]
            assert_identical(permute(tokens, ids.npu())[0].view(torch.uint8), expected.view(torch.uint8))


@each_dtype()
def test_rows_of_probability_zero_are_not_read(dtype):
    permuted = torch.tensor([[1.0], [math.nan], [2.0]], dtype=dtype)
    out = run(unpermute, permuted, torch.tensor([0, 1, 1, 2]), torch.tensor([[3.0, 0], [0, 4]]))
    assert out.tolist() == [[3], [8]]


@pytest.mark.parametrize(("tokens", "k", "width"), [(0, 2, 8), (3, 0, 8), (3, 2, 0)])
def test_empty_tensors(tokens, k, width):
    ids = torch.randint(4, (tokens, k))
    check_permute(normal((tokens, width)), ids)
    check_unpermute(normal((tokens * k, width)), ranks(ids), normal((tokens, k)))


@each_layout
def test_layouts(layout):
    ids = torch.randint(4, (3, 6)).T
    check_permute(arrange(normal((6, 19), torch.bfloat16), layout), ids)
    check_unpermute(arrange(normal((18, 19)), layout), ranks(ids), arrange(normal((6, 3)), layout))


def test_streamed_outputs_split_between_threads():
    tokens, ids = normal((1030, 2050), torch.bfloat16), torch.randint(8, (1030, 4))
    with threads(3):
        permuted, sorted_indices = permute(tokens.npu(), ids.npu())
        assert_identical(permuted, tokens[ids.flatten().argsort(stable=True) // 4])
        restored = unpermute(permuted, sorted_indices)
        assert_identical(restored, tokens.repeat_interleave(4, 0))
        assert_identical(torch_npu.npu_moe_token_unpermute_grad(permuted, restored, sorted_indices)[0], permuted)


@pytest.mark.parametrize("limit", [None, 4])
def test_first_and_second_derivatives_match_finite_differences(limit):
    ids = torch.randint(3, (3, 2)).npu()

    def layer(tokens, probs):
        permuted, sorted_indices = permute(tokens, ids, limit)
        return unpermute(permuted.square(), sorted_indices, probs), unpermute(permuted, sorted_indices)

    inputs = leaf(normal((3, 2), torch.float64)), leaf(torch.tensor([[0.5, 0], [1, 2], [-1, 3]], dtype=torch.float64))
    assert torch.autograd.gradcheck(layer, inputs)
    assert torch.autograd.gradgradcheck(layer, inputs)


def test_only_indices_are_kept_for_backward_without_probs():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.dtype), lambda packed: packed):
        unpermute(*permute(leaf(normal((3, 4))), torch.randint(3, (3, 2)).npu()))
    assert saved == [torch.int64, torch.int32]


def test_a_traced_layer_serves_any_number_of_tokens():
    def layer(tokens, ids, probs):
        permuted, sorted_indices = permute(tokens, ids)
        weighted = unpermute(permuted.sin(), sorted_indices, probs)
        return weighted + unpermute(permuted, sorted_indices).view(-1, 2, 4).sum(1)

    def outcome(function, tokens, ids, probs):
        out = function(tokens, ids, probs)
        return out, *torch.autograd.grad(out.sum(), (tokens, probs))

    def inputs(count):
        return leaf(normal((count, 4))), torch.randint(3, (count, 2)).npu(), leaf(normal((count, 2)))

    traced = make_fx(functools.partial(outcome, layer), tracing_mode="symbolic")(*inputs(5))
    others = inputs(7)
    for actual, expected in zip(traced(*others), outcome(layer, *others), strict=True):
        assert_identical(actual, expected)


@pytest.mark.parametrize("seed", range(40))
def test_random_sorted_indices(seed):
    """Repeated and dropped rows are computed, and any other index is refused."""
    rng = random.Random(seed)
    tokens, k, rows, dtype = rng.randint(1, 6), rng.randint(1, 4), rng.randint(0, 24), rng.choice(FLOAT_TYPES)
    permuted, probs = normal((rows, rng.randint(1, 40)), dtype), normal((tokens, k), dtype)
    limit = max(rows, tokens * k)
    sorted_indices = torch.tensor([rng.randrange(-1, limit) for _ in range(tokens * k)])
    check_unpermute(permuted, sorted_indices, probs)

    sorted_indices[rng.randrange(tokens * k)] = rng.choice([-2, limit, 2**31, 2**32, -(2**63), 2**63 - 1])
    for operator, *args in [
        (unpermute, permuted, sorted_indices, probs),
        (
            torch_npu.npu_moe_token_unpermute_grad,
            permuted,
            permuted.new_ones(tokens, permuted.shape[1]),
            sorted_indices,
            probs,
        ),
        (torch_npu.npu_moe_token_permute_grad_v2, permuted, sorted_indices, tokens, dtype, k),
    ]:
        with rejected_by("expected sorted_indices to hold values"):
            run(operator, *args)


TOKENS, IDS, ROWS, SLOTS = torch.ones(3, 4), torch.ones(3, 2).long(), torch.ones(6, 4), torch.arange(6)
PROBS = torch.ones(3, 2)
BAD_CALLS = {
    "tokens_rank": ("permute", TOKENS[0], IDS),
    "ids_rank": ("permute", TOKENS, IDS[..., None]),
    "ids_dtype": ("permute", TOKENS, PROBS),
    "ids_rows": ("permute", TOKENS, IDS[:2]),
    "drops_too_many": ("permute", TOKENS, IDS, -7),
    "rows_rank": ("unpermute", ROWS[None], SLOTS),
    "integer_rows": ("unpermute", ROWS.int(), SLOTS),
    "slots_rank": ("unpermute", ROWS, SLOTS.view(3, 2)),
    "probs_size": ("unpermute", ROWS, SLOTS, PROBS[:2]),
    "probs_rank": ("unpermute", ROWS, SLOTS, PROBS.flatten()),
    "grad_width": ("permute_grad", TOKENS, ROWS[:, :3], IDS, SLOTS),
    "slot_count": ("permute_grad_v2", ROWS, SLOTS, 3, torch.float32, 3),
    "negative_sizes": ("permute_grad_v2", ROWS, SLOTS, -3, torch.float32, -2),
    "grad_rows": ("unpermute_grad", ROWS, ROWS, SLOTS, PROBS),
    "grad_dtype": ("unpermute_grad", ROWS, TOKENS.half(), SLOTS, PROBS),
    "probs_without_rows": ("unpermute_grad_v2", TOKENS, SLOTS, 6, torch.float32, PROBS),
    "absurd_rows": ("unpermute_grad_v2", ROWS, SLOTS, 2**60, torch.float32),
}


@pytest.mark.parametrize("case", BAD_CALLS)
def test_rejects(case):
    name, *args = BAD_CALLS[case]
    with rejected_by(f"npu_moe_token_{name}: expected"):
        run(getattr(torch_npu, f"npu_moe_token_{name}"), *args)


def test_padded_mode_is_not_implemented():
    for operator, *args in [(permute, TOKENS, IDS, None), (unpermute, ROWS, SLOTS, None)]:
        with pytest.raises(NotImplementedError, match="padded_mode"):
            run(operator, *args, True)
