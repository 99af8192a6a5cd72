import itertools
import math
import random

import pytest
import torch
from fusion_cases import (
    CAUSAL,
    FROM_BNSD,
    HEADS,
    PREFIX,
    SCALE,
    assert_same_function,
    attend,
    diagonals,
    each_path,
    operands,
    packed_operands,
    packed_reference,
    reference,
    visible,
)
from op_checks import (
    accumulation_type,
    arrange,
    assert_identical,
    assert_rounded,
    each_dtype,
    each_layout,
    leaf,
    normal,
    rejected_by,
    threads,
    wide,
)

from torch_npu import npu_fusion_attention, npu_fusion_attention_grad


@each_dtype()
@pytest.mark.parametrize("layout", FROM_BNSD)
@pytest.mark.parametrize("key_heads", [1, 2, 4])
def test_layouts_and_grouped_heads(layout, key_heads, dtype):
    inputs = operands(dtype=dtype, key_heads=key_heads)
    out, largest, total, unused, *numbers = attend(*map(FROM_BNSD[layout], inputs), f" {layout.lower()} ")
    exact, exact_largest, exact_total = reference(*inputs)
    exact = FROM_BNSD[layout](exact)
    assert_rounded(out, exact, dtype, magnitude=4, ulps=8)
    assert_rounded(largest, exact_largest.expand(-1, -1, -1, 8), accumulation_type(dtype), magnitude=8)
    assert_rounded(total, exact_total.expand(-1, -1, -1, 8), accumulation_type(dtype), ulps=32)
    assert (unused.shape, numbers) == ((0,), [0, 0, 2 * HEADS * 5 * 7])
    eps = torch.finfo(dtype).eps
    assert_same_function(out, exact, inputs, rtol=4 * eps, atol=4 * eps + 32 * torch.finfo(largest.dtype).eps)


def test_takes_cpu_tensors():
    inputs = [x.detach().cpu().requires_grad_() for x in operands()]
    assert_same_function(attend(*inputs)[0], reference(*inputs)[0], inputs)


@each_path
@each_layout
def test_strided_operands(layout, dtype):
    inputs = [arrange(x.detach(), layout).requires_grad_() for x in operands(dtype=dtype)]
    assert_same_function(attend(*inputs)[0], reference(*inputs)[0], inputs)


@pytest.mark.parametrize("layout", FROM_BNSD)
@pytest.mark.parametrize("sizes", [{"batch": 0}, {"queries": 0}, {"keys": 0}], ids=str)
def test_empty_operands(sizes, layout):
    inputs = operands(**sizes, dtype=torch.float32)
    out, largest, total, *_ = attend(*map(FROM_BNSD[layout], inputs), layout, atten_mask=CAUSAL, sparse_mode=3)
    assert not largest.any() and not total.any()
    assert_identical(out, FROM_BNSD[layout](torch.zeros(*inputs[0].shape[:3], 3, dtype=out.dtype)))
    assert not any(gradient.any() for gradient in torch.autograd.grad(out.sum(), inputs))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8], ids=str)
@pytest.mark.parametrize("shape", [(5, 7), (1, 1, 5, 7), (2, 1, 5, 7), (2, HEADS, 5, 7), (2, 1, 1, 7), (5, 1)], ids=str)
def test_true_in_a_mask_hides_a_key(shape, dtype):
    inputs, mask = operands(dtype=torch.float32), torch.rand(shape) < 0.5
    out = attend(*inputs, atten_mask=mask.to(dtype), inner_precise=2)[0]
    assert_same_function(out, reference(*inputs, ~mask)[0], inputs)


@pytest.mark.parametrize(("queries", "keys"), [(6, 6), (4, 7), (7, 4), (1, 2051)])
@pytest.mark.parametrize(
    ("mode", "before", "after", "rule"),
    [
        (0, 2, 1, lambda i, j, shift: i - 2 <= j <= i + 1),
        (0, 3, -1, lambda i, j, shift: i - 3 <= j <= i - 1),
        (0, 2**63 - 1, 2**63 - 1, lambda i, j, shift: True),
        (0, -2, 1, lambda i, j, shift: False),
        (1, 0, 0, lambda i, j, shift: True),
        (2, 1, 1, lambda i, j, shift: j <= i),
        (3, 1, 1, lambda i, j, shift: j <= i + shift),
        (4, 2, 1, lambda i, j, shift: i - 2 <= j - shift <= i + 1),
        (4, -1, 2, lambda i, j, shift: i + 1 <= j - shift <= i + 2),
    ],
)
@each_path
def test_sparse_modes(mode, before, after, rule, queries, keys, dtype):
    inputs = operands(queries, keys, dtype)
    mask = CAUSAL if mode > 1 else torch.zeros(queries, keys, dtype=torch.bool)
    out = attend(*inputs, atten_mask=mask, sparse_mode=mode, pre_tockens=before, next_tockens=after)[0]
    sees = visible(queries, keys, lambda i, j: rule(i, j, keys - queries))
    assert_same_function(out, reference(*inputs, sees)[0], inputs)


