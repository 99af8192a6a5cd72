import math
import random

import pytest
import torch
import torch.nn.functional as F
from op_checks import (
    AWKWARD_SIZES,
    FLOAT_TYPES,
    LAYOUTS,
    accumulation_type,
    arrange,
    assert_identical,
    assert_rounded,
    assert_writes_out,
    each_dtype,
    each_layout,
    each_shape,
    leaf,
    map_tensors,
    normal,
    rejected_by,
    run,
    threads,
    to_device,
    uniform,
    wide,
)

import torch_npu

EPS = 1e-3
MOMENTUM = 0.3
COUNT_TYPES = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, *FLOAT_TYPES]

each_memory_format = pytest.mark.parametrize("layout", ["contiguous", "channels_last"])


def channel_sum(x):
    return x.sum([0, *range(2, x.dim())])


def per_channel(vector, x, default=None):
    return default if vector is None else wide(vector).view(-1, *[1] * (x.dim() - 2))


def elements_per_channel(x):
    return x.shape[0] * math.prod(x.shape[2:])


def moments(x):
    mean = channel_sum(x) / elements_per_channel(x)
    return mean, channel_sum((x - per_channel(mean, x)).square()) / elements_per_channel(x)


def merged_type(x, mean):
    return torch.float16 if x.dtype == mean.dtype == torch.float16 else accumulation_type(x.dtype)


def check_stats(x, ulps=8):
    mean, invstd = run(torch.batch_norm_stats, x, EPS)
    dtype, x = accumulation_type(x.dtype), wide(x)
    exact_mean, exact_var = moments(x)
    assert_rounded(mean, exact_mean, dtype, magnitude=moments(x.abs())[0])
    assert_rounded(invstd, (exact_var + EPS) ** -0.5, dtype, ulps=ulps)


def check_reduce(x):
    total, square_total = run(torch_npu.batch_norm_reduce, x, EPS)
    dtype, x = accumulation_type(x.dtype), wide(x)
    assert_rounded(total, channel_sum(x), dtype, magnitude=channel_sum(x.abs()), ulps=8)
    assert_rounded(square_total, channel_sum(x.square()), dtype, ulps=8)


def check_elemt(x, weight, bias, mean, invstd):
    y = run(torch.batch_norm_elemt, x, weight, bias, mean, invstd, EPS)
    scaled = (wide(x) - per_channel(mean, x)) * per_channel(invstd, x) * per_channel(weight, x, 1)
    shift = per_channel(bias, x, 0)
    # An fp64 mean is rounded to the working precision before it is subtracted.
    narrowed = mean.dtype == torch.float64 != x.dtype
    slack = narrowed * abs(per_channel(mean, x) * per_channel(invstd, x) * per_channel(weight, x, 1))
    assert_rounded(y, scaled + shift, x.dtype, magnitude=scaled.abs() + abs(shift) + slack)


def check_backward_reduce(dy, x, mean, invstd, weight):
    results = run(torch.batch_norm_backward_reduce, dy, x, mean, invstd, weight, True, True, True)
    products = wide(dy) * (wide(x) - per_channel(mean, x))
    all_terms = (wide(dy), products, products * per_channel(invstd, x), wide(dy))
    for result, terms in zip(results, all_terms, strict=True):
        assert_rounded(result, channel_sum(terms), merged_type(x, mean), magnitude=channel_sum(terms.abs()), ulps=8)


def check_backward_elemt(dy, x, mean, invstd, weight, sum_dy, sum_dy_xmu, counts):
    dx = run(torch.batch_norm_backward_elemt, dy, x, mean, invstd, weight, sum_dy, sum_dy_xmu, counts)
    mean, invstd, sum_dy, sum_dy_xmu = (per_channel(vector, x) for vector in (mean, invstd, sum_dy, sum_dy_xmu))
    count, scale = wide(counts).sum(), invstd * per_channel(weight, x, 1)
    terms = (wide(dy), -sum_dy / count, -(wide(x) - mean) * invstd**2 * sum_dy_xmu / count)
    assert_rounded(dx, sum(terms) * scale, x.dtype, magnitude=sum(map(abs, terms)) * scale.abs(), ulps=6)


