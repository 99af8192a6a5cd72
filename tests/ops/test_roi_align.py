import math
import random
import time

import numpy as np
import pytest
import torch
from op_checks import (
    FLOAT_TYPES,
    LAYOUTS,
    arrange,
    assert_identical,
    assert_rounded,
    each_dtype,
    each_layout,
    each_shape,
    leaf,
    normal,
    rejected_by,
    run,
    threads,
    to_device,
    wide,
)
from roi_cases import BOXES, FEATURE_SHAPE, SCALE, all_boxes, random_boxes

import torch_npu
from torch_npu.contrib.module import ROIAlign

each_mode = pytest.mark.parametrize("mode", [0, 1, 2, 3])


def axis_weights(low, high, size, bins, scale, samples, mode):
    """The [bins, size] matrix that averages linear samples along one axis of a box."""
    shift = 0.5 if mode >= 2 else 0
    start = low * scale - shift
    extent = (high + (mode == 1)) * scale - shift - start
    step = (extent if mode == 2 else max(extent, 1)) / bins
    samples = samples or math.ceil(step)
    if samples < 1:
        return torch.zeros(bins, size, dtype=torch.float64)
    positions = start + step * (np.arange(bins)[:, None, None] + (np.arange(samples)[:, None] + 0.5) / samples)
    hats = np.maximum(1 - abs(positions.clip(0, size - 1) - np.arange(size)), 0)
    return torch.from_numpy((hats * ((positions >= -1) & (positions <= size))).mean(1))


def reference(x, rois, scale, pooled, samples, mode):
    def pool(image, x1, y1, x2, y2):
        rows = axis_weights(y1, y2, x.shape[2], pooled[0], scale, samples, mode)
        columns = axis_weights(x1, x2, x.shape[3], pooled[1], scale, samples, mode)
        return rows @ x[int(image)] @ columns.T

    return torch.stack([pool(*box) for box in rois.tolist()])


def forward(x, rois, scale=SCALE, pooled=(3, 5), samples=2, mode=0):
    return torch_npu.npu_roi_align(x, rois, scale, *pooled, samples, mode)


def backward(dy, rois, shape, scale=SCALE, pooled=(3, 5), samples=2, mode=0):
    return torch_npu.npu_roi_alignbk(dy, rois, list(shape), pooled[1], pooled[0], scale, samples, mode)


def assert_pooled(y, dx, x, dy, rois, *settings, dtype=None):
    exact_x = wide(x).requires_grad_()
    exact_y = reference(exact_x, rois, *settings)
    (exact_dx,) = torch.autograd.grad(exact_y, exact_x, wide(dy), retain_graph=True)
    (dx_terms,) = torch.autograd.grad(exact_y, exact_x, wide(dy).abs())
    # A sample's position is rounded at the scale of the image, and that error moves weight between neighbours. So the
    # bound grows with the image's side, and follows the largest value rather than the local one.
    ulps = 4 + 2 * max(x.shape[2:])
    assert_rounded(y, exact_y.detach(), dtype or x.dtype, magnitude=wide(x).abs().max(), ulps=ulps)
    assert_rounded(dx, exact_dx, x.dtype, magnitude=dx_terms.max(), ulps=ulps)


def check(x, rois, scale=SCALE, pooled=(3, 5), samples=2, mode=0, dy_layout="contiguous"):
    settings = (scale, pooled, samples, mode)
    dy = arrange(normal((len(rois), x.shape[1], *pooled), x.dtype), dy_layout)
    assert_pooled(run(forward, x, rois, *settings), run(backward, dy, rois, x.shape, *settings), x, dy, rois, *settings)


@pytest.mark.parametrize(
    ("mode", "first_output", "first_gradient"),
    [(0, 4.5, 0.25), (1, 4.7917, 0.2397), (2, 2.75, 0.5625), (3, 2.75, 0.5625)],
)
def test_figures_known_from_ascend(mode, first_output, first_gradient):
    x, rois = torch.arange(1.0, 37).view(1, 1, 6, 6), torch.tensor([[0.0, -2, -2, 22, 22]])
    y = run(forward, x, rois, 0.25, (3, 3), 2, mode)
    dx = run(backward, torch.ones_like(y), rois, x.shape, 0.25, (3, 3), 2, mode)
    assert (y[0, 0, 0, 0].item(), dx[0, 0, 0, 0].item()) == pytest.approx((first_output, first_gradient), abs=5e-5)