def test_sparse_modes_need_a_mask():
    inputs = operands()
    assert_identical(attend(*inputs, sparse_mode=3, next_tockens=0)[0], attend(*inputs)[0])


@pytest.mark.parametrize("mode", [5, 6])
@each_path
def test_prefix(mode, dtype):
    inputs = operands(dtype=dtype)
    sees = torch.stack([visible(5, 7, lambda i, j, n=n: j <= i + 2 or j < n) for n in (4, 6)])[:, None]
    out = attend(*inputs, atten_mask=~sees if mode == 5 else PREFIX, sparse_mode=mode, prefix=[4, 6])[0]
    assert_same_function(out, reference(*inputs, sees)[0], inputs)


def test_a_row_that_sees_nothing_has_no_weight_in_a_merge():
    out, largest, total, *_ = attend(*operands(3, 2, torch.float16), atten_mask=CAUSAL, sparse_mode=3)
    assert not out[:, :, 0].any()
    assert (largest[:, :, 0] == torch.finfo().min).all() and (total[:, :, 0] == torch.finfo().max).all()


@each_path
@pytest.mark.parametrize("inner_precise", [0, 2])
def test_a_row_that_only_the_mask_hides_takes_the_mean_unless_such_rows_are_sought(inner_precise, dtype):
    q, k, v = inputs = operands(dtype=dtype)
    mask = (diagonals(5, 7) > 2).repeat(2, 1, 1, 1)
    mask[0, 0, :2] = True
    out, largest, total, *_ = attend(*inputs, atten_mask=mask, inner_precise=inner_precise)
    exact = reference(*inputs, ~mask)[0]
    if inner_precise == 0:
        exact = torch.where(mask.all(3, keepdim=True), reference(0 * q, k, v)[0], exact)
    assert (largest[0, :, :2] == torch.finfo(dtype).min).all()
    assert (total[0, :, :2] == (torch.finfo(dtype).max if inner_precise else 7)).all()
    assert_same_function(out, exact, inputs)


@pytest.mark.parametrize("place", [(0, 0), (0, 1), (39, 0), (39, 39), (38, 39), (0, 39)], ids=str)
def test_a_compressed_mask_is_checked_wherever_it_is_used(place):
    mask = CAUSAL.clone()
    mask[place] = ~mask[place]
    with rejected_by("True above its diagonal"):
        attend(*operands(40, 40), atten_mask=mask, sparse_mode=3)


def test_a_compressed_mask_may_be_strided_bytes():
    inputs, mask = operands(), (CAUSAL * 7).to(torch.uint8).T.contiguous().T
    assert_identical(*(attend(*inputs, atten_mask=each, sparse_mode=2)[0] for each in (mask, CAUSAL)))


@each_path
def test_sinks(dtype):
    inputs, sink = operands(7, 5, dtype), leaf(normal(HEADS, dtype))
    out, largest, total, *_ = attend(*inputs, sink=sink, atten_mask=CAUSAL, sparse_mode=3)
    exact, *statistics = reference(*inputs, visible(7, 5, lambda i, j: j <= i - 2), sink=sink)
    torch.testing.assert_close([largest[..., :1].cpu(), total[..., :1].cpu()], [x.to(dtype) for x in statistics])
    assert_same_function(out, exact, [*inputs, sink])


