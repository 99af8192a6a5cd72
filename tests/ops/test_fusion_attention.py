import itertools
import math

import pytest
import torch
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
from torch.utils.checkpoint import checkpoint

from torch_npu import npu_fusion_attention, npu_fusion_attention_grad

HEADS, SCALE = 4, 0.4
CAUSAL = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
PREFIX = torch.cat([CAUSAL, (torch.arange(2048) >= 1024).expand(1024, -1)])

FROM_BNSD = {
    "BNSD": lambda x: x,
    "BSND": lambda x: x.transpose(1, 2),
    "BSH": lambda x: x.transpose(1, 2).flatten(2),
    "SBH": lambda x: x.permute(2, 0, 1, 3).flatten(2),
}


def operands(queries=5, keys=7, dtype=torch.float64, batch=2, key_heads=2):
    shapes = [(HEADS, queries, 6), (key_heads, keys, 6), (key_heads, keys, 3)]
    return [leaf(normal((batch, *shape), dtype)) for shape in shapes]


def packed_operands(queries, keys):
    return [leaf(x[0].transpose(0, 1).contiguous()) for x in operands(queries, keys, batch=1)]


def attend(q, k, v, layout="BNSD", **options):
    options = {name: value.to(q.device) if torch.is_tensor(value) else value for name, value in options.items()}
    return npu_fusion_attention(q, k, v, HEADS, layout, scale=SCALE, **options)


def reference(q, k, v, sees=None, pse=None, sink=None, factors=1):
    """Gives the output, max and sum for BNSD operands, in fp64 on the CPU. Rows that see nothing give zeros."""
    q, k, v = (x.cpu().double().repeat_interleave(HEADS // x.shape[1], 1) for x in (q, k, v))
    scores = SCALE * (torch.einsum("bnqd,bnkd->bnqk", q, k) + (0 if pse is None else pse.cpu()))
    sees = torch.ones_like(scores, dtype=torch.bool) if sees is None else sees.expand_as(scores)
    scores = scores.masked_fill(~sees, -1e30)
    if sink is not None:
        scores = torch.cat([scores, sink.cpu().view(-1, 1, 1).expand(*scores.shape[:3], 1)], 3)
    largest = scores.amax(3, keepdim=True)
    weights = scores.softmax(3)[..., : k.shape[2]] * sees * factors
    return weights @ v, largest, (scores - largest).exp().sum(3, keepdim=True)


def visible(queries, keys, rule):
    return torch.tensor([[rule(i, j) for j in range(keys)] for i in range(queries)], dtype=torch.bool)


def assert_same_function(actual, expected, inputs, **tolerance):
    dy = normal(actual.shape, actual.dtype)
    torch.testing.assert_close(wide(actual), expected.detach(), **tolerance)
    gradients = torch.autograd.grad(actual, inputs, dy.to(actual.device))
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, inputs, wide(dy)), **tolerance)


@each_dtype()
@pytest.mark.parametrize("layout", FROM_BNSD)
@pytest.mark.parametrize("key_heads", [1, 2, 4])
def test_layouts_and_grouped_heads(layout, key_heads, dtype):
    inputs = operands(dtype=dtype, key_heads=key_heads)
    out, largest, total, unused, *numbers = attend(*map(FROM_BNSD[layout], inputs), layout.lower())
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


@each_layout
def test_strided_operands(layout):
    inputs = [arrange(x.detach(), layout).requires_grad_() for x in operands()]
    assert_same_function(attend(*inputs)[0], reference(*inputs)[0], inputs)


@pytest.mark.parametrize("layout", FROM_BNSD)
@pytest.mark.parametrize("sizes", [{"batch": 0}, {"queries": 0}, {"keys": 0}], ids=str)
def test_empty_operands(sizes, layout):
    inputs = operands(**sizes)
    out = attend(*map(FROM_BNSD[layout], inputs), layout, atten_mask=CAUSAL, sparse_mode=3)[0]
    assert_identical(out, FROM_BNSD[layout](torch.zeros(*inputs[0].shape[:3], 3, dtype=out.dtype)))
    assert not any(gradient.any() for gradient in torch.autograd.grad(out.sum(), inputs))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8], ids=str)
@pytest.mark.parametrize("shape", [(5, 7), (1, 1, 5, 7), (2, 1, 5, 7), (2, HEADS, 5, 7), (2, 1, 1, 7)], ids=str)
def test_true_in_a_mask_hides_a_key(shape, dtype):
    inputs, mask = operands(), torch.rand(shape) < 0.5
    assert_same_function(attend(*inputs, atten_mask=mask.to(dtype))[0], reference(*inputs, ~mask)[0], inputs)