def check_family(x, dy=None, *, vector_dtype=None, vector_layout="contiguous", centre=0.0, affine=True):
    """Checks each operator that reads the activations. The vectors are arbitrary, so no error can cancel another."""
    dy = normal(x.shape, x.dtype) if dy is None else dy

    def vector(low, high):
        return arrange(uniform(x.shape[1], low, high, vector_dtype or accumulation_type(x.dtype)), vector_layout)

    mean, invstd = vector(centre - 1, centre + 1), vector(0.5, 2)
    weight, bias = (vector(-2, 2), vector(-2, 2)) if affine else (None, None)
    check_stats(x)
    check_reduce(x)
    check_elemt(x, weight, bias, mean, invstd)
    check_backward_reduce(dy, x, mean, invstd, weight)
    check_backward_elemt(dy, x, mean, invstd, weight, vector(-9, 9), vector(-9, 9), torch.tensor([7, 0, 4]))


def activations(shape, dtype=torch.float32, layout="contiguous"):
    return arrange(normal(shape, dtype, mean=0.5, std=2), layout), arrange(normal(shape, dtype), layout)


@each_dtype()
@each_memory_format
@each_shape(
    [(1, 1), (9, 5), (1, 3, 1, 1), (5, 3, 7), (3, 5, 5, 6), (3, 5, 7, 11), (2, 19, 3, 4, 5), (2, 2, 2, 3, 2, 3)]
)
def test_shapes(shape, layout, dtype):
    check_family(*activations(shape, dtype, layout))


@each_dtype()
def test_planes_around_vector_widths(dtype):
    for plane in AWKWARD_SIZES:
        check_family(*activations((3, 2, plane), dtype))


@each_dtype()
def test_innermost_channels_around_vector_widths(dtype):
    for channels in AWKWARD_SIZES:
        check_family(*activations((2, channels, 2, 3), dtype, "channels_last"))


@each_dtype(dtypes=[torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((3, 7, 67, 71), "contiguous"),
        ((1, 1, 100_003), "contiguous"),
        ((401, 17, 3, 5), "contiguous"),
        ((20_011, 5), "contiguous"),
        ((3, 35, 31, 33), "channels_last"),
    ],
    ids=["large_planes", "one_plane", "small_planes", "rank_2", "channels_last"],
)
def test_work_split_between_threads(shape, layout, dtype):
    with threads(3):
        check_family(*activations(shape, dtype, layout))


@each_dtype(dtypes=[torch.float32, torch.float16])
@each_layout
def test_layouts(layout, dtype):
    x, dy = activations((3, 5, 4, 9), dtype)
    check_family(arrange(x, layout), dy)
    check_family(x, arrange(dy, layout), vector_layout=layout)


def test_channels_last_is_kept():
    x, dy = activations((2, 5, 3, 4), layout="channels_last")
    ones, count = torch.ones(5).npu(), torch.tensor([24]).npu()
    y = torch.batch_norm_elemt(x, ones, ones, ones, ones, EPS)
    dx = torch.batch_norm_backward_elemt(dy, x, ones, ones, ones, ones, ones, count)
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert dx.is_contiguous(memory_format=torch.channels_last)


@each_dtype()
@each_dtype("vector_dtype")
def test_vectors_of_any_floating_dtype(dtype, vector_dtype):
    check_family(*activations((3, 5, 37), dtype), vector_dtype=vector_dtype)


@each_dtype()
def test_without_weight_and_bias(dtype):
    check_family(*activations((3, 5, 37), dtype), affine=False)


@pytest.mark.parametrize("seed", range(20))
def test_random_shapes_and_layouts(seed):
    rng = random.Random(seed)
    shape = [rng.randint(1, 5), rng.randint(1, 40), *(rng.randint(1, 9) for _ in range(rng.randint(0, 3)))]
    tensors = activations(shape, rng.choice(FLOAT_TYPES))
    check_family(*(arrange(tensor, rng.choice(["contiguous", *LAYOUTS])) for tensor in tensors))


