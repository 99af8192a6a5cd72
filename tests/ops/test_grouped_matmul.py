import functools
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from op_checks import (
    FLOAT_TYPES,
    HALF_TYPES,
    accumulation_type,
    arrange,
    assert_identical,
    assert_rounded,
    each_dtype,
    each_layout,
    normal,
    rejected_by,
    run,
    threads,
    to_device,
    wide,
)

import torch_npu

SIZES = [5, 0, 1, 23, 0, 8]
ACTIVATIONS = {
    1: F.relu,
    2: functools.partial(F.gelu, approximate="tanh"),
    3: F.gelu,
    4: lambda y: y * torch.sigmoid(1.702 * y),
    5: F.silu,
}


def grouped(x, weight, **keywords):
    keywords = {name: to_device(value) for name, value in keywords.items()}
    return to_device(torch_npu.npu_grouped_matmul(to_device(x), to_device(weight), **keywords), "cpu")


def by_sizes(x, weight, sizes, group_type=0, **keywords):
    group_list = torch.tensor(sizes, dtype=torch.int64)
    [y] = grouped(
        [x], weight, group_list=group_list, group_list_type=1, group_type=group_type, split_item=2, **keywords
    )
    return y


def assert_products(actual, xs, weights, biases=None, dtype=None):
    for y, x, weight, bias in zip(actual, xs, weights, biases or [torch.zeros(1)] * len(xs), strict=True):
        exact, terms = wide(x) @ wide(weight) + wide(bias), wide(x).abs() @ wide(weight).abs() + wide(bias).abs()
        assert_rounded(y, exact, dtype or x.dtype, magnitude=terms, computed_in=accumulation_type(x.dtype))


def check_rows(x, weight, sizes):
    assert_products(by_sizes(x, [weight], sizes).split(sizes), x.split(sizes), weight)


def group_lists(sizes):
    pairs = sorted(enumerate(sizes), key=lambda pair: pair[1] == 0)
    return [list(itertools.accumulate(sizes)), sizes, pairs]


def test_worked_example():
    x, weight = torch.tensor([[1.0, 2], [3, 4], [5, 6]]), torch.tensor([[[1.0], [1]], [[9], [9]], [[1], [-2]]])
    assert by_sizes(x, [weight], [1, 0, 2]).tolist() == [[3], [-5], [-7]]


@each_dtype()
@pytest.mark.parametrize("list_type", [0, 1, 2])
@pytest.mark.parametrize("split_item", [0, 1, 2, 3])
def test_every_way_of_giving_groups_of_rows(split_item, list_type, dtype):
    x, weight = normal((sum(SIZES), 19), dtype), normal((len(SIZES), 19, 21), dtype)
    bias = normal((len(SIZES), 21), accumulation_type(dtype))
    values = group_lists(SIZES)[list_type]
    lists = [torch.tensor(values)] + ([values] if list_type < 2 else [])
    inputs = [*itertools.product([[x], list(x.split(SIZES))], lists), (list(x.split(SIZES)), None)]
    for (xs, group_list), (weights, biases) in itertools.product(inputs, [([weight], [bias]), ([*weight], [*bias])]):
        settings = {"split_item": split_item, "group_type": 0, "group_list_type": list_type}
        ys = grouped(xs, weights, bias=biases, group_list=group_list, **settings)
        assert len(ys) == (1 if split_item >= 2 else len(SIZES))
        assert_products(ys[0].split(SIZES) if split_item >= 2 else ys, x.split(SIZES), weight, [*bias])


def test_pairs_may_come_in_any_order_and_end_in_padding():
    x, weight = normal((5, 3)), normal((4, 3, 2))
    pairs = torch.tensor([[3, 2], [1, 3], [0, 0], [0, 0]])
    [y] = grouped([x], [weight], group_list=pairs, group_list_type=2, group_type=0, split_item=3)
    assert_products(y.split([2, 3]), x.split([2, 3]), weight[[3, 1]])


def test_a_python_list_needs_no_group_type():
    x, weights = normal((5, 3)), [normal((3, 2)), normal((3, 7))]
    assert_products(grouped([x], weights, group_list=[2, 5], split_item=1), x.split([2, 3]), weights)


@each_dtype()
def test_unrelated_products(dtype):
    shapes = [((2, 3, 5), 7), ((9, 300), 33), ((4, 0), 3), ((0, 6), 2), ((3, 6), 0), ((1, 1), 1)]
    xs, weights = [normal(shape, dtype) for shape, _ in shapes], [normal((shape[-1], n), dtype) for shape, n in shapes]
    biases = [normal(n, dtype) for _, n in shapes]
    assert_products(grouped(xs, weights, bias=biases, group_type=-1), xs, weights, biases)


@each_dtype()
@pytest.mark.parametrize("sizes", [SIZES, [300, 2], [0, 0]], ids=str)
def test_groups_of_the_inner_dimension(sizes, dtype):
    x, weight = normal((sum(sizes), 19), dtype).T, normal((sum(sizes), 21), dtype)
    parts = x.split(sizes, 1), weight.split(sizes)
    assert_products(by_sizes(x, [weight], sizes, group_type=2), *parts)
    assert_products(grouped([x], list(parts[1]), group_type=2), *parts)


