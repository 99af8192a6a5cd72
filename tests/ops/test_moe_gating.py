import functools
import math
import random

import pytest
import torch
from op_checks import (
    accumulation_type,
    arrange,
    assert_identical,
    assert_rounded,
    each_dtype,
    each_layout,
    each_shape,
    leaf,
    normal,
    rejected_by,
    run,
    threads,
    to_device,
    wide,
)

import torch_npu

each_weighting = pytest.mark.parametrize(("norm_type", "renorm"), [(0, 0), (0, 1), (1, 0)])


def logits(tokens, experts, dtype=torch.float32):
    """Far enough apart that no rounding changes their order."""
    return ((torch.rand(tokens, experts).argsort(1) - experts / 2) / 8).to(dtype)


def top_k(x, k, **keywords):
    keywords = {name: to_device(value) for name, value in keywords.items()}
    return run(functools.partial(torch_npu.npu_moe_gating_top_k, **keywords), x, k)


def best(values, count):
    return sorted(range(len(values)), key=lambda i: -values[i])[:count]


def reference_weights(x, ids, norm_type, renorm, factor=1.0, eps=1e-20):
    scores = x.sigmoid() if norm_type else x.softmax(1)
    chosen = scores.gather(1, ids.long())
    return factor * (chosen / (chosen.sum(1, keepdim=True) + eps) if norm_type or renorm else chosen), scores


@each_dtype()
@each_shape([(7, 19), (2, 3, 5), (0, 4)])
@pytest.mark.parametrize("k", [0, 1, 4])
def test_top_k_softmax(k, shape, dtype):
    x = logits(torch.Size(shape[:-1]).numel(), shape[-1], dtype).view(shape)
    finished = torch.rand(shape[:-1]) < 0.4
    exact, exact_ids = wide(x).softmax(-1).topk(k)
    y, ids, numbers = run(torch_npu.npu_moe_gating_top_k_softmax, x, finished, k)
    assert_rounded(y, exact, dtype, ulps=8)
    assert_identical(ids, exact_ids.masked_fill(finished[..., None], shape[-1]).int())
    tokens = torch.arange(finished.numel()).view(*finished.shape, 1)
    assert_identical(numbers, (tokens + finished.numel() * torch.arange(k)).int())


def test_ties_go_to_the_lower_id():
    x = torch.zeros(1, 64)
    assert run(torch_npu.npu_moe_gating_top_k_softmax, x, None, 3)[1].tolist() == [[0, 1, 2]]
    assert top_k(x, 3, group_count=32, k_group=2)[1].tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("seed", range(20))
def test_random_choices_follow_a_stable_sort(seed):
    """Equal logits leave the choice to the bias."""
    rng = random.Random(seed)
    experts = rng.choice([1, 2, 9, 70, 300])
    k = rng.choice([1, experts, rng.randint(1, min(experts, 64))])
    bias = torch.tensor([rng.choice([math.nan, math.inf, -math.inf, *range(-9, 9)]) for _ in range(experts)]).float()
    ids = top_k(torch.zeros(3, experts), k, bias=bias)[1]
    assert_identical(ids, bias.argsort(stable=True, descending=True)[:k].int().expand(3, k))


def test_tokens_split_between_threads():
    x = logits(301, 64)
    with threads(3):
        assert_identical(top_k(x, 8)[1], x.topk(8).indices.int())


@each_dtype()
@each_weighting
def test_top_k_weights(norm_type, renorm, dtype):
    x = logits(7, 19, dtype)
    y, ids, scores = top_k(x, 4, norm_type=norm_type, renorm=renorm, routed_scaling_factor=2.5, eps=0.1, out_flag=True)
    assert ids.tolist() == [best(row, 4) for row in x.tolist()]
    exact, exact_scores = reference_weights(wide(x), ids, norm_type, renorm, 2.5, 0.1)
    assert_rounded(y, exact, dtype, ulps=8)
    assert_rounded(scores, exact_scores, accumulation_type(dtype), ulps=8)