@each_memory_format
@each_shape([(4, 3, 50, 50), (500, 3, 2, 3), (3000, 19)])
def test_mean_far_larger_than_the_spread(shape, layout):
    # The difference of E[x²] and E[x]² has no correct digit here in fp32.
    check_family(arrange(normal(shape, mean=1e4), layout), centre=1e4)


@each_memory_format
@each_shape([(4, 3, 50, 50), (3000, 19)])
def test_stats_when_the_first_element_is_an_outlier(shape, layout):
    # Shifting by the first element is a common cure for a large mean, and fails on this input.
    x = normal(shape)
    x[(0, slice(None), *[0] * (len(shape) - 2))] = 1e4
    check_stats(arrange(x, layout), ulps=64)


@each_dtype()
@each_memory_format
def test_constant_channels_have_no_variance(layout, dtype):
    check_stats(arrange(torch.tensor([0.0, 0.1, -777.7], dtype=dtype).view(1, 3, 1, 1).expand(7, 3, 5, 9), layout))


@each_dtype(dtypes=[torch.float32, torch.float16])
@each_memory_format
@each_shape([(3, 5, 7, 9), (3, 5, 2, 3)])
def test_nan_stays_in_its_channel(shape, layout, dtype):
    x, dy = normal(shape, dtype), normal(shape, dtype)
    x[1, 1, -1, -1] = x[0, 2, 0, 0] = dy[2, 3, 0, 0] = math.nan
    check_family(arrange(x, layout), arrange(dy, layout))


@each_memory_format
@each_shape([(3, 5, 7, 9), (3, 5, 2, 3)])
def test_infinity_stays_in_its_channel(shape, layout):
    x = normal(shape)
    x[1, 2, -1, -1] = math.inf
    x = arrange(x, layout)
    for statistic in run(torch.batch_norm_stats, x, EPS):
        assert statistic.isfinite().tolist() == [True, True, False, True, True]
    check_reduce(x)
    check_elemt(x, normal(5), normal(5), normal(5), uniform(5, 0.5, 2))


@each_dtype()
@each_shape([(0, 3), (0, 3, 4, 4), (2, 3, 0), (2, 0, 4)])
def test_empty_tensors(shape, dtype):
    x, ones = normal(shape, dtype), torch.ones(shape[1])
    mean, invstd = run(torch.batch_norm_stats, x, 0.25)
    assert_identical(mean, torch.zeros_like(ones, dtype=accumulation_type(dtype)))
    assert_identical(invstd, torch.full_like(mean, 2))
    check_reduce(x)
    check_elemt(x, ones, ones, ones, ones)
    check_backward_reduce(x, x, ones, ones, ones)
    for count in (0, 5):
        check_backward_elemt(x, x, ones, ones, ones, ones, ones, torch.tensor([count]))


@pytest.mark.parametrize("for_input", [False, True])
@pytest.mark.parametrize("for_weight", [False, True])
@pytest.mark.parametrize("for_bias", [False, True])
def test_backward_reduce_returns_only_what_is_requested(for_input, for_weight, for_bias):
    args = (*activations((3, 4, 5)), normal(4), uniform(4, 0.5, 2), normal(4))
    everything = run(torch.batch_norm_backward_reduce, *args, True, True, True)
    results = run(torch.batch_norm_backward_reduce, *args, for_input, for_weight, for_bias)
    for result, expected, wanted in zip(results, everything, (for_input, for_input, for_weight, for_bias), strict=True):
        if wanted:
            assert_identical(result, expected)
        else:
            assert result is None


@each_dtype("count_dtype", COUNT_TYPES)
def test_backward_elemt_takes_counts_of_any_dtype(count_dtype):
    # The total fits neither in 8 bits nor in bf16's mantissa.
    counts = torch.tensor([127, 127, 3], dtype=count_dtype)
    check_backward_elemt(*activations((3, 4, 5)), *(uniform(4, 0.5, 2) for _ in range(5)), counts)