@each_mode
@pytest.mark.parametrize("samples", [0, 3])
@pytest.mark.parametrize("box", BOXES)
def test_each_kind_of_box(box, samples, mode):
    check(normal(FEATURE_SHAPE), torch.tensor([BOXES[box]]), samples=samples, mode=mode)


@each_dtype()
@each_mode
@pytest.mark.parametrize("samples", [0, 1, 2])
def test_overlapping_boxes(samples, mode, dtype):
    check(normal(FEATURE_SHAPE, dtype), all_boxes(), samples=samples, mode=mode)


@pytest.mark.parametrize("pooled", [(1, 1), (1, 6), (6, 1), (7, 7), (17, 33)], ids=str)
@pytest.mark.parametrize("samples", [0, 2])
def test_pooled_sizes(pooled, samples):
    check(normal(FEATURE_SHAPE), all_boxes(), pooled=pooled, samples=samples, mode=2)


@each_dtype()
@pytest.mark.parametrize("channels", [1, 4, 7, 8, 9, 15, 16, 17, 33, 65])
def test_channels_around_vector_widths(channels, dtype):
    check(normal((2, channels, 11, 14), dtype), all_boxes()[:4], mode=3)


@each_shape([(2, 3, 1, 1), (2, 3, 1, 19), (2, 3, 19, 1), (2, 3, 2, 2)])
def test_thin_images(shape):
    check(normal(shape), random_boxes(6, shape), mode=2)


@pytest.mark.parametrize("scale", [0.0625, 0.3, 1.0, 2.0])
@each_mode
def test_spatial_scales(scale, mode):
    check(normal(FEATURE_SHAPE), random_boxes(6, FEATURE_SHAPE, scale), scale, mode=mode)


@pytest.mark.parametrize(
    ("position", "expected"), [(-1.125, 0), (-1, 1), (-0.5, 1), (0.25, 1.25), (3, 8), (3.5, 8), (4, 8), (4.125, 0)]
)
def test_samples_count_up_to_one_pixel_outside(position, expected):
    line, low, high = torch.tensor([1.0, 2, 4, 8]), position - 0.5, position + 0.5
    along_x = run(forward, line.view(1, 1, 1, 4), torch.tensor([[0, low, 0, high, 1]]), 1.0, (1, 1), 1)
    along_y = run(forward, line.view(1, 1, 4, 1), torch.tensor([[0, 0, low, 1, high]]), 1.0, (1, 1), 1)
    assert (along_x.item(), along_y.item()) == (expected, expected)


@each_dtype()
@each_dtype("rois_dtype")
def test_rois_of_any_floating_dtype(dtype, rois_dtype):
    # Power-of-two bins keep every sample's position exact, however coarsely the coordinates were rounded.
    check(normal(FEATURE_SHAPE, dtype), all_boxes(rois_dtype), pooled=(2, 4), mode=1)


@each_dtype(dtypes=[torch.float32, torch.float16])
@each_layout
def test_layouts(layout, dtype):
    rois = all_boxes() if layout == "expanded" else arrange(all_boxes(), layout)
    check(arrange(normal((2, 19, 11, 14), dtype), layout), rois, dy_layout=layout)


@each_dtype(dtypes=[torch.float32, torch.bfloat16])
@each_shape([(3, 37, 40, 45), (1, 3, 40, 45)])
def test_work_split_between_threads(shape, dtype):
    with threads(3):
        check(normal(shape, dtype), random_boxes(70, shape), pooled=(7, 7), samples=0, mode=3)


