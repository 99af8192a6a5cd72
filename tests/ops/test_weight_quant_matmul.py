"""Products of floats with quantised weights."""

import random

import pytest
import torch
from op_checks import assert_identical, assert_rounded, each_dtype, each_shape, normal, rejected_by, run, threads
from quant_cases import INT4, assert_quantized, call, each_order, each_width, integers, spaced, stored, top_19_bits

from torch_npu import npu_trans_quant_param, npu_weight_quant_batchmatmul


def reference(x, weight, scale, offset=None, bias=None, group=0):
    """The result, and the sum of the sizes of its terms."""
    rows = torch.arange(weight.shape[-2]) // group if group else ...
    matrix = (weight.double() + (0 if offset is None else offset[rows])) * scale[rows]
    bias = torch.zeros(()) if bias is None else bias
    return x.double() @ matrix + bias, x.double().abs() @ matrix.abs() + bias.abs()


def check(m, k, n, width, by_columns, group=0, dtype=torch.float32, shifted=True):
    x, weight, bias = normal((m, k), dtype), integers((k, n), width), normal(n)
    shape = (-(-k // group), n) if group else (n,)
    scale, offset = normal(shape, dtype, std=0.02), normal(shape, dtype, std=4) if shifted else None
    given = stored(weight, width, by_columns)
    out = call(npu_weight_quant_batchmatmul, x, given, scale, offset, bias=bias, antiquant_group_size=group)
    exact, magnitude = reference(x, weight, scale, offset, bias, group)
    assert_rounded(out, exact, dtype, magnitude=magnitude)


@each_dtype()
@each_width
@each_order
@pytest.mark.parametrize("group", [0, 32])
def test_dtypes(dtype, width, by_columns, group):
    for m in (1, 13):
        check(m, 104, 40, width, by_columns, group, dtype)


@each_width
@each_order
def test_random_sizes(width, by_columns):
    choose = random.Random(0)
    for m in [*range(1, 11), 13, 26]:
        k, n = choose.randint(1, 300), choose.randint(1, 80)
        if width == INT4:
            k, n = (-(-k // 8) * 8, n) if by_columns else (k, -(-n // 8) * 8)
        check(m, k, n, width, by_columns, choose.choice([0, 32, 96, 20]), shifted=choose.random() < 0.5)


@each_width
@each_order
@each_shape([(390, 40, 24), (10, 552, 208), (2, 40, 2104)])
def test_products_of_several_blocks(shape, width, by_columns):
    with threads(3):
        check(*shape, width, by_columns, group=32)


@each_order
@each_shape([(1,), (1, 1), (1, 19)])
def test_shapes_of_a_scale_without_groups(shape, by_columns):
    x, weight, scale, offset = normal((3, 40)), integers((40, 19)), normal(shape), normal(shape)
    exact, magnitude = reference(x, weight, scale, offset)
    out = run(npu_weight_quant_batchmatmul, x, stored(weight, by_columns=by_columns), scale, offset)
    assert_rounded(out, exact, torch.float32, magnitude=magnitude)


@each_width
@each_order
def test_strided_arguments(width, by_columns):
    x, weight, scale, offset = normal((3, 64)), integers((64, 24), width), normal((2, 24)), normal((2, 24))
    exact, magnitude = reference(x, weight, scale, offset, group=32)
    args = x, stored(weight, width, by_columns), scale, offset
    for views in ([spaced(each) for each in args], [each.T.contiguous().npu().T for each in args]):
        out = call(npu_weight_quant_batchmatmul, *views, antiquant_group_size=32)
        assert_rounded(out, exact, torch.float32, magnitude=magnitude)


@each_width
@pytest.mark.parametrize(("left", "right"), [((2, 3), ()), ((2,), (2,)), ((), (3,))])
def test_batches(left, right, width):
    x, weight, scale = normal((*left, 4, 40)), integers((*right, 40, 16), width), normal(16)
    exact, magnitude = reference(x, weight, scale)
    out = run(npu_weight_quant_batchmatmul, x, stored(weight, width), scale)
    assert_rounded(out, exact, torch.float32, magnitude=magnitude)


def test_packed_scale_with_an_integer_offset():
    x, weight, scale, offset = normal((3, 64), torch.half), integers((64, 64)), normal(64, std=0.01), integers((64,))
    out = run(npu_weight_quant_batchmatmul, x, weight, run(npu_trans_quant_param, scale), offset.int())
    exact, magnitude = reference(x, weight, top_19_bits(scale), offset)
    assert_rounded(out, exact, torch.half, magnitude=magnitude)


def test_quantized_output():
    x, weight, scale, bias = (
        normal((5, 40), torch.half),
        integers((40, 37)),
        normal(37, torch.half, std=0.01),
        normal(37),
    )
    factor, offset = normal(37, std=9), normal(37, std=40)
    exact, magnitude = reference(x, weight, scale, bias=bias)
    out = run(npu_weight_quant_batchmatmul, x, weight, scale, None, factor, offset, bias)
    assert_quantized(out, exact * top_19_bits(factor) + offset.round(), magnitude=magnitude * factor.abs() + 256)
    packed = run(npu_trans_quant_param, factor, offset)
    assert_identical(run(npu_weight_quant_batchmatmul, x, weight, scale, None, packed, None, bias), out)


@each_order
@pytest.mark.parametrize("m", [3, 11])
def test_infinity_stays_in_its_row_and_column(m, by_columns):
    x, weight, scale = normal((m, 37)), stored(integers((37, 19)), by_columns=by_columns), normal(19)
    x[1, 36] = scale[18] = torch.inf
    expected = torch.ones(m, 19, dtype=torch.bool)
    expected[1] = expected[:, 18] = False
    assert_identical(run(npu_weight_quant_batchmatmul, x, weight, scale).isfinite(), expected)


@each_shape([(0, 8, 5), (3, 0, 5), (3, 8, 0)])
def test_empty_operands(shape):
    m, k, n = shape
    bias = normal(n)
    out = call(npu_weight_quant_batchmatmul, normal((m, k)), integers((k, n)), normal(n), bias=bias)
    assert_identical(out, bias.expand(m, n))


def test_inner_precise_changes_nothing():
    args = normal((3, 40), torch.half), integers((40, 8)), normal(8, torch.half)
    assert_identical(*(call(npu_weight_quant_batchmatmul, *args, inner_precise=mode) for mode in (0, 1)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": integers((3, 64))}, "x to be float16"),
        ({"x": normal(64)}, "x to have at least 2"),
        ({"weight": normal((64, 8))}, "weight to be int8"),
        ({"weight": integers((63, 8))}, "k = 64"),
        ({"weight": integers((7, 8)).int()}, "an eighth"),
        ({"antiquant_scale": torch.ones(2, 8)}, "antiquant_scale to have shape"),
        ({"antiquant_scale": torch.ones(3, 8), "antiquant_group_size": 32}, "antiquant_scale to have shape"),
        ({"antiquant_offset": torch.ones(7)}, "antiquant_offset to have shape"),
        ({"antiquant_group_size": -32}, "negative"),
        ({"quant_scale": torch.ones(7)}, "quant_scale to have shape"),
        ({"quant_offset": torch.ones(8)}, "to go with quant_offset"),
        ({"bias": torch.ones(7)}, "bias to have shape"),
        ({"inner_precise": 2}, "inner_precise"),
    ],
)
def test_rejects(changes, message):
    arguments = {"x": normal((3, 64)), "weight": integers((64, 8)), "antiquant_scale": torch.ones(8)}
    with rejected_by(f"npu_weight_quant_batchmatmul.*{message}"):
        call(npu_weight_quant_batchmatmul, **(arguments | changes))