def test_backward_elemt_with_a_total_beyond_int32():
    counts = torch.full((3,), 2**31 - 1, dtype=torch.int32)
    sums = normal(4, std=1e10), normal(4, std=1e10)
    check_backward_elemt(*activations((3, 4, 5)), *(uniform(4, 0.5, 2) for _ in range(3)), *sums, counts)


@each_dtype()
def test_elemt_out_variant(dtype):
    x, vectors = normal((2, 3, 37), dtype).npu(), [uniform(3, 0.5, 2).npu() for _ in range(4)]
    expected = torch.batch_norm_elemt(x, *vectors, EPS)
    assert_writes_out(lambda out: torch.batch_norm_elemt(x, *vectors, EPS, out=out), expected)


def gather_with_one_count(*args):
    return torch.batch_norm_gather_stats(*args[:-1], int(args[-1][0]))


def check_gather(
    operator,
    counts,
    *,
    channels=5,
    dtype=torch.float32,
    vector_dtype=torch.float32,
    running_dtypes=(torch.float32, torch.float32),
    layout="contiguous",
    centre=0.0,
):
    """Merges made-up statistics of each rank. Those of a rank with no elements are NaN."""
    counts = torch.as_tensor(counts)
    sizes, shape = wide(counts)[:, None], (len(counts), channels)
    means = normal(shape, torch.float64, mean=centre).masked_fill(sizes == 0, math.nan)
    variances = uniform(shape, 0.5, 2, torch.float64).masked_fill(sizes == 0, math.nan)
    takes_sums = operator is torch_npu.batch_norm_gather_stats_update
    pair = (means * sizes, (variances + means**2) * sizes) if takes_sums else (means, (variances + EPS) ** -0.5)
    first, second = (arrange(tensor.to(vector_dtype), layout) for tensor in pair)

    # The reference starts from the rounded values that the operator sees.
    if takes_sums:
        means = wide(first) / sizes
        variances = wide(second) / sizes - means**2
    else:
        means, variances = wide(first), wide(second) ** -2 - EPS
    total = sizes.sum()
    mean, mean_terms = ((terms * sizes).nansum(0) / total for terms in (means, means.abs()))
    variance = ((variances + (means - mean) ** 2) * sizes).nansum(0) / total
    unbiased = variance * total / max(total - 1, 1)

    x = torch.ones(2, channels, dtype=dtype)
    running = [each and arrange(uniform(channels, 1, 2, each), "stepped") for each in running_dtypes]
    before = map_tensors(wide, running)
    results = run(operator, x, first, second, *running, MOMENTUM, EPS, counts, updates=running)

    result_dtype = vector_dtype if takes_sums else merged_type(x, first)
    options = {"ulps": 8, "computed_in": accumulation_type(result_dtype)}
    assert_rounded(results[0], mean, result_dtype, magnitude=mean_terms, **options)
    assert_rounded(results[1], (variance + EPS) ** -0.5, result_dtype, **options)
    for tensor, old, new, terms in zip(running, before, (mean, unbiased), (mean_terms, unbiased), strict=True):
        if tensor is not None:
            assert_rounded(tensor, old.lerp(new, MOMENTUM), tensor.dtype, magnitude=old + terms, **options)


GATHERS_WITH_COUNTS = {
    "with_counts": torch.batch_norm_gather_stats_with_counts,
    "update": torch_npu.batch_norm_gather_stats_update,
}
GATHERS = GATHERS_WITH_COUNTS | {"one_count": gather_with_one_count}
each_gather = pytest.mark.parametrize("operator", GATHERS.values(), ids=GATHERS)
each_gather_with_counts = pytest.mark.parametrize("operator", GATHERS_WITH_COUNTS.values(), ids=GATHERS_WITH_COUNTS)


@each_gather
@each_dtype()
@each_dtype("vector_dtype")
def test_gather_dtypes(operator, dtype, vector_dtype):
    check_gather(operator, [6, 6, 6], dtype=dtype, vector_dtype=vector_dtype)


@each_gather
@pytest.mark.parametrize("channels", [0, 1, 17, 1000])
def test_gather_channel_counts(operator, channels):
    check_gather(operator, [6, 6], channels=channels)