@pytest.mark.parametrize("mode", [0, 1])
@pytest.mark.parametrize("kept", [1, 2, 4])
def test_bias_and_groups_choose_but_do_not_weigh(kept, mode):
    x, bias = normal((20, 24), torch.float64), normal(24, torch.float64, std=0.3)
    y, ids, _ = top_k(x, 5, bias=bias, norm_type=1, group_count=4, k_group=kept, group_select_mode=mode)
    for row, chosen in zip((x.sigmoid() + bias).tolist(), ids.tolist(), strict=True):
        groups = best([sum(sorted(row[first : first + 6])[-1 - mode :]) for first in range(0, 24, 6)], kept)
        assert chosen == [expert for expert in best(row, 24) if expert // 6 in groups][:5]
    assert_rounded(y, reference_weights(x, ids, 1, 0)[0], torch.float64, ulps=8)


def test_experts_from_a_table():
    x, table, tokens = normal((5, 8)), torch.randint(8, (11, 3)), torch.randint(11, (5,), dtype=torch.int32)
    y, ids, _ = top_k(x, 3, input_ids=tokens, tid2eid=table, norm_type=1)
    assert_identical(ids, table[tokens].int())
    assert_rounded(y, reference_weights(wide(x), ids, 1, 0)[0], torch.float32, ulps=8)


@each_layout
def test_layouts(layout):
    x = arrange(logits(5, 19), layout)
    for actual, expected in zip(top_k(x, 3), top_k(x.contiguous(), 3), strict=True):
        assert actual.is_contiguous()
        assert_identical(actual, expected)


@pytest.mark.parametrize(("shape", "k"), [((2**40, 0), 0), ((0, 2**40), 2**39)])
def test_huge_empty_logits_take_no_time(shape, k):
    results = torch_npu.npu_moe_gating_top_k_softmax(torch.empty(shape, device="npu"), k=k)
    assert [result.shape for result in results] == [(shape[0], k)] * 3


def test_no_tokens():
    assert [result.shape for result in top_k(normal((0, 8)), 2, group_count=2)] == [(0, 2), (0, 2), (0, 8)]


@each_dtype()
@each_weighting
def test_gradient(norm_type, renorm, dtype):
    x, dy = leaf(logits(7, 19, dtype)), normal((7, 4), dtype)
    y, ids, scores = torch_npu.npu_moe_gating_top_k(
        x, 4, norm_type=norm_type, renorm=renorm, routed_scaling_factor=2.5, eps=0.1
    )
    assert not scores.requires_grad
    y.backward(dy.npu())
    exact_x = wide(x).requires_grad_()
    reference_weights(exact_x, ids.cpu(), norm_type, renorm, 2.5, 0.1)[0].backward(wide(dy))
    assert_rounded(x.grad, exact_x.grad, dtype, magnitude=wide(dy).abs().max(), ulps=8)


def test_second_derivatives_match_finite_differences():
    x = leaf(logits(2, 4, torch.float64))
    assert torch.autograd.gradgradcheck(lambda x: torch_npu.npu_moe_gating_top_k(x, 2, norm_type=1)[0], x)


X, TOKENS, TABLE = torch.ones(3, 8), torch.arange(3), torch.ones(3, 2).long()
BAD = [
    {"x": X[0]},
    {"x": X.int()},
    {"k": 0},
    {"k": 9},
    {"k": 3, "group_count": 4},
    {"group_count": 0},
    {"group_count": 3},
    {"k_group": 2},
    {"group_count": 8, "k_group": 2, "group_select_mode": 1},
    {"group_select_mode": 2},
    {"norm_type": 3},
    {"renorm": 2},
    {"bias": torch.ones(1)},
    {"input_ids": TOKENS},
    {"input_ids": TOKENS[:2], "tid2eid": TABLE},
    {"input_ids": TOKENS, "tid2eid": TABLE[:, :1]},
    *({"input_ids": TOKENS + shift, "tid2eid": TABLE} for shift in (-1, 1, 2**32)),
    *({"input_ids": TOKENS, "tid2eid": TABLE * expert} for expert in (-1, 8, 2**32)),
]


@pytest.mark.parametrize("change", BAD, ids="+".join)
def test_top_k_rejects(change):
    with rejected_by("npu_moe_gating_top_k: "):
        top_k(**{"x": X, "k": 2} | change)


@pytest.mark.parametrize("ids", [TABLE * 8, -TABLE, TABLE[:2], TABLE.float()])
def test_backward_rejects(ids):
    with rejected_by("npu_moe_gating_top_k_backward: expected expertIdx"):
        run(torch_npu.npu_moe_gating_top_k_backward, X, X[:, :2], ids)


@pytest.mark.parametrize("args", [(X[0], None, 1), (X, None, 9), (X, None, -1), (X, TOKENS, 1), (X, TABLE.bool(), 1)])
def test_top_k_softmax_rejects(args):
    with rejected_by("npu_moe_gating_top_k_softmax: expected"):
        run(torch_npu.npu_moe_gating_top_k_softmax, *args)