@pytest.mark.parametrize("softmax_layout", ["", "TND"])
@pytest.mark.parametrize(
    ("options", "rule"),
    [
        ({}, lambda n, i, j, shift: True),
        ({"atten_mask": torch.eye(4, 5, dtype=torch.bool).flip(1)}, lambda n, i, j, shift: i + j != 4),
        ({"sparse_mode": 2}, lambda n, i, j, shift: j <= i),
        ({"sparse_mode": 3}, lambda n, i, j, shift: j <= i + shift),
        (
            {"sparse_mode": 6, "atten_mask": PREFIX, "prefix": [5, 0, 0, 3, 0]},
            lambda n, i, j, shift: j <= i + shift or j < [5, 0, 0, 3][n],
        ),
        ({"sparse_mode": 7, "next_tockens": -1}, lambda n, i, j, shift: j <= i + shift - (n == 3)),
        ({"sparse_mode": 8, "next_tockens": -1}, lambda n, i, j, shift: j <= i + (shift - 1) * (n == 0)),
    ],
)
@each_path
def test_packed_sequences(options, rule, softmax_layout, dtype):
    query_ends, key_ends = [2, 2, 6, 8], [5, 5, 9, 13]
    q, k, v = inputs = packed_operands(10, 14, dtype)
    options = ({"atten_mask": CAUSAL} if options else {}) | options | {"softmax_layout": softmax_layout}
    out, largest, total, *_, count = attend(
        *inputs, "TND", actual_seq_qlen=[*query_ends, 0], actual_seq_kvlen=[*key_ends, 0], **options
    )
    parts = []
    spans = zip(itertools.pairwise([0, *query_ends]), itertools.pairwise([0, *key_ends]), strict=True)
    for n, ((a, b), (c, d)) in enumerate(spans):
        if b > a:
            sees = visible(b - a, d - c, lambda i, j, n=n, shift=d - c - b + a: rule(n, i, j, shift))
            parts.append(reference(*(x.transpose(0, 1)[None] for x in (q[a:b], k[c:d], v[c:d])), sees))
    outs, *statistics = zip(*parts, strict=True)
    for actual, exact in zip((largest, total), statistics, strict=True):
        rows = torch.cat([(part.transpose(1, 2) if softmax_layout else part).flatten() for part in exact])
        torch.testing.assert_close(actual[:8].cpu(), rows.to(dtype).view(8, HEADS, 1).expand(-1, -1, 8))
        assert not actual[8:].any()
    assert count == HEADS * (2 * 5 + 4 * 4 + 2 * 4)
    exact = torch.cat([*outs, torch.zeros(1, HEADS, 2, 3)], 2)[0].transpose(0, 1)
    assert_same_function(out, exact, inputs)


@pytest.mark.parametrize("seed", range(12))
def test_random_packings(seed):
    rng = random.Random(seed)
    count = rng.randint(1, 5)
    query_ends, key_ends = (list(itertools.accumulate(rng.choices([0, 1, 2, 17, 70, 131], k=count))) for _ in range(2))
    inputs = packed_operands(query_ends[-1] + rng.randint(0, 2), key_ends[-1] + rng.randint(0, 2), torch.float32)
    before, after = rng.choice([0, 5, 80, 2**31]), rng.choice([-3, 0, 40])
    lengths = {"actual_seq_qlen": query_ends, "actual_seq_kvlen": key_ends}
    out = attend(*inputs, "TND", **lengths, atten_mask=CAUSAL, sparse_mode=4, pre_tockens=before, next_tockens=after)[0]

    def band(n, queries, keys):
        shifted = diagonals(queries, keys) - (keys - queries)
        return {"sees": (shifted >= -before) & (shifted <= after)}

    assert_same_function(out, packed_reference(*inputs, query_ends, key_ends, band), inputs)


def test_random_lengths_raise_or_stay_inside():
    """NaN surrounds the operands, so a read outside them shows in the results."""
    rng = random.Random(0)
    inputs = [arrange(x.detach(), "offset").requires_grad_() for x in packed_operands(9, 12, torch.float32)]
    mask, extremes = CAUSAL.npu(), [-(2**63), -1, 0, 10, 13, 2**31, 2**63 - 1]

    def draw(count, total):
        ends = sorted(rng.choices(range(total + 1), k=count))
        return [rng.choice(extremes) if rng.random() < 0.1 else end for end in ends]

    def is_valid(query_ends, key_ends):
        pairs = list(zip(query_ends, key_ends, strict=True))
        while pairs and pairs[-1] == (0, 0):
            pairs.pop()
        return all(a <= b and c <= d for (a, c), (b, d) in itertools.pairwise([(0, 0), *pairs, (9, 12)]))

    for _ in range(300):
        count = rng.randint(1, 4)
        ends = {"actual_seq_qlen": draw(count, 9), "actual_seq_kvlen": draw(count, 12)}
        options = ends | {"atten_mask": mask, "sparse_mode": rng.choice([2, 3, 4, 6, 7, 8])}
        options |= {name: rng.choice(extremes) for name in ("pre_tockens", "next_tockens")}
        options["prefix"] = rng.choices(extremes[2:], k=count)
        if is_valid(*ends.values()):
            out = attend(*inputs, "TND", **options)[0]
            assert all(x.isfinite().all() for x in (out, *torch.autograd.grad(out.sum(), inputs)))
        else:
            with rejected_by("npu_fusion_attention: expected actual_seq_.*len"):
                attend(*inputs, "TND", **options)


