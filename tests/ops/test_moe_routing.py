import collections
import functools
import itertools
import random

import pytest
import torch
from op_checks import (
    FLOAT_TYPES,
    arrange,
    assert_identical,
    assert_rounded,
    each_dtype,
    each_layout,
    normal,
    rejected_by,
    run,
    to_device,
    uniform,
    wide,
)

import torch_npu

EXPERTS = 6


def choices(tokens, k):
    return torch.randint(EXPERTS, (tokens, k), dtype=torch.int32)


def init_v2(x, ids, **keywords):
    keywords = {name: to_device(value) for name, value in ({"expert_num": EXPERTS} | keywords).items()}
    return run(functools.partial(torch_npu.npu_moe_init_routing_v2, **keywords), x, ids)


def slots_of_rows(ids, experts, capacity=None):
    """The slot that each row holds, or None for padding."""
    rows = []
    for expert in experts:
        slots = [slot for slot, chosen in enumerate(ids.flatten().tolist()) if chosen == expert]
        rows += slots if capacity is None else (slots + [None] * capacity)[:capacity]
    return rows


def expanded(x, slots, k, count):
    out = x.new_zeros(count, *x.shape[1:])
    for row, slot in enumerate(slots[:count]):
        if slot is not None:
            out[row] = x[slot // k]
    return out


def gather_indices(slots, ids):
    return [slots.index(slot) if slot in slots else -1 for slot in range(ids.numel())]


@each_dtype(dtypes=[*FLOAT_TYPES, torch.int8])
@pytest.mark.parametrize("active", [[], [2, 5], [3, 3]], ids=str)
@pytest.mark.parametrize("active_num", [-1, 0, 7, 99])
def test_v2_sorts_the_active_experts(active_num, active, dtype):
    x, ids, scale = normal((9, 21), std=20).to(dtype), choices(9, 3), normal(9)
    slots = slots_of_rows(ids, range(*active or [EXPERTS]))
    count = min(active_num, 27) if active_num > 0 else 27
    rows, gather, _, scales = init_v2(x, ids, scale=scale, active_num=active_num, active_expert_range=active)
    assert_identical(rows, expanded(x, slots, 3, count))
    assert_identical(scales, expanded(scale, slots, 3, count))
    assert gather.tolist() == gather_indices(slots, ids)
    scatter = init_v2(x, ids, active_expert_range=active, row_idx_type=1)[1].tolist()
    assert (scatter[: len(slots)], sorted(scatter)) == (slots, list(range(27)))


def test_v2_counts():
    ids = torch.tensor([[4, 1], [0, 4], [5, 4], [1, -1], [EXPERTS, 2]], dtype=torch.int32)
    count = functools.partial(init_v2, normal((5, 2)), ids, active_expert_range=[1, 5], expert_tokens_num_flag=True)
    assert count(expert_tokens_num_type=0)[2].tolist() == [2, 3, 3, 6]
    assert count(expert_tokens_num_type=1)[2].tolist() == [2, 1, 0, 3]
    assert count(expert_tokens_num_type=2)[2].tolist() == [[1, 2], [2, 1], [4, 3], [0, 0], [0, 0], [0, 0]]


@pytest.mark.parametrize("capacity", [1, 4, 30])
def test_v2_drops_and_pads(capacity):
    x, ids = normal((9, 21), torch.bfloat16), choices(9, 3)
    slots = slots_of_rows(ids, range(EXPERTS), capacity)
    rows, gather, counts, _ = init_v2(x, ids, drop_pad_mode=1, expert_capacity=capacity, expert_tokens_num_type=1)
    assert_identical(rows, expanded(x, slots, 3, len(slots)).view(EXPERTS, capacity, 21))
    assert gather.tolist() == gather_indices(slots, ids)
    assert_identical(counts, ids.flatten().bincount(minlength=EXPERTS))


def test_v2_static_quantisation_leaves_padding_zero():
    x, ids = torch.randint(-200, 200, (9, 21)).half(), choices(9, 3)
    settings = {"quant_mode": 0, "drop_pad_mode": 1, "expert_capacity": 7}
    rows = init_v2(x, ids, scale=torch.tensor([0.75]), offset=torch.tensor([3.0]), **settings)[0]
    values = (wide(x) * 0.75 + 3).round().clamp(-128, 127).char()
    assert_identical(rows.flatten(0, 1), expanded(values, slots_of_rows(ids, range(EXPERTS), 7), 3, EXPERTS * 7))


@each_dtype()
@pytest.mark.parametrize("smooth_rows", [0, 1, 3])
def test_v2_dynamic_quantisation(smooth_rows, dtype):
    x, ids, smooth = normal((9, 21), dtype), choices(9, 3), uniform((max(smooth_rows, 1), 21), 0.5, 2)
    x[4] = 0
    slots = slots_of_rows(ids, range(2, 5))
    exact = expanded(wide(x), slots, 3, 27)
    if smooth_rows:
        exact[: len(slots)] *= smooth.expand(3, 21)[ids.flatten()[slots] - 2]
    rows, _, _, scales = init_v2(
        x, ids, scale=smooth if smooth_rows else None, quant_mode=1, active_expert_range=[2, 5]
    )
    assert_rounded(scales, exact.abs().amax(1) / 127, torch.float32)
    assert rows.dtype == torch.int8
    assert ((rows - (exact / wide(scales)[:, None]).nan_to_num()).abs() <= 0.5001).all()


@pytest.mark.parametrize(("tokens", "k", "width"), [(0, 2, 8), (3, 0, 8), (3, 2, 0)])
@pytest.mark.parametrize("quant_mode", [-1, 1])
def test_v2_empty_tensors(quant_mode, tokens, k, width):
    rows, gather, ends, scales = init_v2(normal((tokens, width)), choices(tokens, k), quant_mode=quant_mode)
    assert (rows.shape, len(gather), ends[-1], len(scales)) == ((tokens * k, width), *[tokens * k] * 3)


@each_dtype()
@pytest.mark.parametrize("active_num", [0, 4, 99])
def test_init_routing(active_num, dtype):
    x, ids, numbers = normal((7, 21), dtype), choices(7, 3), torch.randperm(21).int().view(7, 3)
    rows, gather, experts = run(torch_npu.npu_moe_init_routing, x, numbers, ids, active_num)
    order = numbers.flatten()[slots_of_rows(ids, range(EXPERTS))]
    assert_identical(rows, x[order[: 3 * active_num] % 7])
    assert_identical(gather, order.argsort().int())
    assert_identical(experts, ids.flatten().sort().values)


@pytest.mark.parametrize("ids", [[], [0, 0, 2, 2, 2, 3], [1, 4, 4]], ids=str)
def test_compute_expert_tokens(ids):
    counts = collections.Counter(ids)
    ends = run(torch_npu.npu_moe_compute_expert_tokens, torch.tensor(ids, dtype=torch.int32), 4)
    assert_identical(ends, torch.tensor([*itertools.accumulate(counts[expert] for expert in range(4))]).int())


def check_finalize(rows, skips, bias, scales, slots, ids, mode, k=1):
    """`slots` is [tokens, k]."""

    def reference(transform):
        def value(tensor):
            return transform(wide(tensor))

        flat = value(rows).flatten(0, -2)
        out = sum((value(skip) for skip in skips if skip is not None), flat.new_zeros(len(slots), flat.shape[1]))
        for token, choice in itertools.product(*map(range, slots.shape)):
            row = flat[slots[token, choice]] if slots[token, choice] >= 0 else 0
            row = row + (0 if bias is None else value(bias)[ids[token, choice]])
            out[token] += row * (1 if scales is None else value(scales)[token, choice])
        return out

    listed = (slots.T if mode < 2 else slots).flatten().int()
    out = run(torch_npu.npu_moe_finalize_routing, rows, *skips, bias, scales, listed, ids, mode, k)
    assert_rounded(out, reference(torch.clone), rows.dtype, magnitude=reference(torch.abs))


@each_dtype()
@pytest.mark.parametrize("mode", range(4))
def test_finalize(mode, dtype):
    rows = normal((EXPERTS, 2, 21) if mode % 2 else (15, 21), dtype)
    slots = torch.randint(-1, 12, (5, 3)) if mode % 2 else torch.randperm(15).view(5, 3)
    skip, bias, scales = normal((5, 21), dtype), normal((EXPERTS, 21), dtype), normal((5, 3), dtype)
    check_finalize(rows, [skip, -2 * skip], bias, scales, slots, choices(5, 3), mode)
    check_finalize(rows, [skip, None], None, scales.float(), slots, None, mode)
    check_finalize(rows, [None, None], bias, None, slots, choices(5, 3), mode, k=3)


@each_dtype()
def test_a_dropped_slot_still_adds_its_bias(dtype):
    rows, bias, scales = (torch.tensor(each, dtype=dtype) for each in ([[[1]], [[2]]], [[10], [20]], [[2, 3]]))
    slots, ids = torch.tensor([0, -1]), torch.tensor([[0, 1]])
    assert run(torch_npu.npu_moe_finalize_routing, rows, None, None, bias, scales, slots, ids, 1).item() == 82


@each_layout
def test_layouts(layout):
    x, skip, bias, scales = (arrange(normal(shape), layout) for shape in [(15, 21), (5, 21), (EXPERTS, 21), (5, 3)])
    ids = choices(3, 5).T
    check_finalize(x, [skip, skip], bias, scales, torch.randperm(15).view(5, 3), ids, 0)
    assert_identical(init_v2(skip, ids)[0], expanded(skip.cpu(), slots_of_rows(ids, range(EXPERTS)), 3, 15))


def test_a_whole_layer_through_both_generations():
    x, logits, weight = normal((11, 8)), normal((11, EXPERTS)), normal((EXPERTS, 8, 5))
    probs, ids = wide(logits).softmax(1).topk(2)
    exact = torch.einsum("tk,th,tkhn->tn", probs, wide(x), wide(weight)[ids])

    probs, ids, numbers = torch_npu.npu_moe_gating_top_k_softmax(logits.npu(), k=2)
    rows, gather, experts = torch_npu.npu_moe_init_routing(x.npu(), numbers, ids, 11)
    first = rows, gather, torch_npu.npu_moe_compute_expert_tokens(experts, EXPERTS).long(), 0
    second = *torch_npu.npu_moe_init_routing_v2(x.npu(), ids, expert_num=EXPERTS, expert_tokens_num_flag=True)[:3], 2
    for rows, gather, ends, mode in (first, second):
        [y] = torch_npu.npu_grouped_matmul([rows], [weight.npu()], group_list=ends, group_type=0, split_item=3)
        out = torch_npu.npu_moe_finalize_routing(y, None, None, None, probs, gather, None, mode)
        assert_rounded(out, exact, torch.float32, magnitude=exact.abs().max(), ulps=8)


@pytest.mark.parametrize("seed", range(30))
def test_one_bad_index_is_refused(seed):
    rng = random.Random(seed)
    tokens, k = rng.randint(1, 6), rng.randint(1, 4)
    x, ids, slots = normal((tokens, 5)), choices(tokens, k), torch.randperm(tokens * k).int()
    rows, bias, scales = normal((tokens * k, 5)), normal((EXPERTS, 5)), normal((tokens, k))

    def spoiled(indices, end):
        bad = indices.long().flatten()
        bad[rng.randrange(len(bad))] = rng.choice([-2, end, 2**31, 2**32, -(2**63), 2**63 - 1])
        return bad.view(indices.shape)

    for operator, *args in [
        (functools.partial(torch_npu.npu_moe_init_routing_v2, expert_num=EXPERTS), x, spoiled(ids, EXPERTS + 1)),
        (torch_npu.npu_moe_init_routing, x, spoiled(slots, len(slots)).view_as(ids), ids, tokens),
        (torch_npu.npu_moe_compute_expert_tokens, spoiled(ids, EXPERTS + 1).flatten().sort().values, EXPERTS),
        (torch_npu.npu_moe_finalize_routing, rows, None, None, bias, scales, spoiled(slots, len(slots)), ids, seed % 4),
        (torch_npu.npu_moe_finalize_routing, rows, None, None, bias, scales, slots, spoiled(ids, EXPERTS), seed % 4),
    ]:
        with rejected_by(r"npu_moe_\w+: expected \w+ to hold values"):
            run(operator, *args)


X, IDS, ROWS, SLOTS = torch.ones(3, 4), torch.ones(3, 2).int(), torch.ones(6, 4), torch.arange(6).int()
BAD_V2 = [
    {"x": X[:2]},
    {"x": X.char(), "quant_mode": 1},
    {"ids": IDS.float()},
    {"ids": IDS[:, 0]},
    {"expert_num": -1},
    {"expert_num": 2**40},
    {"active_num": -2},
    {"active_expert_range": [3, 2]},
    {"active_expert_range": [-1, 2]},
    {"active_expert_range": [0, EXPERTS + 1]},
    {"active_expert_range": [0, 1, 2]},
    {"drop_pad_mode": 1},
    {"drop_pad_mode": 1, "expert_capacity": 2**31 - 1},
    {"drop_pad_mode": 1, "expert_capacity": 2, "row_idx_type": 1},
    {"drop_pad_mode": 1, "expert_capacity": 2, "active_expert_range": [1, 3]},
    {"drop_pad_mode": 2},
    {"expert_tokens_num_type": 3},
    {"quant_mode": -2},
    {"quant_mode": 0, "scale": torch.ones(1)},
    {"quant_mode": 1, "scale": torch.ones(2, 4)},
    {"scale": torch.ones(4)},
    {"offset": torch.ones(1)},
]


@pytest.mark.parametrize("change", BAD_V2, ids="+".join)
def test_v2_rejects(change):
    with rejected_by("npu_moe_init_routing_v2: expected"):
        init_v2(**{"x": X, "ids": IDS} | change)


@pytest.mark.parametrize("change", [{"quant_mode": 2}, {"x_dtype": torch_npu.hifloat8}], ids="+".join)
def test_v2_modes_of_other_chips_are_not_implemented(change):
    with pytest.raises(NotImplementedError, match="npu_moe_init_routing_v2"):
        init_v2(X, IDS, **change)


BAD_CALLS = {
    "repeated_number": ("init_routing", X, IDS, IDS, 3),
    "numbers_shape": ("init_routing", X, SLOTS, IDS, 3),
    "active_num": ("init_routing", X, SLOTS.view(3, 2), IDS, -1),
    "unsorted": ("compute_expert_tokens", SLOTS.flip(0), 6),
    "no_experts": ("compute_expert_tokens", SLOTS, 0),
    "absurd_experts": ("compute_expert_tokens", SLOTS, 2**40),
    "mode": ("finalize_routing", ROWS, None, None, None, None, SLOTS, None, 4),
    "zero_k": ("finalize_routing", ROWS, None, None, None, None, SLOTS, None, 0, 0),
    "uneven_k": ("finalize_routing", ROWS, None, None, None, None, SLOTS, None, 0, 4),
    "k_of_scales": ("finalize_routing", ROWS, None, None, None, IDS.float(), SLOTS, None, 0, 3),
    "scales_size": ("finalize_routing", ROWS, None, None, None, X, SLOTS, None),
    "skip_shape": ("finalize_routing", ROWS, X, None, None, None, SLOTS, None),
    "skip_dtype": ("finalize_routing", ROWS, ROWS, ROWS.half(), None, None, SLOTS, None),
    "bias_without_ids": ("finalize_routing", ROWS, None, None, X, None, SLOTS, None),
    "ids_shape": ("finalize_routing", ROWS, None, None, X, None, SLOTS, IDS),
}


@pytest.mark.parametrize("case", BAD_CALLS)
def test_rejects(case):
    name, *args = BAD_CALLS[case]
    with rejected_by(f"npu_moe_{name}: expected"):
        run(getattr(torch_npu, f"npu_moe_{name}"), *args)