@pytest.mark.parametrize("seed", range(20))
def test_random_boxes_and_layouts(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = (rng.randint(1, 3), rng.randint(1, 35), rng.randint(1, 20), rng.randint(1, 20))
    x = arrange(normal(shape, rng.choice(FLOAT_TYPES)), rng.choice(LAYOUTS))
    pooled = (rng.randint(1, 8), rng.randint(1, 8))
    check(x, random_boxes(rng.randint(1, 8), shape), SCALE, pooled, rng.randint(0, 4), rng.randint(0, 3))


def test_images_without_a_box_get_a_zero_gradient():
    rois, shape = all_boxes(), (4, 3, 11, 14)
    rois[:, 0] = 2
    check(normal(shape), rois)
    assert not run(backward, normal((len(rois), 3, 3, 5)), rois, shape)[[0, 1, 3]].any()


@each_dtype()
@pytest.mark.parametrize(("shape", "boxes"), [(FEATURE_SHAPE, 0), ((0, 3, 11, 14), 0), ((2, 0, 11, 14), 2)], ids=str)
def test_empty_tensors(shape, boxes, dtype):
    rois = all_boxes()[:boxes]
    y = run(forward, normal(shape, dtype), rois)
    assert_identical(y, torch.empty(boxes, shape[1], 3, 5, dtype=dtype))
    assert_identical(run(backward, y, rois, shape), torch.zeros(shape, dtype=dtype))


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_non_finite_values_reach_only_what_samples_them(value):
    rois, settings = all_boxes()[:1], (SCALE, (3, 5), 2, 0)
    marked = torch.zeros(FEATURE_SHAPE, dtype=torch.float64)
    marked[0, 1, 4, 5] = 1
    reached = reference(marked.requires_grad_(), rois, *settings)
    y = run(forward, normal(FEATURE_SHAPE).masked_fill(marked > 0, value), rois, *settings)
    assert reached.any()
    assert_identical(~y.isfinite(), reached > 0)

    dy = normal(y.shape)
    dy[0, 1, 1, 2] = value
    reached[0, 1, 1, 2].backward()
    assert_identical(~run(backward, dy, rois, FEATURE_SHAPE, *settings).isfinite(), marked.grad > 0)


@each_mode
@pytest.mark.parametrize("samples", [0, 2])
@pytest.mark.parametrize("huge", [1e9, 1e30, 3e38])
def test_huge_coordinates_return_promptly(huge, samples, mode):
    corners = [[0, 0, huge, huge], [-huge, -huge, huge, huge], [huge, huge, -huge, -huge], [huge] * 4, [-huge, 2, 5, 9]]
    rois = torch.tensor([[0, *box] for box in corners])
    started = time.monotonic()
    y = run(forward, normal(FEATURE_SHAPE), rois, SCALE, (3, 5), samples, mode)
    dx = run(backward, torch.ones_like(y), rois, FEATURE_SHAPE, SCALE, (3, 5), samples, mode)
    assert time.monotonic() - started < 10
    assert y.isfinite().all()
    assert dx.isfinite().all()


def test_adaptive_sampling_of_a_box_much_larger_than_the_image():
    check(normal(FEATURE_SHAPE), torch.tensor([[0.0, -2047, -1023, 2049, 1025]]), pooled=(2, 4), samples=0)


def test_largest_sample_count():
    check(normal(FEATURE_SHAPE), all_boxes()[:1], pooled=(1, 2), samples=65536)


def test_backward_defaults_to_mode_1():
    dy, rois = normal((len(BOXES), 3, 3, 5)), all_boxes()
    expected = run(backward, dy, rois, FEATURE_SHAPE, SCALE, (3, 5), 2, 1)
    assert_identical(run(torch_npu.npu_roi_alignbk, dy, rois, FEATURE_SHAPE, 5, 3, SCALE, 2), expected)
    assert_identical(run(torch_npu.npu_roi_alignbk, dy, rois, FEATURE_SHAPE, 5, 3, SCALE, 2, None), expected)


@each_dtype()
@each_mode
def test_autograd(mode, dtype):
    x, rois, settings = leaf(normal(FEATURE_SHAPE, dtype)), leaf(all_boxes()), (SCALE, (3, 5), 0, mode)
    y = forward(x, rois, *settings)
    dy = normal(y.shape, dtype)
    y.backward(dy.npu())
    assert_pooled(y, x.grad, x, dy, rois, *settings)
    assert rois.grad is None


@each_mode
def test_gradient_matches_finite_differences(mode):
    rois = all_boxes()[:3].npu()
    x = leaf(normal((2, 1, 3, 4), torch.float64))
    assert torch.autograd.gradcheck(lambda x: forward(x, rois, 0.125, (2, 3), 2, mode), x)


@each_dtype(dtypes=[torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("options", "mode"), [({}, 3), ({"aligned": True}, 3), ({"aligned": False}, 0)], ids=str)
@pytest.mark.parametrize(("output_size", "pooled"), [(4, (4, 4)), ((3, 5), (3, 5)), ([5, 2], (5, 2))], ids=str)
def test_module(output_size, pooled, options, mode, dtype):
    x, rois = leaf(normal(FEATURE_SHAPE, dtype)), leaf(all_boxes())
    y = ROIAlign(output_size, SCALE, 2, **options)(x, rois)
    dy = normal(y.shape)
    y.backward(dy.npu())
    assert_pooled(y, x.grad, x, dy, rois, SCALE, pooled, 2, mode, dtype=torch.float32)
    assert rois.grad is None


@each_shape([(5,), (2, 4), (2, 6), (1, 2, 5)])
def test_module_rejects_misshapen_rois(shape):
    with pytest.raises(ValueError, match="rois"):
        ROIAlign(2, SCALE, 2)(normal(FEATURE_SHAPE).npu(), torch.zeros(shape).npu())


def second_box(*row):
    return {"rois": torch.tensor([BOXES["inside"], row])}


BAD_SETTINGS = {
    "batch_index_too_large": second_box(2, 1, 1, 5, 5),
    "batch_index_negative": second_box(-1, 1, 1, 5, 5),
    "batch_index_huge": second_box(1e30, 1, 1, 5, 5),
    "batch_index_nan": second_box(math.nan, 1, 1, 5, 5),
    "x1_nan": second_box(0, math.nan, 1, 5, 5),
    "y1_infinite": second_box(0, 1, -math.inf, 5, 5),
    "x2_infinite": second_box(0, 1, 1, math.inf, 5),
    "y2_nan": second_box(0, 1, 1, 5, math.nan),
    "rois_rank_1": {"rois": torch.zeros(5)},
    "rois_rank_3": {"rois": torch.zeros(2, 5, 1)},
    "rois_four_columns": {"rois": torch.zeros(2, 4)},
    "rois_integer": {"rois": torch.zeros(2, 5, dtype=torch.int32)},
    "scale_nan": {"scale": math.nan},
    "scale_infinite": {"scale": math.inf},
    "mode_negative": {"mode": -1},
    "mode_too_large": {"mode": 4},
    "height_zero": {"pooled": (0, 5)},
    "width_negative": {"pooled": (3, -1)},
    "pooled_absurd": {"pooled": (2**40, 2**40)},
    "samples_negative": {"samples": -1},
    "samples_too_many": {"samples": 65537},
}
BAD_FORWARD_CALLS = BAD_SETTINGS | {
    "too_many_samples_in_all": {"pooled": (2**12, 1), "samples": 2**16},
    "features_rank_3": {"x": torch.ones(3, 11, 14)},
    "features_rank_5": {"x": torch.ones(2, 3, 11, 14, 1)},
    "features_integer": {"x": torch.ones(FEATURE_SHAPE, dtype=torch.int32)},
    "no_images": {"x": torch.ones(0, 3, 11, 14)},
}
BAD_BACKWARD_CALLS = BAD_SETTINGS | {
    "gradient_rank": {"dy": torch.ones(2, 3, 15)},
    "gradient_boxes": {"dy": torch.ones(3, 3, 3, 5)},
    "gradient_channels": {"dy": torch.ones(2, 4, 3, 5)},
    "gradient_integer": {"dy": torch.ones(2, 3, 3, 5, dtype=torch.int32)},
    "height_in_the_width_slot": {"pooled": (5, 3)},
    "shape_rank": {"shape": (2, 3, 11)},
    "shape_negative": {"shape": (2, 3, -11, 14)},
    "shape_absurd": {"shape": (2, 3, 2**40, 2**40)},
}


def call_with(function, arguments):
    return function(**{name: to_device(value) for name, value in arguments.items()})


@pytest.mark.parametrize("case", BAD_FORWARD_CALLS)
def test_forward_rejects(case):
    valid = {"x": torch.ones(FEATURE_SHAPE), "rois": all_boxes()[:2]}
    with rejected_by("npu_roi_align"):
        call_with(forward, valid | BAD_FORWARD_CALLS[case])


@pytest.mark.parametrize("case", BAD_BACKWARD_CALLS)
def test_backward_rejects(case):
    valid = {"dy": torch.ones(2, 3, 3, 5), "rois": all_boxes()[:2], "shape": FEATURE_SHAPE}
    with rejected_by("npu_roi_alignbk"):
        call_with(backward, valid | BAD_BACKWARD_CALLS[case])
