import pytest
import torch
from fusion_cases import (
    CAUSAL,
    HEADS,
    SCALE,
    assert_same_function,
    attend,
    diagonals,
    each_path,
    operands,
    packed_operands,
    packed_reference,
    reference,
)
from op_checks import leaf, normal, rejected_by, uniform

from torch_npu import npu_fusion_attention, npu_fusion_attention_v2

QUERY_ENDS, KEY_ENDS = [2, 2, 21], [5, 5, 28]


def attend_v2(*args, **options):
    return attend(*args, operator=npu_fusion_attention_v2, **options)[0]


@each_path
@pytest.mark.parametrize("shape", [(2, HEADS, 5, 7), (2, HEADS, 1, 7), (1, HEADS, 5, 7), (5, 7), (5, 1)], ids=str)
def test_pse_is_added_before_the_scale(shape, dtype):
    inputs, pse = operands(dtype=dtype), leaf(normal(shape, dtype))
    assert_same_function(attend(*inputs, pse=pse)[0], reference(*inputs, pse=pse)[0], [*inputs, pse])


@each_path
def test_pse_type_0_is_added_after_the_scale(dtype):
    inputs, pse = operands(dtype=dtype), leaf(normal((1, HEADS, 5, 7), dtype))
    exact = reference(*inputs, pse=pse.cpu().double() / SCALE)[0]
    assert_same_function(attend_v2(*inputs, pse=pse, pse_type=0), exact, [*inputs, pse])


@pytest.mark.parametrize("operator", [npu_fusion_attention, npu_fusion_attention_v2], ids=str)
def test_a_constant_pse_beside_a_sink(operator):
    inputs, pse, sink = operands(dtype=torch.float32), normal((1, HEADS, 5, 7)), leaf(normal(HEADS))
    out = attend(*inputs, operator=operator, pse=pse, sink=sink)[0]
    assert_same_function(out, reference(*inputs, pse=pse, sink=sink)[0], [*inputs, sink])


@each_path
@pytest.mark.parametrize("one_row", [False, True])
def test_packed_pse(one_row, dtype):
    inputs = packed_operands(21, 28, dtype)
    sizes = [HEADS * keys * (1 if one_row else queries) for queries, keys in [(2, 5), (0, 0), (19, 23)]]
    pse = leaf(normal(sum(sizes), dtype))
    out = attend(*inputs, "TND", pse=pse, actual_seq_qlen=QUERY_ENDS, actual_seq_kvlen=KEY_ENDS)[0]

    def bias(n, queries, keys):
        return {"pse": pse.split(sizes)[n].view(HEADS, 1 if one_row else queries, keys)}

    assert_same_function(out, packed_reference(*inputs, QUERY_ENDS, KEY_ENDS, bias), [*inputs, pse])


def alibi(slopes, tokens):
    return slopes.cpu()[..., None, None] * diagonals(tokens, tokens)


def test_alibi_compressed_to_its_last_rows():
    tokens = 1030
    inputs, slopes = operands(tokens, tokens, torch.float32, batch=1), leaf(uniform((1, HEADS), 0.5, 2))
    pse = alibi(slopes, tokens)
    out = attend(*inputs, pse=pse[:, :, -1024:], atten_mask=CAUSAL, sparse_mode=2)[0]
    exact = reference(*inputs, diagonals(tokens, tokens) <= 0, alibi(slopes, tokens))[0]
    assert_same_function(out, exact, inputs)


@each_path
@pytest.mark.parametrize("batch", [1, 3])
def test_packed_alibi(batch, dtype):
    inputs, slopes = packed_operands(13, 13, dtype), leaf(uniform((batch, HEADS), 0.1, 1, dtype))
    pse = torch.nn.functional.pad(alibi(slopes, 9), (0, 0, 1024 - 9, 0))
    ends = {"actual_seq_qlen": [4, 13, 0], "actual_seq_kvlen": [4, 13, 0]}
    out = attend(*inputs, "TND", pse=pse, atten_mask=CAUSAL, sparse_mode=3, **ends)[0]

    def bias(n, queries, keys):
        return {"pse": alibi(slopes[n % batch], keys), "sees": diagonals(queries, keys) <= 0}

    assert_same_function(out, packed_reference(*inputs, [4, 13], [4, 13], bias), [*inputs, slopes])


@each_path
@pytest.mark.parametrize("shape", [(HEADS,), (2, HEADS)], ids=str)
@pytest.mark.parametrize(("pse_type", "power"), [(2, 1), (3, 0.5)])
def test_slopes(pse_type, power, shape, dtype):
    inputs, slopes = operands(19, 23, dtype), leaf(uniform(shape, 0.1, 1, dtype))
    out = attend_v2(*inputs, pse=slopes, pse_type=pse_type, q_start_idx=[7], kv_start_idx=[2])
    bias = -slopes.cpu()[..., None, None] * (diagonals(19, 23) + 2 - 7).abs().double() ** power
    assert_same_function(out, reference(*inputs, pse=bias / SCALE)[0], [*inputs, slopes])


@each_path
def test_starts_move_only_the_split_sequence_of_mode_8(dtype):
    inputs, slopes = packed_operands(21, 28, dtype), leaf(uniform((3, HEADS), 0.1, 1, dtype))
    options = {"atten_mask": CAUSAL, "sparse_mode": 8, "next_tokens": 0, "pse_type": 2, "q_start_idx": [3]}
    out = attend_v2(*inputs, "TND", pse=slopes, actual_seq_qlen=QUERY_ENDS, actual_seq_kvlen=KEY_ENDS, **options)

    def bias(n, queries, keys):
        apart = diagonals(queries, keys) - 3 * (n == 0)
        return {"pse": -slopes[n].cpu().double()[:, None, None] * apart.abs() / SCALE, "sees": apart <= 0}

    assert_same_function(out, packed_reference(*inputs, QUERY_ENDS, KEY_ENDS, bias), [*inputs, slopes])


def test_slopes_have_second_derivatives():
    inputs = [*operands(2, 3, batch=1), leaf(normal(HEADS, torch.float64))]
    assert torch.autograd.gradgradcheck(lambda *x: attend_v2(*x[:3], pse=x[3], pse_type=3), inputs, fast_mode=True)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((HEADS,), {"pse_type": 4}, "pse_type from 0 to 3"),
        ((3,), {"pse_type": 2}, "slopes of pse_type 2"),
        ((3, HEADS), {"pse_type": 3}, "slopes of pse_type 3"),
        ((), {"pse_type": 2}, "slopes of pse_type 2"),
        ((HEADS,), {"pse_type": 2, "q_start_idx": [1, 2]}, "q_start_idx"),
        ((HEADS,), {"pse_type": 2, "kv_start_idx": [-(2**63)]}, "kv_start_idx"),
        ((HEADS * 7 + 1,), {}, "vector of 100 or 28"),
        ((1, HEADS, 1024, 3), {}, "ALiBi pse to have shape"),
        ((3, HEADS, 1024, 4), {}, "ALiBi pse to have shape"),
        ((1, HEADS, 1024, 4), {}, "causal attention"),
        ((1, HEADS, 1024, 4), {"actual_seq_qlen": [2, 7]}, "as many queries as keys"),
    ],
)
def test_rejects_a_bad_pse(shape, options, message):
    options = {"actual_seq_qlen": [3, 7], "actual_seq_kvlen": [3, 7]} | options
    with rejected_by(f"npu_fusion_attention_v2: .*{message}"):
        attend_v2(*packed_operands(7, 7), "TND", pse=torch.zeros(shape), **options)
