"""npu_attention_update."""

import math

import pytest
import torch
from infer_cases import operands, reference
from op_checks import arrange, assert_rounded, each_dtype, each_layout, normal, rejected_by, to_device

import torch_npu


@each_dtype()
@pytest.mark.parametrize(("parts", "rows", "size"), [(1, 3, 8), (2, 37, 33), (17, 5, 1), (2, 0, 8)])
def test_matches_the_formula(dtype, parts, rows, size):
    lse, local = normal((parts, rows), std=3), normal((parts, rows, size), dtype)
    out, merged = torch_npu.npu_attention_update(*to_device([list(lse), list(local)]), 1)
    weights = lse.double().softmax(0).unsqueeze(-1)
    assert_rounded(out, (weights * local).sum(0), dtype, magnitude=(weights * local.abs()).sum(0), ulps=32)
    assert_rounded(merged, lse.double().logsumexp(0), torch.float32, magnitude=lse.abs().amax(0) + 3)


def test_merged_parts_are_the_whole_attention():
    query, key, value = operands(2, 5, 12)
    hidden = torch.ones(5, 12, dtype=torch.bool).triu(3)
    parts = [reference(query, key[:, :, cut], value[:, :, cut], hidden[:, cut]) for cut in (slice(4), slice(4, 12))]
    lse = [part.lse.float().flatten().npu() for part in parts]
    assert lse[1].isinf().any()
    out, merged = torch_npu.npu_attention_update(lse, [part.out.float().flatten(0, 2).npu() for part in parts], 1)
    reference(query, key, value, hidden).check(out.view_as(query), torch.float32, merged.view(2, -1, 5, 1))


def test_rows_that_no_part_saw():
    lse = torch.tensor([[math.inf, -math.inf, 1e4], [-math.inf, -math.inf, math.inf]]).npu()
    out, merged = torch_npu.npu_attention_update(list(lse), list(torch.ones(2, 3, 1).npu()), 1)
    assert out.flatten().tolist() == [0, 0, 1]
    assert merged.tolist() == [math.inf, math.inf, 1e4]


@each_layout
def test_strided_parts_and_no_lse(layout):
    lse, local = ([arrange(normal(shape), layout) for _ in range(2)] for shape in [(5,), (5, 9)])
    out, merged = torch_npu.npu_attention_update(lse, local, 0)
    assert merged is None
    dense = ([part.contiguous() for part in parts] for parts in (lse, local))
    torch.testing.assert_close(out, torch_npu.npu_attention_update(*dense, 1)[0])


@pytest.mark.parametrize(
    ("lse", "local", "update_type"),
    [
        ([(3,)], [(3, 8)], 2),
        ([], [(3, 8)], 0),
        ([(3,), (3,)], [(3, 8)], 0),
        ([(3,), (4,)], [(3, 8), (3, 8)], 0),
        ([(3,), (3,)], [(3, 8), (3, 1)], 0),
        ([()], [()], 0),
    ],
)
def test_refuses(lse, local, update_type):
    with rejected_by("npu_attention_update"):
        torch_npu.npu_attention_update(*([normal(shape).npu() for shape in each] for each in (lse, local)), update_type)
