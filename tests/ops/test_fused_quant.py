"""Quantisation fused with the norm or the activation before it."""

import math
import random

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
    threads,
    uniform,
)
from quant_cases import INT4, RANGES, assert_quantized, call, each_width, integers, spaced

import torch_npu
from torch_npu import npu_add_rms_norm_dynamic_quant, npu_add_rms_norm_quant, npu_dequant_swiglu_quant

LENGTHS = [1, 7, 8, 17, 33, 130]
# A dozen operations lead to each result.
ULPS = 8


def normalized(x1, x2, gamma, beta=None, epsilon=1e-6, rank=1):
    """The norm, and the sum of the sizes of its terms."""
    x = x1.cpu().double() + x2.cpu().double()
    y = x / (x.square().mean(tuple(range(-rank, 0)), keepdim=True) + epsilon).sqrt() * gamma
    return (y, y.abs()) if beta is None else (y + beta, y.abs() + beta.abs())


def check_symmetric(y, scale, values, magnitude, width=torch.int8, dtype=torch.float32):
    high = RANGES[width][1]
    step, largest = values.abs().amax(-1) / high, magnitude.amax(-1) / high
    assert_rounded(scale, step, accumulation_type(dtype), magnitude=largest, ulps=ULPS)
    assert_quantized(y, values / step[..., None], width, magnitude=2 * high * (largest / step)[..., None], ulps=ULPS)


@each_dtype()
@pytest.mark.parametrize("div_mode", [True, False])
def test_add_rms_norm_quant(dtype, div_mode):
    for n in LENGTHS:
        x1, x2, gamma, beta = normal((3, n), dtype), normal((3, n), dtype), normal(n, dtype, std=40), normal(n, dtype)
        scales, zeros = uniform((2, n), 0.5, 2), integers((2, n), INT4).int()
        args = x1, x2, gamma, scales[0], zeros[0], beta, scales[1], zeros[1]
        *ys, x = call(npu_add_rms_norm_quant, *args, epsilon=0.1, div_mode=div_mode)
        assert_identical(x, x1 + x2)
        values, magnitude = normalized(x1, x2, gamma, beta, 0.1)
        for y, factor, zero in zip(ys, scales.double() ** (-1 if div_mode else 1), zeros, strict=True):
            assert_quantized(y, values * factor + zero, magnitude=magnitude * factor + 8, ulps=ULPS)


@each_dtype(dtypes=[torch.half, torch.float64])
@pytest.mark.parametrize(("shape", "rank"), [((19,), 1), ((1, 19), 1), ((3, 19), 2), ((2, 3, 19), 3)])
def test_gamma_chooses_the_dimensions_and_y2_is_zeros(dtype, shape, rank):
    x1, x2, gamma = normal((2, 3, 19), dtype), normal((2, 3, 19), dtype), normal(shape, dtype)
    for scales in (uniform(shape, 0.02, 0.1), uniform(1, 0.02, 0.1)):
        y1, y2, _ = run(npu_add_rms_norm_quant, x1, x2, gamma, scales, None)
        assert_quantized(y1, normalized(x1, x2, gamma, rank=rank)[0] / scales, ulps=ULPS)
        assert_identical(y2, torch.zeros_like(y1))


@each_dtype()
@each_width
def test_add_rms_norm_dynamic_quant(dtype, width):
    for n in [8, 24, 136] if width == INT4 else LENGTHS:
        x1, x2, (gamma, beta, *smooth) = normal((2, 2, n), dtype), normal((2, 2, n), dtype), normal((4, n), dtype)
        keywords = {"smooth_scale1": smooth[0], "smooth_scale2": smooth[1], "beta": beta, "y_dtype": width}
        y1, y2, x, *scales = call(npu_add_rms_norm_dynamic_quant, x1, x2, gamma, epsilon=0.1, **keywords)
        assert_identical(x, x1 + x2)
        values, magnitude = normalized(x1, x2, gamma, beta, 0.1)
        for y, scale, factor in zip((y1, y2), scales, smooth, strict=True):
            check_symmetric(y, scale, values * factor, magnitude * factor.abs(), width, dtype)


@pytest.mark.parametrize("mask", [None, [True, False], [False, True], [True, True]], ids=str)
def test_results_that_are_not_wanted_are_scalar_zeros(mask):
    x1, x2, gamma = normal((3, 19)), normal((3, 19)), normal(19)
    y1, y2, _, *scales = call(npu_add_rms_norm_dynamic_quant, x1, x2, gamma, output_mask=mask)
    for y, scale, wanted in zip((y1, y2), scales, mask or [True, False], strict=True):
        if wanted:
            check_symmetric(y, scale, *normalized(x1, x2, gamma))
        else:
            assert_identical(y, torch.zeros((), dtype=torch.int8))
            assert_identical(scale, torch.zeros(()))