@each_path
def test_a_ring_of_two_steps(dtype):
    """Each step sees half the keys. The last queries of a window see none of the first half."""
    q, k, v = inputs = operands(12, 12, dtype)
    steps = [(k[:, :, :6], v[:, :, :6], 6), (k[:, :, 6:], v[:, :, 6:], 0)]

    def window(later_keys):
        return {"atten_mask": CAUSAL.npu(), "sparse_mode": 4, "pre_tockens": 3 - later_keys, "next_tockens": later_keys}

    outs, maxima, sums = (
        torch.stack(each).detach()
        for each in zip(*(attend(q, *block, **window(later))[:3] for *block, later in steps), strict=True)
    )
    largest = maxima.amax(0)
    weights = sums * (maxima - largest).exp()
    total = weights.sum(0)
    out = (outs * (weights / total)[..., :1]).sum(0)
    exact = reference(*inputs, (diagonals(12, 12) >= -3) & (diagonals(12, 12) <= 0))[0]
    torch.testing.assert_close(out.cpu(), exact.to(dtype))

    dy = torch.randn_like(out)
    saved = {"softmax_max": largest, "softmax_sum": total, "attention_in": out, "scale_value": SCALE}
    dq, dk, dv, dpse, dsink = zip(
        *(npu_fusion_attention_grad(q, *block, dy, HEADS, "BNSD", **saved, **window(later)) for *block, later in steps),
        strict=True,
    )
    expected = torch.autograd.grad(exact, inputs, wide(dy))
    torch.testing.assert_close((sum(dq), torch.cat(dk, 2), torch.cat(dv, 2)), expected)
    assert (dpse[0], dsink[0].shape) == (None, (0,))


@pytest.mark.cpu_engine("PyTorch's CUDA allocator reserves 20 MiB for any block of a few")
@pytest.mark.parametrize("layout", ["BSND", "TND"])
def test_sixteen_thousand_causal_tokens_need_no_quadratic_buffer(layout):
    tokens, tail = 16384, 64
    q, k, v = (leaf(normal((1, tokens, 1, 8), torch.bfloat16)) for _ in range(3))
    options = {"atten_mask": CAUSAL.npu(), "sparse_mode": 3, "scale": SCALE}
    if layout == "TND":
        options |= {"actual_seq_qlen": [tokens], "actual_seq_kvlen": [tokens]}
    torch.npu.empty_cache()
    torch.npu.reset_peak_memory_stats()
    before = torch.npu.memory_reserved()
    with threads(2):  # each has workspace of its own
        out = npu_fusion_attention(*(x[0] if layout == "TND" else x for x in (q, k, v)), 1, layout, **options)[0]
        out.sum().backward()
    # Reserved memory includes workspace. One bit for each score would be 32 MiB.
    assert torch.npu.max_memory_reserved() - before <= 16 * 2**20

    # Only the last queries see the last keys, so they suffice for a reference.
    exact = [wide(x[0, :, 0]).requires_grad_() for x in (q, k, v)]
    scores = SCALE * exact[0][-tail:] @ exact[1].T
    rows = scores.masked_fill(diagonals(tail, tokens) > tokens - tail, -math.inf).softmax(1) @ exact[2]
    rows.sum().backward()
    for ours, theirs in [(out, rows), *((x.grad, y.grad) for x, y in zip((q, k, v), exact, strict=True))]:
        ours, theirs = wide(ours).view(tokens, 8)[-tail:], theirs[-tail:].detach()
        torch.testing.assert_close(ours, theirs, rtol=2**-7, atol=2**-7 * theirs.abs().max().item())


def test_second_derivatives():
    mask = torch.tensor([[0, 1, 0], [1, 1, 1]], dtype=torch.bool)
    inputs = [
        *operands(2, 3, batch=1),
        leaf(normal((1, HEADS, 1, 3), torch.float64)),
        leaf(normal(HEADS, torch.float64)),
    ]

    def forward(q, k, v, pse, sink):
        return attend(q, k, v, pse=pse, sink=sink, atten_mask=mask, keep_prob=0.7, seed=3)[0]

    assert torch.autograd.gradgradcheck(forward, inputs, fast_mode=True)