@each_gather_with_counts
@pytest.mark.parametrize(
    "counts",
    [[5], [1], [0, 1], [1, 1], [3, 1000, 17], [0, 4, 0, 9, 0], list(range(64)), [2**31, 2**33]],
    ids=["one_rank", "one_element", "one_element_last", "two_elements", "uneven", "empty_ranks", "many", "huge"],
)
def test_gather_counts(operator, counts):
    check_gather(operator, counts)


@each_gather_with_counts
@each_dtype("count_dtype", COUNT_TYPES)
def test_gather_takes_counts_of_any_dtype(operator, count_dtype):
    check_gather(operator, torch.tensor([127, 0, 127, 3], dtype=count_dtype))


@each_gather
@pytest.mark.parametrize(
    "running_dtypes",
    [(None, None), (torch.float32, None), (None, torch.float32), *((dtype, dtype) for dtype in FLOAT_TYPES[1:])],
    ids=str,
)
def test_gather_running_statistics_are_optional_and_of_any_dtype(operator, running_dtypes):
    check_gather(operator, [4, 4], running_dtypes=running_dtypes)


@each_gather
@each_layout
def test_gather_layouts(operator, layout):
    check_gather(operator, torch.tensor([4, 9, 4, 9, 4, 9]).npu()[::2], layout=layout)


def test_gather_with_means_far_larger_than_the_spread():
    check_gather(torch.batch_norm_gather_stats_with_counts, [30, 11, 50], centre=1e4)


@each_memory_format
@pytest.mark.parametrize("batches", [[6], [1, 4, 2], [0, 3, 0, 5]], ids=str)
@pytest.mark.parametrize(
    ("local_statistics", "gather"),
    [
        (torch.batch_norm_stats, torch.batch_norm_gather_stats_with_counts),
        (torch_npu.batch_norm_reduce, torch_npu.batch_norm_gather_stats_update),
    ],
    ids=["moments", "sums"],
)
def test_uneven_shards_equal_batch_norm_over_the_whole_batch(local_statistics, gather, batches, layout):
    shape = (sum(batches), 5, 6, 7)
    x, dy = normal(shape, torch.float64, mean=1, std=3).requires_grad_(), normal(shape, torch.float64)
    weight, bias = (normal(5, torch.float64).requires_grad_() for _ in range(2))
    running = [uniform(5, 1, 2, torch.float64) for _ in range(2)]
    our_running = [tensor.npu() for tensor in running]
    y = F.batch_norm(x, *running, weight, bias, training=True, momentum=MOMENTUM, eps=EPS)
    expected = [y, *torch.autograd.grad(y, (x, weight, bias), dy), *running]

    weight, bias = weight.detach().npu(), bias.detach().npu()
    xs, dys = (arrange(tensor.detach(), layout).split(batches) for tensor in (x, dy))
    shards = list(zip(dys, xs, strict=True))
    counts = torch.tensor([elements_per_channel(shard) for shard in xs]).npu()
    gathered = map(torch.stack, zip(*(local_statistics(shard, EPS) for shard in xs), strict=True))
    statistics = gather(xs[0], *gathered, *our_running, MOMENTUM, EPS, counts)
    ys = [torch.batch_norm_elemt(shard, weight, bias, *statistics, EPS) for shard in xs]
    partial = [torch.batch_norm_backward_reduce(*shard, *statistics, weight, True, True, True) for shard in shards]
    sum_dy, sum_dy_xmu, dweight, dbias = map(sum, zip(*partial, strict=True))
    dxs = [torch.batch_norm_backward_elemt(*shard, *statistics, weight, sum_dy, sum_dy_xmu, counts) for shard in shards]

    actual = [torch.cat(ys), torch.cat(dxs), dweight, dbias, *our_running]
    torch.testing.assert_close(map_tensors(wide, actual), map_tensors(wide, expected), rtol=1e-12, atol=1e-12)


