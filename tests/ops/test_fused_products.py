"""_npu_matmul_add_fp32 and npu_transpose_batchmatmul."""

import itertools
from functools import partial

import pytest
import torch
from op_checks import (
    accumulation_type,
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

pytestmark = pytest.mark.usefixtures("widened_products")

SIZES = [(1, 1, 1), (4, 2, 4), (7, 33, 17), (13, 300, 65), (0, 3, 4), (3, 0, 4), (3, 4, 0)]  # m, k, n
ORDERS = list(itertools.permutations(range(3)))


def check_accumulation(x, weight, c):
    exact, terms = (f(wide(c)) + f(wide(x)).mT @ f(wide(weight)) for f in (torch.clone, torch.abs))
    c = c.npu()
    assert run(torch_npu._npu_matmul_add_fp32, x, weight, c, updates=[c]) is None
    assert_rounded(c, exact, accumulation_type(x.dtype), magnitude=terms)


@each_dtype()
@pytest.mark.parametrize("batch", [(), (3,)], ids=str)
def test_products_are_accumulated_unrounded(dtype, batch):
    for m, k, n in SIZES:
        x, weight = normal((*batch, k, m), dtype), normal((*batch, k, n), dtype)
        check_accumulation(x, weight, normal((*batch, m, n), accumulation_type(dtype)))


@each_layout
def test_accumulation_of_strided_tensors(layout):
    x, weight, c = normal((19, 7), torch.float16), normal((19, 18), torch.float16), normal((7, 18))
    check_accumulation(arrange(x, layout), arrange(weight, layout), c if layout == "expanded" else arrange(c, layout))


def test_an_accumulator_that_is_also_an_operand():
    c = torch.randint(-3, 4, (70, 70)).float()
    on_device = c.npu()
    torch_npu._npu_matmul_add_fp32(on_device, on_device, on_device)
    assert_identical(on_device, c + c.T @ c)


@pytest.mark.parametrize(
    ("position", "spoil", "message"),
    [
        (0, lambda x: x.int(), "x to be float16"),
        (1, lambda weight: weight.float(), "weight to be Half"),
        (2, lambda c: c.half(), "C to be Float"),
        (0, lambda x: x[0], r"\[k, m\] and \[k, n\]"),
        (1, lambda weight: weight[:1], r"\[k, m\] and \[k, n\]"),
        (2, lambda c: c.t(), "C to have shape"),
        (2, lambda c: c[:1].expand_as(c), "not to share memory"),
    ],
)
def test_accumulation_with_bad_arguments(position, spoil, message):
    args = to_device([torch.ones(2, 3).half(), torch.ones(2, 4).half(), torch.ones(3, 4)])
    args[position] = spoil(args[position])
    with rejected_by(f"_npu_matmul_add_fp32: .*{message}"):
        torch_npu._npu_matmul_add_fp32(*args)


def multiply(x, weight, **keywords):
    keywords = {name: to_device(value) for name, value in keywords.items()}
    return run(partial(torch_npu.npu_transpose_batchmatmul, **keywords), x, weight)


def whole_numbers(*shape):
    return torch.randint(-3, 4, shape).half()


@each_dtype()
@pytest.mark.parametrize("with_bias", [False, True])
def test_rows_come_first_and_are_rounded_once(dtype, with_bias):
    for m, k, n in SIZES:
        x, weight, bias = normal((3, m, k), dtype), normal((3, k, n), dtype), normal((3, 1, n), dtype) * with_bias
        exact, terms = ((f(wide(x)) @ f(wide(weight)) + f(bias)).transpose(0, 1) for f in (torch.clone, torch.abs))
        assert_rounded(multiply(x, weight, bias=bias if with_bias else None), exact, dtype, magnitude=terms)


def test_every_permutation():
    a, b = whole_numbers(2, 5, 19), whole_numbers(2, 19, 7)
    product = (a.double() @ b.double()).half()
    for first, second, last in itertools.product(ORDERS, repeat=3):
        x, weight = a.movedim((0, 1, 2), first).contiguous(), b.movedim((0, 1, 2), second).contiguous()
        assert_identical(multiply(x, weight, perm_x1=first, perm_x2=second, perm_y=last), product.permute(last))


@pytest.mark.parametrize("factor", [2, 3, 4, 24])
def test_each_split_holds_neighbouring_columns_of_all_rows(factor):
    x, weight = whole_numbers(5, 4, 9), whole_numbers(4, 9, 6)
    columns = torch.cat([x[:, i].double() @ weight[i].double() for i in range(4)], 1).half()
    actual = multiply(x, weight, perm_x1=[1, 0, 2], batch_split_factor=factor)
    assert_identical(actual, torch.stack(columns.chunk(factor, 1)))


@pytest.mark.parametrize("with_offset", [False, True])
def test_a_packed_scale_rounds_and_saturates(with_offset):
    x, weight = whole_numbers(3, 5, 40), whole_numbers(3, 40, 6)
    scale, offset = (uniform(18, -6, 6) * 8).round() / 8, uniform(18, -20, 20).round() * with_offset
    packed = torch_npu.npu_trans_quant_param(scale.npu(), offset.npu() if with_offset else None)
    levels = (x.double() @ weight.double()).transpose(0, 1).reshape(5, 1, 18) * scale + offset
    assert levels.abs().max() > 128
    assert_identical(multiply(x, weight, scale=packed), levels.round().clamp(-128, 127).to(torch.int8))


@each_layout
def test_strided_operands(layout):
    x, weight = arrange(whole_numbers(2, 11, 19), layout), arrange(whole_numbers(2, 19, 13), layout)
    assert_identical(multiply(x, weight), (wide(x) @ wide(weight)).transpose(0, 1).half())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": torch.ones(2, 3, 4, dtype=torch.int64)}, "input's type supported for float16"),
        ({"weight": torch.ones(2, 4, 5).half()}, "weight to be Float"),
        ({"weight": torch.ones(4, 5)}, "weight to have 3 dimensions"),
        ({"weight": torch.ones(1, 4, 5)}, "once permuted"),
        ({"perm_x1": [1, 1, 2]}, "perm_x1 should be"),
        ({"perm_x2": [0, 1]}, "perm_x2 should be"),
        ({"perm_y": [0, 1, 3]}, "perm_y should be"),
        ({"perm_y": [0, 1, 2], "batch_split_factor": 2}, r"perm_y should be \[1, 0, 2\]"),
        *(({"batch_split_factor": factor}, "positive divisor") for factor in (0, -1, 3)),
        ({"bias": torch.ones(4)}, "bias to broadcast"),
        ({"scale": torch.ones(5)}, "scale to have shape"),
        ({"scale": torch.ones(10, dtype=torch.int32)}, "scale to be floating"),
        ({"input": torch.ones(1, 2**20, 0), "weight": torch.ones(1, 0, 2**20)}, r"at most 2\^36"),
    ],
)
def test_product_with_bad_arguments(change, message):
    args = {"input": torch.ones(2, 3, 4), "weight": torch.ones(2, 4, 5)} | change
    with rejected_by(f"npu_transpose_batchmatmul: .*{message}"):
        multiply(args.pop("input"), args.pop("weight"), **args)
