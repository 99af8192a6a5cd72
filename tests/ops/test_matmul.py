import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from op_checks import (
    HALF_TYPES,
    arrange,
    assert_identical,
    assert_rounded,
    assert_writes_out,
    each_dtype,
    each_layout,
    leaf,
    normal,
    rejected_by,
    run,
    threads,
    wide,
)

import torch_npu

pytestmark = pytest.mark.usefixtures("widened_products")
each_half = each_dtype(dtypes=HALF_TYPES)
each_kernel_dtype = each_dtype(dtypes=[torch.float32, *HALF_TYPES])
each_transposition = pytest.mark.parametrize(
    "orders", list(itertools.product(["rows", "columns"], repeat=2)), ids="-".join
)


def stored_by(order, matrix):
    return matrix.npu() if order == "rows" else matrix.mT.contiguous().npu().mT


def assert_product(actual, a, b, addend=None, beta=1, alpha=1):
    exact, magnitude = alpha * (wide(a) @ wide(b)), abs(alpha) * (wide(a).abs() @ wide(b).abs())
    if addend is not None:
        exact, magnitude = exact + beta * wide(addend), magnitude + abs(beta) * wide(addend).abs()
    assert_rounded(actual, exact, a.dtype, magnitude=magnitude)
    assert actual.is_contiguous()


def in_nz(matrix):
    torch_npu.npu.config.allow_internal_format = True
    blocked = torch_npu.npu_format_cast(matrix.npu(), torch_npu.Format.FRACTAL_NZ)
    assert torch_npu.get_npu_format(blocked) == torch_npu.Format.FRACTAL_NZ
    return blocked


@each_kernel_dtype
@each_transposition
@pytest.mark.parametrize(
    ("m", "k", "n"),
    [(1, 1, 1), (1, 8300, 37), (2, 70, 4200), (7, 300, 700), (700, 90, 3), (13, 1, 33), (70, 530, 215), (620, 20, 990)],
)
def test_sizes_across_tiles_panels_and_blocks(m, k, n, orders, dtype):
    a, b = normal((m, k), dtype), normal((k, n), dtype)
    assert_product(torch.mm(stored_by(orders[0], a), stored_by(orders[1], b)), a, b)


@each_half
def test_random_products(dtype):
    draw = random.Random(0)
    for _ in range(150):
        m, k, n = (draw.randint(1, draw.choice([9, 40, 130])) for _ in range(3))
        batch = draw.randint(1, 3)
        a, b = normal((batch, m, k), dtype), normal((batch, k, n), dtype)
        addend = normal(draw.choice([(), (n,), (m, 1), (m, n), (batch, 1, n), (batch, m, n)]), dtype)
        left, right = (stored_by(draw.choice(["rows", "columns"]), each) for each in (a, b))
        assert_product(torch.baddbmm(addend.npu(), left, right, beta=-2, alpha=0.5), a, b, addend, -2, 0.5)


@each_half
@each_layout
@pytest.mark.parametrize("rows", [3, 21])
def test_strided_operands(rows, layout, dtype):
    addend, a, b = (arrange(normal(shape, dtype), layout) for shape in [(2, rows, 37), (2, rows, 19), (2, 19, 37)])
    assert_product(run(torch.baddbmm, addend, a, b), a, b, addend)


@each_half
def test_long_sums_are_kept_in_float(dtype):
    for rows in (1, 9):
        ones = torch.ones(rows, 8192, dtype=dtype, device="npu")
        assert_identical(ones @ ones.T, torch.full((rows, rows), 8192, dtype=dtype))


@each_half
@pytest.mark.parametrize("rows", [5, 14])
def test_infinities_reach_only_their_own_row_and_column(rows, dtype):
    a, b = normal((rows, 35), dtype), normal((35, 21), dtype)
    a[2, 34], b[0, 20] = math.inf, math.nan
    for order in ("rows", "columns"):
        assert_product(a.npu() @ stored_by(order, b), a, b)


@each_half
def test_addend_is_not_read_when_beta_is_zero(dtype):
    a, b = normal((11, 20), dtype), normal((20, 17), dtype)
    assert_product(run(lambda *args: torch.addmm(*args, beta=0), torch.full((17,), math.nan, dtype=dtype), a, b), a, b)