def gated(v, activate_left=False, swiglu_mode=0, clamp_limit=7.0, glu_alpha=1.702, glu_bias=1.0):
    """The activation, and its size: sigmoid magnifies the error of its argument."""
    if swiglu_mode == 0:
        clamp_limit, glu_alpha, glu_bias = math.inf, 1, 0
    gate, linear = (v[..., ::2], v[..., 1::2]) if swiglu_mode == 1 else v.chunk(2, -1)[:: 1 if activate_left else -1]
    gate, linear = gate.clamp(max=clamp_limit), linear.clamp(-clamp_limit, clamp_limit)
    swish = gate / (1 + (-glu_alpha * gate).exp())
    return swish * (linear + glu_bias), swish.abs() * (linear.abs() + abs(glu_bias)) * (1 + (glu_alpha * gate).abs())


@each_layout
def test_layouts(layout):
    x1, x2, gamma = arrange(normal((2, 3, 38), torch.half), layout), normal((2, 3, 38), torch.half), normal(38)
    y, _, _, scale, _ = run(npu_add_rms_norm_dynamic_quant, x1, spaced(x2), spaced(gamma))
    check_symmetric(y, scale, *normalized(x1, x2, gamma))
    check_symmetric(*call(npu_dequant_swiglu_quant, x1, quant_mode=1), *gated(x1.cpu().double()))


def test_several_threads():
    x, gamma = normal((70, 1000), torch.bfloat16), normal(1000)
    with threads(3):
        y, _, _, scale, _ = run(npu_add_rms_norm_dynamic_quant, x, x, gamma)
        check_symmetric(y, scale, *normalized(x, x, gamma))
        check_symmetric(*call(npu_dequant_swiglu_quant, x, quant_mode=1), *gated(x.double()))


