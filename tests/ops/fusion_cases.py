"""Operands and references that the tests of npu_fusion_attention share."""

import itertools

import torch
from op_checks import each_dtype, leaf, normal, wide

from torch_npu import npu_fusion_attention

HEADS, SCALE = 4, 0.4
CAUSAL = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
PREFIX = torch.cat([CAUSAL, (torch.arange(2048) >= 1024).expand(1024, -1)])

# The kernels take float32, and leave float64 to the plain definition.
each_path = each_dtype(dtypes=[torch.float32, torch.float64])

FROM_BNSD = {
    "BNSD": lambda x: x,
    "BSND": lambda x: x.transpose(1, 2),
    "BSH": lambda x: x.transpose(1, 2).flatten(2),
    "SBH": lambda x: x.permute(2, 0, 1, 3).flatten(2),
}


def operands(queries=5, keys=7, dtype=torch.float64, batch=2, key_heads=2):
    shapes = [(HEADS, queries, 6), (key_heads, keys, 6), (key_heads, keys, 3)]
    return [leaf(normal((batch, *shape), dtype)) for shape in shapes]


def packed_operands(queries, keys, dtype=torch.float64):
    return [leaf(x[0].transpose(0, 1).contiguous()) for x in operands(queries, keys, dtype, batch=1)]


def attend(q, k, v, layout="BNSD", operator=npu_fusion_attention, **options):
    options = {name: value.to(q.device) if torch.is_tensor(value) else value for name, value in options.items()}
    return operator(q, k, v, HEADS, layout, scale=SCALE, **options)


def reference(q, k, v, sees=None, pse=None, sink=None, factors=1):
    """Gives the output, max and sum for BNSD operands, in fp64 on the CPU. Rows that see nothing give zeros."""
    q, k, v = (x.cpu().double().repeat_interleave(HEADS // x.shape[1], 1) for x in (q, k, v))
    scores = SCALE * (torch.einsum("bnqd,bnkd->bnqk", q, k) + (0 if pse is None else pse.cpu()))
    sees = torch.ones_like(scores, dtype=torch.bool) if sees is None else sees.expand_as(scores)
    scores = scores.masked_fill(~sees, -1e30)
    if sink is not None:
        scores = torch.cat([scores, sink.cpu().view(-1, 1, 1).expand(*scores.shape[:3], 1)], 3)
    largest = torch.nn.functional.pad(scores, (0, 1), value=-1e30).amax(3, keepdim=True)
    weights = scores.softmax(3)[..., : k.shape[2]] * sees * factors
    return weights @ v, largest, (scores - largest).exp().sum(3, keepdim=True)


def packed_reference(q, k, v, query_ends, key_ends, options=lambda n, queries, keys: {}):
    """The output for TND operands. `options` gives the keywords of `reference` for sequence n."""
    outs = []
    spans = zip(itertools.pairwise([0, *query_ends]), itertools.pairwise([0, *key_ends]), strict=True)
    for n, ((a, b), (c, d)) in enumerate(spans):
        parts = (x.transpose(0, 1)[None] for x in (q[a:b], k[c:d], v[c:d]))
        outs.append(reference(*parts, **options(n, b - a, d - c))[0][0].transpose(0, 1))
    return torch.cat([*outs, outs[0].new_zeros(len(q) - query_ends[-1], *outs[0].shape[1:])])


def diagonals(queries, keys):
    """j - i for query i and key j."""
    return torch.arange(keys) - torch.arange(queries)[:, None]


def visible(queries, keys, rule):
    return torch.tensor([[rule(i, j) for j in range(keys)] for i in range(queries)], dtype=torch.bool)


def assert_same_function(actual, expected, inputs, **tolerance):
    if not tolerance and actual.dtype == torch.float32:
        tolerance = {"rtol": 1e-4, "atol": 5e-5}
    dy = normal(actual.shape, actual.dtype)
    torch.testing.assert_close(wide(actual), expected.detach(), **tolerance)
    gradients = torch.autograd.grad(actual, inputs, dy.to(actual.device))
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, inputs, wide(dy)), **tolerance)