@pytest.mark.parametrize(("queries", "keys"), [(6, 6), (4, 7), (7, 4), (1, 2051)])
@pytest.mark.parametrize(
    ("mode", "before", "after", "rule"),
    [
        (0, 2, 1, lambda i, j, shift: i - 2 <= j <= i + 1),
        (0, 3, -1, lambda i, j, shift: i - 3 <= j <= i - 1),
        (0, 2**63 - 1, 2**63 - 1, lambda i, j, shift: True),
        (1, 0, 0, lambda i, j, shift: True),
        (2, 1, 1, lambda i, j, shift: j <= i),
        (3, 1, 1, lambda i, j, shift: j <= i + shift),
        (4, 2, 1, lambda i, j, shift: i - 2 <= j - shift <= i + 1),
        (4, -1, 2, lambda i, j, shift: i + 1 <= j - shift <= i + 2),
    ],
)
def test_sparse_modes(mode, before, after, rule, queries, keys):
    inputs = operands(queries, keys)
    mask = CAUSAL if mode > 1 else torch.zeros(queries, keys, dtype=torch.bool)
    out = attend(*inputs, atten_mask=mask, sparse_mode=mode, pre_tockens=before, next_tockens=after)[0]
    sees = visible(queries, keys, lambda i, j: rule(i, j, keys - queries))
    assert_same_function(out, reference(*inputs, sees)[0], inputs)


def test_sparse_modes_need_a_mask():
    inputs = operands()
    assert_identical(attend(*inputs, sparse_mode=3, next_tockens=0)[0], attend(*inputs)[0])


@pytest.mark.parametrize("mode", [5, 6])
def test_prefix(mode):
    inputs = operands()
    sees = torch.stack([visible(5, 7, lambda i, j, n=n: j <= i + 2 or j < n) for n in (4, 6)])[:, None]
    out = attend(*inputs, atten_mask=~sees if mode == 5 else PREFIX, sparse_mode=mode, prefix=[4, 6])[0]
    assert_same_function(out, reference(*inputs, sees)[0], inputs)


def test_a_row_that_sees_nothing_has_no_weight_in_a_merge():
    out, largest, total, *_ = attend(*operands(3, 2, torch.float16), atten_mask=CAUSAL, sparse_mode=3)
    assert not out[:, :, 0].any()
    assert (largest[:, :, 0] == torch.finfo().min).all() and (total[:, :, 0] == torch.finfo().max).all()


@pytest.mark.parametrize("shape", [(2, HEADS, 5, 7), (2, HEADS, 1, 7), (1, HEADS, 5, 7)], ids=str)
def test_pse_is_added_before_the_scale(shape):
    inputs, pse = operands(), leaf(normal(shape, torch.float64))
    assert_same_function(attend(*inputs, pse=pse)[0], reference(*inputs, pse=pse)[0], [*inputs, pse])


def test_sinks():
    inputs, sink = operands(7, 5), leaf(normal(HEADS, torch.float64))
    out, largest, total, *_ = attend(*inputs, sink=sink, atten_mask=CAUSAL, sparse_mode=3)
    exact, *statistics = reference(*inputs, visible(7, 5, lambda i, j: j <= i - 2), sink=sink)
    torch.testing.assert_close([wide(largest[..., :1]), wide(total[..., :1])], statistics)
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
def test_packed_sequences(options, rule, softmax_layout):
    query_ends, key_ends = [2, 2, 6, 8], [5, 5, 9, 13]
    q, k, v = inputs = packed_operands(10, 14)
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
        torch.testing.assert_close(wide(actual[:8]), rows.view(8, HEADS, 1).expand(-1, -1, 8))
    assert count == HEADS * (2 * 5 + 4 * 4 + 2 * 4)
    exact = torch.cat([*outs, torch.zeros(1, HEADS, 2, 3)], 2)[0].transpose(0, 1)
    assert_same_function(out, exact, inputs)


def test_gradient_uses_the_statistics_it_is_given():
    """Ring attention differentiates each block of keys with the output and statistics of all of them."""
    q, k, v = operands()
    out, largest, total, *_ = attend(q, k, v)
    dy = torch.randn_like(out)
    saved = {"softmax_max": largest, "softmax_sum": total, "attention_in": out, "scale_value": SCALE}
    blocks = zip(k.split(4, 2), v.split(4, 2), strict=True)
    dq, dk, dv, dpse, dsink = zip(
        *(npu_fusion_attention_grad(q, *block, dy, HEADS, "BNSD", **saved) for block in blocks), strict=True
    )
    expected = torch.autograd.grad(reference(q, k, v)[0], (q, k, v), dy.cpu())
    torch.testing.assert_close((sum(dq), torch.cat(dk, 2), torch.cat(dv, 2)), expected)
    assert (dpse[0], dsink[0].shape) == (None, (0,))