def call_with(changes, packed):
    q, k, v = (x.detach() for x in (packed_operands(5, 7) if packed else operands()))
    arguments = {"query": q, "key": k, "value": v, "head_num": HEADS, "input_layout": "TND" if packed else "BNSD"}
    arguments |= {"actual_seq_qlen": [2, 5], "actual_seq_kvlen": [3, 7]} if packed else {}
    for name, change in changes.items():
        arguments[name] = change(arguments[name]) if callable(change) else change
    npu_fusion_attention(**{name: x.npu() if torch.is_tensor(x) else x for name, x in arguments.items()})


@pytest.mark.parametrize(
    ("changes", "packed", "message"),
    [
        ({"input_layout": "NSD"}, False, "input_layout"),
        ({"input_layout": "BSH"}, False, "dimensions BSH"),
        ({"head_num": 0}, False, "positive head_num"),
        ({"head_num": 2}, False, "hold 2 heads"),
        ({"head_num": 5, "input_layout": "BSH"}, True, "hold 5 heads"),
        ({"query": torch.Tensor.int}, False, "query to be float16"),
        ({"value": torch.Tensor.half}, False, "value to be Double"),
        ({"key": lambda k: k[:1]}, False, "key to have shape"),
        ({"key": lambda k: k[..., :5]}, False, "key to have shape"),
        ({"key": lambda k: k[:, [0, 1, 1]]}, False, "heads of key"),
        ({"value": lambda v: v[:, :, :6]}, False, "value to have shape"),
        ({"keep_prob": 0.0}, False, "keep_prob"),
        ({"keep_prob": math.nan}, False, "keep_prob"),
        ({"sparse_mode": 7}, False, "sparse_mode"),
        ({"sparse_mode": 5}, True, "sparse_mode"),
        ({"softmax_layout": "TND"}, False, "softmax_layout"),
        ({"atten_mask": torch.zeros(5, 7)}, False, "bool or uint8"),
        ({"atten_mask": CAUSAL}, False, "atten_mask to have"),
        ({"atten_mask": CAUSAL[:3, :3]}, True, "atten_mask to be a matrix"),
        ({"atten_mask": ~CAUSAL, "sparse_mode": 2}, False, "True above its diagonal"),
        ({"atten_mask": PREFIX, "sparse_mode": 6, "prefix": [1]}, False, "prefix"),
        ({"pse": torch.zeros(2, 3, 5, 7)}, False, "pse to have"),
        ({"pse": torch.zeros(1, HEADS, 5, 7)}, True, "pse for the layout TND"),
        ({"dropout_mask": torch.zeros(34, dtype=torch.uint8)}, False, "a bit for each of 280 scores"),
        ({"dropout_mask": torch.zeros(280, dtype=torch.bool)}, False, "dropout_mask to be uint8"),
        ({"query": lambda q: q[:, :, :1].expand(-1, -1, 2**40, -1)}, False, "at most 2.36"),
        (dict.fromkeys(["query", "key", "value"], lambda x: x[:1, :, :0].expand(2**30, -1, -1, -1)), False, "2.24"),
        ({"sink": torch.zeros(3)}, False, "sink to have"),
        ({"actual_seq_qlen": [5], "actual_seq_kvlen": [7]}, False, "input_layout TND"),
        ({"actual_seq_qlen": None}, True, "cannot be empty"),
        ({"actual_seq_qlen": [2, 6]}, True, "actual_seq_qlen to hold"),
        ({"actual_seq_qlen": [-1, 5]}, True, "actual_seq_qlen to hold"),
        ({"actual_seq_kvlen": [4, 3]}, True, "actual_seq_kvlen to hold"),
    ],
)
def test_rejects_bad_arguments(changes, packed, message):
    with rejected_by(f"npu_fusion_attention: .*{message}"):
        call_with(changes, packed)


def test_names_what_is_missing():
    with pytest.raises(NotImplementedError, match="padding_mask"):
        call_with({"padding_mask": torch.zeros(5, 7)}, packed=False)


@pytest.mark.parametrize("wrong", [None, torch.zeros(3)], ids=["absent", "misshapen"])
@pytest.mark.parametrize("name", ["attention_in", "softmax_max", "softmax_sum"])
def test_gradient_rejects_bad_saved_results(name, wrong):
    inputs = [x.detach().cpu() for x in operands()]
    saved = dict(zip(["attention_in", "softmax_max", "softmax_sum"], attend(*inputs), strict=False))
    with rejected_by(f"npu_fusion_attention_grad: expected {name}"):
        npu_fusion_attention_grad(*inputs, saved["attention_in"], HEADS, "BNSD", **saved | {name: wrong})