def test_rows_past_the_last_group_are_zero():
    y = by_sizes(torch.ones(6, 2), [torch.ones(2, 2, 3)], [1, 2], bias=[torch.ones(2, 3)])
    assert y[:, 0].tolist() == [3, 3, 3, 0, 0, 0]


def test_no_rows_and_no_groups():
    assert by_sizes(torch.ones(0, 2), [torch.ones(2, 2, 3)], [0, 0]).shape == (0, 3)
    assert_identical(by_sizes(torch.ones(4, 2), [torch.ones(0, 2, 3)], []), torch.zeros(4, 3))


@each_layout
def test_layouts(layout):
    x, weight = normal((sum(SIZES), 19), torch.bfloat16), normal((len(SIZES), 19, 21), torch.bfloat16)
    check_rows(arrange(x, layout), weight, SIZES)
    check_rows(x, arrange(weight, layout), SIZES)


def test_fractal_nz_weights():
    x, weight = normal((sum(SIZES), 19), torch.float16), normal((len(SIZES), 19, 21), torch.float16)
    torch_npu.npu.config.allow_internal_format = True
    blocked = torch_npu.npu_format_cast(weight.npu(), torch_npu.Format.FRACTAL_NZ)
    assert torch_npu.get_npu_format(blocked) == torch_npu.Format.FRACTAL_NZ
    check_rows(x, blocked, SIZES)


@each_dtype(dtypes=[torch.float32, torch.bfloat16])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("sizes", "k", "n"),
    [([1, 70, 0, 8], 520, 270), ([700, 3], 40, 1000), ([3] * 200, 40, 24)],
    ids=["deep", "wide", "many"],
)
def test_work_split_between_threads(sizes, k, n, transposed, dtype):
    x = normal((sum(sizes), k), dtype)
    weight = normal((len(sizes), n, k), dtype).mT if transposed else normal((len(sizes), k, n), dtype)
    with threads(3):
        check_rows(x, weight, sizes)
        shared = by_sizes(x, [weight], sizes)
    with threads(1):
        alone = by_sizes(x, [weight], sizes)
    # PyTorch's own products, which some processors are given, make no such promise.
    if k * n < 2**17:
        assert_identical(alone, shared)


@each_dtype(dtypes=HALF_TYPES)
def test_float_output_is_not_rounded_first(dtype):
    x, weight = normal((sum(SIZES), 19), dtype), normal((len(SIZES), 19, 21), dtype)
    y = by_sizes(x, [weight], SIZES, output_dtype=torch.float32)
    assert_products(y.split(SIZES), x.split(SIZES), weight, dtype=torch.float32)


@each_dtype(dtypes=[torch.float32, torch.bfloat16])
@pytest.mark.parametrize("act_type", ACTIVATIONS)
def test_activations(act_type, dtype):
    x, weight = normal((7, 5), dtype), normal((1, 5, 9), dtype)
    exact, terms = ACTIVATIONS[act_type](wide(x) @ wide(weight[0])), wide(x).abs() @ wide(weight[0]).abs()
    assert_rounded(by_sizes(x, [weight], [7], act_type=act_type), exact, dtype, magnitude=terms, ulps=8)


def test_backward_raises():
    x = torch.ones(2, 2, device="npu", requires_grad=True)
    [y] = torch_npu.npu_grouped_matmul([x], [x], group_type=-1)
    with pytest.raises(RuntimeError, match="not implemented"):
        y.sum().backward()


@each_dtype()
@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("layout", ["contiguous", "padded_rows"])
def test_accumulating(layout, stacked, dtype):
    sizes = [5, 0, 300, 1]
    x, weight = normal((sum(sizes), 19), dtype), normal((sum(sizes), 21), dtype)
    before = normal((4, 19, 21) if stacked else (4 * 19, 21), accumulation_type(dtype))

    def reference(transform):
        parts = zip(*(transform(wide(tensor)).split(sizes) for tensor in (x, weight)), strict=True)
        return transform(wide(before)) + torch.stack([a.T @ b for a, b in parts]).view(before.shape)

    ends = torch.tensor(sizes).cumsum(0)
    total = run(torch_npu.npu_grouped_matmul_add, arrange(before, layout), x, weight, ends)
    assert_rounded(total, reference(torch.clone), before.dtype, magnitude=reference(torch.abs))

    target = arrange(before, layout)
    operands = to_device([x.T, weight.T, torch.tensor(sizes)])
    settings = {"transpose_x": False, "transpose_weight": True, "group_list_type": 1}
    assert torch_npu.npu_grouped_matmul_add_(target, *operands, **settings) is target
    assert_identical(target, total)