def dropout_factors(queries=5, keys=7, device="npu", **options):
    """Even weights and an identity for values make the output the mask itself."""
    q, k = (torch.zeros(2, HEADS, tokens, 1, dtype=torch.float64, device=device) for tokens in (queries, keys))
    v = torch.eye(keys, dtype=torch.float64, device=device).expand(2, HEADS, -1, -1)
    return attend(q, k, v, **options)[0].cpu() * keys


@pytest.mark.parametrize("device", ["npu", "cpu"])
@pytest.mark.parametrize("create_graph", [False, True])
def test_backward_repeats_the_dropout(device, create_graph):
    inputs = [x.detach().to(device).requires_grad_() for x in operands()]
    torch.manual_seed(0)
    dropout_factors(device=device, keep_prob=0.6)
    factors = dropout_factors(device=device, keep_prob=0.6)
    torch.manual_seed(0)
    first, second = (attend(*inputs, keep_prob=0.6)[0] for _ in range(2))
    assert not torch.equal(first, second)
    exact = reference(*inputs, factors=factors)[0]
    torch.testing.assert_close(second.cpu(), exact)
    gradients = torch.autograd.grad(second.sum(), inputs, create_graph=create_graph)
    torch.testing.assert_close(gradients, torch.autograd.grad(exact.sum(), inputs))


def test_dropout_keeps_its_share_whatever_the_threads():
    with threads(3):
        factors = dropout_factors(127, 101, keep_prob=0.8, seed=5)
    with threads(1):
        assert_identical(factors, dropout_factors(127, 101, keep_prob=0.8, seed=5))
    kept = factors > 0
    torch.testing.assert_close(factors, kept.double() / 0.8)
    assert abs(kept.double().mean() - 0.8) < 4 * math.sqrt(0.8 * 0.2 / kept.numel())
    assert not torch.equal(factors, dropout_factors(127, 101, keep_prob=0.8, seed=5, offset=4))


def test_dropout_draws_from_the_devices_generator():
    inputs = [x.detach().to("npu:1") for x in operands()]
    torch.manual_seed(7)
    others = [torch.get_rng_state(), torch.npu.get_rng_state(0)]
    with torch.inference_mode():
        first, second = (attend(*inputs, keep_prob=0.5) for _ in range(2))
    assert (first[4:6], second[4:6]) == ((7, 0), (7, 12))
    assert_identical(attend(*inputs, keep_prob=0.5, seed=7, offset=12)[0], second[0])
    torch.testing.assert_close([torch.get_rng_state(), torch.npu.get_rng_state(0)], others)


def test_packed_dropout_survives_checkpointing():
    inputs = packed_operands(6, 6)

    def forward(*inputs):
        return attend(*inputs, "TND", actual_seq_qlen=[3, 6], actual_seq_kvlen=[3, 6], keep_prob=0.5)[0]

    torch.manual_seed(1)
    expected = torch.autograd.grad(forward(*inputs).sum(), inputs, create_graph=True)
    torch.manual_seed(1)
    actual = torch.autograd.grad(checkpoint(forward, *inputs, use_reentrant=False).sum(), inputs)
    torch.testing.assert_close(actual, expected)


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
        ({"head_num": 2}, False, "head_num = 2"),
        ({"head_num": 5, "input_layout": "BSH"}, True, "head_num = 5"),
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


@pytest.mark.parametrize(("name", "packed"), [("padding_mask", False), ("dropout_mask", False), ("pse", True)])
def test_names_what_is_missing(name, packed):
    with pytest.raises(NotImplementedError, match=name):
        call_with({name: torch.zeros(5, 7)}, packed)


@pytest.mark.parametrize("wrong", [None, torch.zeros(3)], ids=["absent", "misshapen"])
@pytest.mark.parametrize("name", ["attention_in", "softmax_max", "softmax_sum"])
def test_gradient_rejects_bad_saved_results(name, wrong):
    inputs = [x.detach().cpu() for x in operands()]
    saved = dict(zip(["attention_in", "softmax_max", "softmax_sum"], attend(*inputs), strict=False))
    with rejected_by(f"npu_fusion_attention_grad: expected {name}"):
        npu_fusion_attention_grad(*inputs, saved["attention_in"], HEADS, "BNSD", **saved | {name: wrong})