@pytest.mark.parametrize(("rows", "n"), [(0, 8), (3, 0)])
def test_empty_inputs(rows, n):
    x, gamma = normal((rows, n)), normal(n)
    assert [each.shape for each in run(npu_add_rms_norm_quant, x, x, gamma, gamma, None)] == [x.shape] * 3
    y, _, _, scale, _ = run(npu_add_rms_norm_dynamic_quant, x, x, gamma)
    assert y.shape == x.shape
    assert_identical(scale, torch.zeros(rows))
    y, scale = call(npu_dequant_swiglu_quant, x, quant_mode=1)
    assert y.shape == (rows, n // 2)
    assert_identical(scale, torch.zeros(rows))


@each_dtype()
@pytest.mark.parametrize(
    "glu",
    [
        {},
        {"activate_left": True, "clamp_limit": 1.0},
        {"swiglu_mode": 1},
        {"swiglu_mode": 2, "clamp_limit": 2.0, "glu_alpha": 0.5, "glu_bias": -0.25},
        {"swiglu_mode": 2, "activate_left": True},
    ],
    ids=["right", "left", "interleaved", "clamped_right", "clamped_left"],
)
def test_swiglu_modes(dtype, glu):
    for n in LENGTHS:
        x, smooth = normal((3, 2 * n), dtype, std=4), normal((1, n), dtype)
        values, magnitude = gated(x.double(), **glu)
        results = call(npu_dequant_swiglu_quant, x, quant_scale=smooth, quant_mode=1, **glu)
        check_symmetric(*results, values * smooth, magnitude * smooth.abs(), dtype=dtype)


@each_dtype("bias_dtype", [torch.int32, torch.float32])
@pytest.mark.parametrize("channels", [1, 19])
def test_static_quantisation_of_sums(bias_dtype, channels):
    # Terms of one sign, so that nothing cancels.
    x, bias = torch.randint(0, 999, (5, 38), dtype=torch.int32), uniform(38, 0, 3, bias_dtype)
    weights, tokens = uniform(38, 0.001, 0.005), uniform((5, 1), 0.5, 2)
    step, offset = uniform(channels, 0.1, 0.5), normal(channels, std=40)
    keywords = {"weight_scale": weights, "activation_scale": tokens, "quant_scale": step, "quant_offset": offset}
    y, scale = call(npu_dequant_swiglu_quant, x, bias=bias, **keywords)
    before, after = (bias, 0) if bias_dtype == torch.int32 else (0, bias)
    values, magnitude = gated((x.double() + before) * weights * tokens + after)
    assert_quantized(y, values / step + offset, magnitude=magnitude / step + offset.abs(), ulps=ULPS)
    assert_identical(scale, torch.zeros(5))


def test_fuzzed_group_counts():
    choose = random.Random(0)
    x, tokens = torch.randint(-999, 999, (7, 22), dtype=torch.int32), uniform((7, 1), 0.5, 2)
    weights, smooth = normal((3, 22), std=0.003), normal((3, 11))
    keywords = {"weight_scale": weights, "activation_scale": tokens, "quant_scale": smooth, "quant_mode": 1}
    for _ in range(80):
        counts = choose.choices([0, 1, 2, 3, -1, 8, 2**63 - 1, -(2**63)], [6, 6, 6, 6, 1, 1, 1, 1], k=3)
        if min(counts) < 0 or sum(counts) > 7:
            with rejected_by("npu_dequant_swiglu_quant.*group_index"):
                call(npu_dequant_swiglu_quant, x, group_index=torch.tensor(counts), **keywords)
            continue
        y, scale = call(npu_dequant_swiglu_quant, x, group_index=torch.tensor(counts), **keywords)
        groups, used = torch.arange(3).repeat_interleave(torch.tensor(counts)), sum(counts)
        values, magnitude = gated(x[:used].double() * weights[groups] * tokens[:used])
        check_symmetric(y[:used], scale[:used], values * smooth[groups], magnitude * smooth[groups].abs())
        assert not y[used:].any()
        assert not scale[used:].any()


X, ROW = torch.ones(3, 12), torch.ones(12)


@pytest.mark.parametrize(
    ("name", "args", "keywords", "message"),
    [
        ("npu_add_rms_norm_quant", (X, X[:2], ROW, ROW, None), {}, "x2 to have shape"),
        ("npu_add_rms_norm_quant", (X, X.half(), ROW, ROW, None), {}, "x2 to be"),
        ("npu_add_rms_norm_quant", (X, X, ROW[:3], ROW[:3], None), {}, "gamma"),
        ("npu_add_rms_norm_quant", (X, X, ROW[0], ROW[0], None), {}, "gamma"),
        ("npu_add_rms_norm_quant", (X, X, ROW, ROW[:3], None), {}, "scales1"),
        ("npu_add_rms_norm_quant", (X, X, ROW, ROW, None), {"beta": X}, "beta"),
        ("npu_add_rms_norm_quant", (X, X, ROW, ROW, None), {"zero_points2": ROW}, "scales2"),
        ("npu_add_rms_norm_quant", (X, X, ROW, ROW, None), {"axis": 0}, "axis"),
        ("npu_add_rms_norm_dynamic_quant", (X, X, X), {}, "gamma"),
        ("npu_add_rms_norm_dynamic_quant", (X, X, ROW), {"output_mask": [False, False]}, "neither"),
        ("npu_add_rms_norm_dynamic_quant", (X, X, ROW), {"smooth_scale2": ROW}, "smooth_scale2"),
        ("npu_add_rms_norm_dynamic_quant", (X, X, ROW), {"y_dtype": INT4}, "multiple of 8"),
        ("npu_dequant_swiglu_quant", (X[:, :3],), {}, "even"),
        ("npu_dequant_swiglu_quant", (X.long(),), {}, "x to be int32"),
        ("npu_dequant_swiglu_quant", (X,), {"bias": ROW}, "no activation_scale or bias"),
        ("npu_dequant_swiglu_quant", (X.int(),), {"weight_scale": ROW[:6]}, "weight_scale"),
        ("npu_dequant_swiglu_quant", (X.int(),), {"activation_scale": ROW}, "activation_scale"),
        (
            "npu_dequant_swiglu_quant",
            (X,),
            {"quant_scale": ROW[:6], "group_index": torch.tensor([1, 2])},
            "quant_scale",
        ),
        ("npu_dequant_swiglu_quant", (X,), {"quant_mode": 2}, "quant_mode"),
        ("npu_dequant_swiglu_quant", (X,), {"swiglu_mode": 3}, "swiglu_mode"),
        ("npu_dequant_swiglu_quant", (X,), {"clamp_limit": 0.0}, "clamp_limit"),
        ("npu_dequant_swiglu_quant", (X,), {"glu_alpha": math.nan}, "glu_alpha"),
    ],
)
def test_rejects(name, args, keywords, message):
    with rejected_by(f"{name}: .*{message}"):
        call(getattr(torch_npu, name), *args, **keywords)


@pytest.mark.parametrize("keywords", [{"round_mode": 2}, {"activate_dim": 0}, {"dst_type": torch_npu.float8_e5m2}])
def test_modes_of_later_chips_are_not_implemented(keywords):
    with pytest.raises(NotImplementedError, match="npu_dequant_swiglu_quant"):
        call(npu_dequant_swiglu_quant, X, **keywords)