def valid_arguments(name):
    x, vector, table, counts = torch.ones(2, 3, 4), torch.ones(3), torch.ones(2, 3), torch.tensor([8, 8])
    statistics = {"mean": vector, "invstd": vector}
    backward = {"dy": x, "x": x, **statistics, "weight": vector}
    gather = {"x": x, "means": table, "invstds": table, "running_mean": vector, "running_var": vector}
    gather |= {"momentum": MOMENTUM, "eps": EPS}
    return {
        "batch_norm_stats": {"x": x, "eps": EPS},
        "batch_norm_reduce": {"x": x, "eps": EPS},
        "batch_norm_elemt": {"x": x, "weight": vector, "bias": vector, **statistics, "eps": EPS},
        "batch_norm_gather_stats": gather | {"count": 8},
        "batch_norm_gather_stats_with_counts": gather | {"counts": counts},
        "batch_norm_gather_stats_update": gather | {"counts": counts},
        "batch_norm_backward_reduce": backward | {"input_g": True, "weight_g": True, "bias_g": True},
        "batch_norm_backward_elemt": backward | {"sum_dy": vector, "sum_dy_xmu": vector, "world_counts": counts},
    }[name]


FAMILY = {
    **{
        f"batch_norm_{name}": getattr(torch, f"batch_norm_{name}")
        for name in ("stats", "elemt", "gather_stats", "gather_stats_with_counts", "backward_reduce", "backward_elemt")
    },
    "batch_norm_reduce": torch_npu.batch_norm_reduce,
    "batch_norm_gather_stats_update": torch_npu.batch_norm_gather_stats_update,
}
BAD_VECTORS = {"short": torch.ones(2), "long": torch.ones(4), "integer": torch.ones(3, dtype=torch.int32)}
BAD_TABLES = {
    "narrow": torch.ones(2, 2),
    "extra_rank": torch.ones(3, 3),
    "integer": torch.ones(2, 3, dtype=torch.int32),
}
BAD_COUNTS = {
    "zero": torch.tensor([0, 0]),
    "negative": torch.tensor([9, -1]),
    "nan": torch.tensor([8, math.nan]),
    "none": torch.ones(0),
}
BAD_VALUES = {
    "x": {"rank_0": torch.tensor(1.0), "rank_1": torch.ones(3), "integer": torch.ones(2, 3, 4, dtype=torch.int32)},
    "dy": {"shape": torch.ones(2, 3, 5), "broadcast": torch.ones(1, 3, 4), "integer": torch.ones(2, 3, 4).int()},
    **dict.fromkeys(
        ("mean", "invstd", "weight", "bias", "running_mean", "running_var", "sum_dy", "sum_dy_xmu"), BAD_VECTORS
    ),
    **dict.fromkeys(("means", "invstds"), BAD_TABLES),
    "count": {"zero": 0, "negative": -1},
    "counts": BAD_COUNTS | {"short": torch.tensor([8]), "long": torch.tensor([8, 8, 8])},
    "world_counts": BAD_COUNTS,
}


@pytest.mark.parametrize(
    ("name", "argument", "case"),
    [(name, arg, case) for name in FAMILY for arg in valid_arguments(name) for case in BAD_VALUES.get(arg, ())],
)
def test_rejects(name, argument, case):
    arguments = valid_arguments(name) | {argument: BAD_VALUES[argument][case]}
    with rejected_by(name):
        FAMILY[name](*to_device(list(arguments.values())))


def test_rejected_gather_leaves_the_running_statistics_alone():
    name = "batch_norm_gather_stats_with_counts"
    arguments = valid_arguments(name) | {"running_mean": torch.full((3,), 5.0), "counts": torch.tensor([9, -1])}
    arguments = {key: to_device(value) for key, value in arguments.items()}
    with rejected_by(name):
        FAMILY[name](*arguments.values())
    assert (arguments["running_mean"].tolist(), arguments["running_var"].tolist()) == ([5, 5, 5], [1, 1, 1])


@pytest.mark.parametrize("name", FAMILY)
def test_backward_through_the_family_raises(name):
    arguments = valid_arguments(name)
    arguments |= {key: leaf(arguments[key]) for key in ("x", "means") if key in arguments}
    results = FAMILY[name](*to_device(list(arguments.values())))
    result = results[0] if isinstance(results, tuple) else results
    with rejected_by(name):
        result.sum().backward()