@each_half
def test_vector_and_summed_products(dtype):
    matrix, vector, addend = normal((45, 70), dtype), normal(70, dtype), normal(45, dtype)
    assert_product(run(torch.mv, matrix, vector), matrix, vector)
    assert_product(run(torch.addmv, addend, matrix, vector), matrix, vector, addend)
    a, b = normal((4, 12, 9), dtype), normal((4, 9, 45), dtype)
    assert_product(run(torch.addbmm, addend, a, b), torch.cat(list(a), 1), torch.cat(list(b)), addend)


@each_dtype()
def test_out_and_in_place_forms(dtype):
    addend, a, b = (normal(shape, dtype).npu() for shape in [(12, 12)] * 3)
    expected = torch.addmm(addend, a, b, beta=3)
    assert_writes_out(lambda out: torch.addmm(addend, a, b, beta=3, out=out), expected)
    assert addend.addmm_(a, b, beta=3) is addend
    assert_identical(addend, expected)


@each_half
@pytest.mark.parametrize(("m", "k", "n"), [(0, 4, 5), (3, 0, 5), (3, 4, 0)])
def test_empty(m, k, n, dtype):
    addend, a, b = normal(n, dtype), normal((m, k), dtype), normal((k, n), dtype)
    assert_identical(run(torch.addmm, addend, a, b), addend.expand(m, n))


@each_half
def test_gradients_of_linear(dtype):
    x, weight, grad = normal((3, 11, 40), dtype), normal((27, 40), dtype), normal((3, 11, 27), dtype)
    inputs = leaf(x), leaf(weight)
    dx, dweight = torch.autograd.grad(F.linear(*inputs), inputs, grad.npu())
    assert_product(dx, grad, weight)
    assert_product(dweight, grad.flatten(0, 1).T, x.flatten(0, 1))


@pytest.mark.parametrize("rows", [2, 150])
def test_results_do_not_depend_on_the_thread_count(rows):
    a, b = normal((rows, 600), torch.float16).npu(), normal((600, 333), torch.float16).npu()
    with threads(1):
        expected = a @ b
    with threads(3):
        assert_identical(a @ b, expected)


def test_bad_operands_are_refused():
    def ones(*shape, dtype=torch.float16):
        return torch.ones(shape, dtype=dtype, device="npu")

    for right in (ones(21, 30), in_nz(ones(21, 30))):
        with rejected_by("shapes cannot be multiplied"):
            torch.mm(ones(10, 20), right)
        with rejected_by("must be a matrix"):
            torch.mm(ones(2, 10, 21), right)
        with rejected_by("expand"):
            torch.addmm(ones(29), ones(10, 21), right)
    with rejected_by("batch2"):
        torch.bmm(ones(2, 10, 20), ones(3, 20, 30))
    with rejected_by("addmm_"):
        ones(30).addmm_(ones(10, 20), ones(20, 30))


@each_kernel_dtype
@pytest.mark.parametrize("rows", [1, 7, 23])
@pytest.mark.parametrize("shape", [(16, 32), (37, 5), (300, 275)], ids=str)
def test_fractal_nz_weights(shape, rows, dtype):
    weight = normal(shape, dtype)
    blocked = in_nz(weight)
    x, bias = normal((rows, shape[1]), dtype), normal(shape[0], dtype)
    assert_product(F.linear(x.npu(), blocked, bias.npu()), x, weight.T, bias)
    x = normal((rows, shape[0]), dtype)
    assert_product(x.npu() @ blocked, x, weight)


@each_half
def test_views_of_fractal_nz_weights(dtype):
    experts = normal((4, 21, 21), dtype)
    blocked = in_nz(experts)
    views = [lambda w: w, lambda w: w[2], lambda w: w[1::2].mT, lambda w: w[3].expand(2, -1, -1), lambda w: w[1, 2:]]
    for view in [*views, lambda w: w.flatten()[5:446].view(21, 21)]:
        weight = view(experts)
        x = normal((*weight.shape[:-2], 10, weight.shape[-2]), dtype)
        assert_product(x.npu() @ view(blocked), x, weight)


@pytest.mark.parametrize("nz", [False, pytest.param(True, marks=pytest.mark.cpu_engine("cuBLAS cannot read blocks"))])
def test_weights_are_neither_widened_nor_unpacked_whole(nz):
    weight = normal((4096, 4096), torch.float16)
    stored = in_nz(weight) if nz else weight.npu()
    for rows in (1, 20):
        torch_npu.npu.empty_cache()
        before = torch_npu.npu.memory_reserved()
        with threads(2):
            F.linear(torch.ones(rows, 4096, dtype=torch.float16, device="npu"), stored)
        assert torch_npu.npu.memory_reserved() - before < weight.nbytes / 2
