import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from op_checks import (
    AWKWARD_SIZES,
    FLOAT_TYPES,
    HALF_TYPES,
    LAYOUTS,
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

# Input shape and output size.
RESIZES = {
    "1d_double": ((2, 3, 37), (74,)),
    "1d_same": ((2, 3, 19), (19,)),
    "1d_few_taps": ((2, 3, 37), (100,)),
    "1d_many_taps": ((2, 3, 19), (700,)),
    "1d_from_one": ((2, 3, 1), (67,)),
    "1d_down": ((2, 3, 100), (37,)),
    "1d_to_one": ((2, 3, 33), (1,)),
    "2d_double": ((2, 3, 5, 35), (10, 70)),
    "2d_double_width_only": ((2, 3, 5, 35), (13, 70)),
    "2d_double_height_only": ((2, 3, 5, 35), (10, 51)),
    "2d_few_taps": ((2, 3, 7, 21), (17, 55)),
    "2d_many_taps": ((1, 3, 3, 18), (40, 333)),
    "2d_narrow": ((3, 17, 9, 2), (20, 3)),
    "2d_narrow_double": ((3, 17, 2, 2), (4, 4)),
    "2d_one_column": ((2, 5, 40, 1), (90, 1)),
    "2d_down": ((2, 3, 23, 70), (5, 33)),
    "2d_up_and_down": ((2, 3, 20, 17), (7, 40)),
    "3d_double": ((2, 2, 3, 4, 17), (6, 8, 34)),
    "3d_few_taps": ((2, 2, 3, 4, 17), (5, 9, 40)),
    "3d_many_taps": ((1, 2, 2, 2, 3), (13, 21, 50)),
    "3d_narrow": ((2, 9, 3, 2, 2), (7, 5, 3)),
    "3d_up_and_down": ((2, 2, 9, 4, 33), (4, 11, 9)),
}
LARGE_RESIZES = {
    "1d_one_row": ((1, 1, 70_001), (163_000,)),
    "2d_double": ((3, 7, 45, 67), (90, 134)),
    "2d_one_plane": ((1, 1, 301, 203), (457, 411)),
    "2d_narrow": ((50, 101, 3, 2), (7, 5)),
    "3d_many_taps": ((2, 5, 3, 4, 9), (17, 19, 101)),
}
ONE_PER_RANK = {name: RESIZES[name] for name in ("1d_few_taps", "2d_few_taps", "3d_up_and_down")}

each_rank = pytest.mark.parametrize("rank", [1, 2, 3])


def each_resize(resizes):
    return pytest.mark.parametrize(("shape", "size"), resizes.values(), ids=resizes)


def forward_op(rank):
    return getattr(torch.ops.aten, f"_upsample_nearest_exact{rank}d")


def backward_op(rank):
    return getattr(torch.ops.aten, f"_upsample_nearest_exact{rank}d_backward")


def interpolate(x, *args, **kwargs):
    return F.interpolate(x, *args, mode="nearest-exact", **kwargs)


def source_indices(inputs, outputs, scale=None):
    """ATen's nearest_exact_idx: an fp32 step, an fp64 product, and a rounding to fp32 before the floor."""
    step = np.float32(1 / scale) if scale else np.float32(inputs) / np.float32(outputs)
    positions = ((np.arange(outputs) + 0.5) * float(step)).astype(np.float32)
    return torch.from_numpy(np.minimum(positions.astype(np.int64), inputs - 1))


def reference(x, size, scales):
    for dim, (outputs, scale) in enumerate(zip(size, scales, strict=True), start=2):
        x = x.index_select(dim, source_indices(x.shape[dim], outputs, scale))
    return x


def reference_adjoint(dy, shape, scales):
    for dim, scale in enumerate(scales, start=2):
        sums = dy.new_zeros((*dy.shape[:dim], shape[dim], *dy.shape[dim + 1 :]))
        dy = sums.index_add_(dim, source_indices(shape[dim], dy.shape[dim], scale), dy)
    return dy


def assert_adjoint(dx, dy, shape, scales):
    exact, magnitude = (reference_adjoint(terms, shape, scales) for terms in (wide(dy), wide(dy).abs()))
    assert_rounded(dx, exact, dy.dtype, magnitude=magnitude)


def check(x, dy, scales=None):
    size = dy.shape[2:]
    scales = scales or [None] * len(size)
    assert_identical(run(forward_op(len(size)), x, list(size), *scales), reference(x.cpu(), size, scales))
    assert_adjoint(run(backward_op(len(size)), dy, list(size), list(x.shape), *scales), dy, x.shape, scales)


def operands(shape, size, dtype=torch.float32):
    return normal(shape, dtype), normal((*shape[:2], *size), dtype)


@each_dtype()
@each_resize(RESIZES)
def test_forward_and_backward(shape, size, dtype):
    check(*operands(shape, size, dtype))


@each_dtype(dtypes=[torch.float32, *HALF_TYPES, torch.uint8])
@each_resize(RESIZES)
def test_forward_equals_stock_cpu(shape, size, dtype):
    x = torch.randint(256, shape).to(dtype)
    assert_identical(run(interpolate, x, size), interpolate(x, size))


@each_dtype()
@pytest.mark.parametrize("factor", [0.6, 2, 2.4, 11.3])
def test_widths_around_vector_widths(factor, dtype):
    for width in AWKWARD_SIZES:
        check(*operands((1, 2, 2, width), (4, math.ceil(width * factor)), dtype))


@each_dtype(dtypes=[torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("shape", "size"), [((3, 72), (6, 144)), ((2, 5, 8), (3, 4, 16)), ((3, 29), (5, 136))])
def test_rows_of_whole_packs(shape, size, dtype):
    x, dy = operands((2, 3, *shape), size, dtype)
    check(x, dy)
    check(arrange(x, "offset"), arrange(dy, "offset"))


@pytest.mark.parametrize("inputs", [*range(1, 21), 26, 33, 50, 64])
def test_index_rule_over_size_pairs(inputs):
    x = torch.arange(float(inputs)).view(1, 1, -1).npu()
    for outputs in range(1, 100):
        indices = source_indices(inputs, outputs)
        assert forward_op(1)(x, [outputs]).flatten().tolist() == indices.tolist(), outputs
        dy = torch.arange(1.0, outputs + 1)
        dx = backward_op(1)(dy.view(1, 1, -1).npu(), [outputs], x.shape)
        assert dx.flatten().tolist() == torch.bincount(indices, dy, inputs).tolist(), outputs


@each_dtype(dtypes=[torch.float32, torch.float64])
@pytest.mark.parametrize(("inputs", "outputs"), [(2, 41), (2, 61), (2, 141), (4, 166), (6, 165)])
def test_ties_fall_the_same_way_in_every_rank_and_axis(inputs, outputs, dtype):
    # Stock CPU is no oracle here: on these pairs its forward kernels disagree with nearest_exact_idx and each other.
    for rank in (1, 2, 3):
        for axis in range(rank):
            shape, size = [3] * rank, [4] * rank
            shape[axis], size[axis] = inputs, outputs
            check(*operands((1, 2, *shape), size, dtype))


@each_rank
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("factor", [0.3, 0.5, 0.75, 1.0, 1.05, 1.5, 1.7, 2.0, 2.05, 3.3])
def test_scale_factor(factor, recompute, rank):
    # 1.05 and 2.05 give the sizes of a copy and of a doubling, but not their indices.
    x = normal((1, 2, *(7, 11, 19)[-rank:]))
    options = {"scale_factor": factor, "recompute_scale_factor": recompute}
    on_device = leaf(x)
    y = interpolate(on_device, **options)
    assert_identical(y, interpolate(x, **options))
    dy = normal(y.shape)
    y.backward(dy.npu())
    assert_adjoint(on_device.grad, dy, x.shape, [None if recompute else factor] * rank)


@pytest.mark.parametrize("scales", [(1.5, 2.5, 0.7), (None, 4.0, None), (0.01, 100.0, 1.0)], ids=str)
def test_scales_override_the_ratio_of_sizes(scales):
    check(*operands((1, 2, 4, 6, 18), (8, 12, 36)), scales)


@each_dtype(dtypes=[torch.float32, torch.bfloat16])
@each_resize(LARGE_RESIZES)
def test_results_do_not_depend_on_the_thread_count(shape, size, dtype):
    x, dy = operands(shape, size, dtype)
    with threads(3):
        check(x, dy)
    results = []
    for count in (1, 2, 2, 5):
        with threads(count):
            results.append(run(backward_op(len(size)), dy, size, shape))
    for result in results[1:]:
        assert_identical(result, results[0])


@each_dtype(dtypes=HALF_TYPES)
@pytest.mark.parametrize("size", [(4096,), (64, 64), (16, 16, 16)], ids=str)
def test_backward_accumulates_in_fp32(size, dtype):
    # A running sum of ones stalls at 2048 in fp16 and at 256 in bf16.
    shape = (1, 3, *[1] * len(size))
    dx = run(backward_op(len(size)), torch.ones(1, 3, *size, dtype=dtype), size, shape)
    assert_identical(dx, torch.full(shape, 4096, dtype=dtype))


@each_dtype(dtypes=[torch.float32, torch.float16])
@each_resize(RESIZES)
def test_non_finite_values_do_not_spread(shape, size, dtype):
    x, dy = operands(shape, size, dtype)
    for tensor in (x, dy):
        flat = tensor.view(-1)
        flat[0], flat[len(flat) // 2], flat[-1] = math.inf, math.nan, -math.inf
    check(x, dy)


@each_dtype(dtypes=[torch.float32, torch.float16])
@each_layout
@each_resize(ONE_PER_RANK)
def test_layouts(shape, size, layout, dtype):
    check(*(arrange(tensor, layout) for tensor in operands(shape, size, dtype)))


@pytest.mark.parametrize(("rank", "memory_format"), [(2, torch.channels_last), (3, torch.channels_last_3d)], ids=str)
def test_channels_last_is_kept(rank, memory_format):
    y = interpolate(arrange(normal((2, 5, *[3] * rank)), "channels_last"), scale_factor=2)
    assert y.is_contiguous(memory_format=memory_format)


@each_rank
def test_empty_batch(rank):
    check(*operands((0, 3, *[4] * rank), [6] * rank))


@pytest.mark.parametrize("seed", range(30))
def test_random_sizes_and_layouts(seed):
    rng = random.Random(seed)
    rank = rng.randint(1, 3)
    inputs, size = ([rng.randint(1, (300, 45, 14)[rank - 1]) for _ in range(rank)] for _ in range(2))
    tensors = operands((rng.randint(1, 3), rng.randint(1, 18), *inputs), size, rng.choice(FLOAT_TYPES))
    check(*(arrange(tensor, rng.choice(["contiguous", *LAYOUTS])) for tensor in tensors))


@each_rank
def test_derivatives_match_finite_differences(rank):
    def resize(x):
        return interpolate(x, (3, 1, 5)[-rank:])

    x = leaf(normal((1, 1, *(2, 2, 3)[-rank:]), torch.float64))
    assert torch.autograd.gradcheck(resize, x)
    assert torch.autograd.gradgradcheck(resize, x)


@each_resize(ONE_PER_RANK)
def test_out_variants(shape, size):
    x, dy = (tensor.npu() for tensor in operands(shape, size))
    forward, backward = forward_op(len(size)), backward_op(len(size))
    assert_writes_out(lambda out: forward.out(x, size, out=out), forward(x, size))
    assert_writes_out(lambda out: backward.grad_input(dy, size, shape, grad_input=out), backward(dy, size, shape))


BAD_FORWARD_CALLS = {
    "rank_too_low": lambda rank: (torch.ones([2] * (rank + 1)), [4] * rank),
    "rank_too_high": lambda rank: (torch.ones([2] * (rank + 3)), [4] * rank),
    "too_many_sizes": lambda rank: (torch.ones([2] * (rank + 2)), [4] * (rank + 1)),
    "zero_size": lambda rank: (torch.ones([2] * (rank + 2)), [0] * rank),
    "negative_size": lambda rank: (torch.ones([2] * (rank + 2)), [-1] * rank),
    "no_source_pixels": lambda rank: (torch.ones([2] * (rank + 1) + [0]), [4] * rank),
    "complex": lambda rank: (torch.ones([2] * (rank + 2), dtype=torch.complex64), [4] * rank),
}
BAD_BACKWARD_CALLS = {
    "gradient_rank": lambda rank: (torch.ones([4] * (rank + 1)), [4] * rank, [4] * (rank + 2)),
    "gradient_size": lambda rank: (torch.ones([4] * (rank + 2)), [5] * rank, [4] * (rank + 2)),
    "batch": lambda rank: (torch.ones([4] * (rank + 2)), [4] * rank, [5] + [4] * (rank + 1)),
    "channels": lambda rank: (torch.ones([4] * (rank + 2)), [4] * rank, [4, 5] + [4] * rank),
    "short_input_size": lambda rank: (torch.ones([4] * (rank + 2)), [4] * rank, [4] * (rank + 1)),
    "zero_input_size": lambda rank: (torch.ones([4] * (rank + 2)), [4] * rank, [4, 4] + [0] * rank),
    "negative_input_size": lambda rank: (torch.ones([4] * (rank + 2)), [4] * rank, [4, 4] + [-1] * rank),
    "integer": lambda rank: (torch.ones([4] * (rank + 2), dtype=torch.int32), [4] * rank, [4] * (rank + 2)),
}


@each_rank
@pytest.mark.parametrize("case", BAD_FORWARD_CALLS)
def test_forward_rejects(case, rank):
    with rejected_by(f"upsample_nearest_exact{rank}d"):
        run(forward_op(rank).default, *BAD_FORWARD_CALLS[case](rank))


@each_rank
@pytest.mark.parametrize("case", BAD_BACKWARD_CALLS)
def test_backward_rejects(case, rank):
    with rejected_by(f"upsample_nearest_exact{rank}d_backward"):
        run(backward_op(rank).default, *BAD_BACKWARD_CALLS[case](rank))