@pytest.mark.parametrize("seed", range(40))
def test_random_group_lists(seed):
    rng = random.Random(seed)
    sizes = [rng.choice([0, 1, rng.randint(2, 30)]) for _ in range(rng.randint(1, 6))]
    dtype, k, n, total = rng.choice(FLOAT_TYPES), rng.randint(1, 40), rng.randint(1, 40), sum(sizes)
    x, weight = normal((total, k), dtype), normal((len(sizes), k, n), dtype)
    check_rows(x, weight, sizes)

    list_type = rng.randrange(3)
    bad = torch.tensor(group_lists(sizes)[list_type])
    values = bad[:, 1] if list_type == 2 else bad
    values[rng.randrange(len(sizes))] = rng.choice([-1, total + 1, 2**32, -(2**63), 2**63 - 1])
    with rejected_by(r"npu_grouped_matmul: expected the \w+ in group_list"):
        grouped([x], [weight], group_list=bad, group_list_type=list_type, group_type=0, split_item=rng.randrange(4))
    target = torch.ones(len(sizes), k, k, dtype=accumulation_type(dtype), device="npu")
    with rejected_by("npu_grouped_matmul_add_: expected"):
        torch_npu.npu_grouped_matmul_add_(target, x.npu(), x.npu(), bad.npu(), group_list_type=list_type)
    assert (target == 1).all()


X, WEIGHT = torch.ones(4, 3), torch.ones(2, 3, 5)
GOOD = {"x": [X], "weight": [WEIGHT], "group_list": torch.tensor([1, 4]), "group_type": 0, "split_item": 2}
BAD = {
    "no_x": {"x": []},
    "no_weight": {"weight": []},
    "no_group_type": {"group_type": None},
    "group_type": {"group_type": 1},
    "list_without_grouping": {"group_type": -1},
    "no_list": {"group_list": None},
    "split_item": {"split_item": 4},
    "list_type": {"group_list_type": 3},
    "act_type": {"act_type": 6},
    "list_length": {"group_list": torch.tensor([1, 2, 4])},
    "list_dtype": {"group_list": torch.tensor([1.0, 4.0])},
    "list_rank": {"group_list": torch.tensor(4)},
    "list_descends": {"group_list": torch.tensor([3, 2])},
    "python_list_overruns": {"group_list": [1, 5]},
    "python_pairs": {"group_list": [0, 4], "group_list_type": 2},
    "unknown_group": {"group_list": torch.tensor([[2, 4]]), "group_list_type": 2},
    "negative_group": {"group_list": torch.tensor([[-1, 4]]), "group_list_type": 2},
    "repeated_group": {"group_list": torch.tensor([[1, 2], [1, 2]]), "group_list_type": 2},
    "list_contradicts_x": {"x": [X[:2], X[2:]]},
    "x_count": {"x": [X, X, X]},
    "x_rank": {"x": [X[None]]},
    "inner_size": {"x": [X[:, :2]]},
    "weight_rank": {"weight": [WEIGHT, WEIGHT]},
    "unequal_columns": {"weight": [WEIGHT[0], WEIGHT[0, :, :4]]},
    "weight_dtype": {"weight": [WEIGHT.half()]},
    "mixed_weights": {"weight": [WEIGHT[0], WEIGHT[0].half()]},
    "bias_count": {"bias": [torch.ones(5), torch.ones(5)]},
    "bias_groups": {"bias": [torch.ones(3, 5)]},
    "bias_columns": {"bias": [torch.ones(2, 4)]},
    "integer_bias": {"bias": [torch.ones(2, 5).int()]},
    "needless_scale": {"scale": [torch.ones(2, 5)]},
    "integer_output": {"output_dtype": torch.int32},
    "weights_too_deep": {"group_type": 2, "group_list": None},
    "depth_mismatch": {"group_type": 2, "weight": [X]},
}


@pytest.mark.parametrize("case", BAD)
def test_rejects(case):
    with rejected_by("npu_grouped_matmul: "):
        grouped(**GOOD | BAD[case])


@pytest.mark.parametrize(
    "change",
    [
        {"activation_input": [X]},
        {"x_dtype": torch_npu.hifloat8},
        {"x": [X.to(torch.float8_e4m3fn)]},
        {"output_dtype": torch.float8_e5m2},
    ],
    ids=lambda change: next(iter(change)),
)
def test_modes_of_other_chips_are_not_implemented(change):
    with pytest.raises(NotImplementedError, match="npu_grouped_matmul"):
        grouped(**GOOD | change)


@pytest.mark.parametrize(
    "change",
    [
        {"self": torch.ones(3, 3)},
        {"self": torch.ones(6, 3).half()},
        {"weight": X[:3]},
        {"weight": X.half()},
        {"group_type": 0},
    ],
)
def test_accumulating_rejects(change):
    good = {"self": torch.ones(6, 3), "x": X, "weight": X, "group_list": torch.tensor([1, 4]), "group_type": 2}
    *tensors, group_type = to_device(list((good | change).values()))
    with rejected_by("npu_grouped_matmul_add: "):
        torch_npu.npu_grouped_matmul_add(*tensors, group_type=group_type)
