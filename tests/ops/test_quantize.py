"""From floats to integers and back, and the encodings of int4 and of scales."""

import itertools
import math
import random

import pytest
import torch
from op_checks import (
    AWKWARD_SIZES,
    PACKED_SHAPES,
    accumulation_type,
    arrange,
    assert_identical,
    assert_rounded,
    each_dtype,
    each_layout,
    each_misaligned,
    each_shape,
    normal,
    rejected_by,
    run,
    threads,
    uniform,
)
from quant_cases import INT4, RANGES, assert_quantized, call, each_width, integers, pack, spaced, unpack

import torch_npu
from torch_npu import (
    npu_anti_quant,
    npu_convert_weight_to_int4pack,
    npu_dynamic_quant,
    npu_dynamic_quant_asymmetric,
    npu_quantize,
    npu_trans_quant_param,
)

ONE = torch.ones(1)
each_dynamic = pytest.mark.parametrize(
    "operator", [npu_dynamic_quant, npu_dynamic_quant_asymmetric], ids=["symmetric", "asymmetric"]
)


def row_lengths(width):
    return [8, 16, 24, 72] if width == INT4 else AWKWARD_SIZES


@each_dtype()
@each_width
@pytest.mark.parametrize("div_mode", [True, False])
def test_quantize(dtype, width, div_mode):
    for n in row_lengths(width):
        x, scales, zeros = normal((3, n), dtype, std=RANGES[width][1]), uniform(n, 0.5, 2), normal(n, std=3)
        scaled = x.double() / scales if div_mode else x.double() * scales
        y = run(npu_quantize, x, scales, zeros, width, -1, div_mode)
        assert_quantized(y, scaled + zeros, width, magnitude=scaled.abs() + zeros.abs())


@pytest.mark.parametrize("axis", [0, 1, 2, -1, -3])
@each_dtype(dtypes=[torch.qint8, torch.quint8, torch.qint32])
def test_quantize_along_each_axis(dtype, axis):
    x = normal((3, 4, 19), std=99)
    shape = [size if dim == axis % 3 else 1 for dim, size in enumerate(x.shape)]
    scales, zeros = uniform(shape, 0.5, 2), integers(shape).int()
    width = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}[dtype]
    for parameters in ((scales, zeros), (scales.flatten(), zeros.flatten())):
        y = run(npu_quantize, x, *parameters, dtype, axis)
        assert_quantized(y, x.double() / scales + zeros, width, magnitude=(x / scales).abs() + 128)


@pytest.mark.parametrize(("axis", "shape"), [(0, (1, 5)), (1, (1, 5)), (7, (1, 5)), (-2, (5, 1))])
def test_without_div_mode_every_axis_but_minus_two_is_the_last(axis, shape):
    x, scales = normal((2, 5, 5), std=30), uniform(5, 0.5, 2)
    assert_quantized(run(npu_quantize, x, scales, None, torch.qint8, axis, False), x.double() * scales.view(shape))


@each_dtype(dtypes=[torch.float32, torch.float64])
@pytest.mark.parametrize("width", RANGES, ids=str)
def test_ties_go_to_even_and_the_rest_saturates(dtype, width):
    x = torch.tensor([0.5, 1.5, 2.5, -0.5, math.nan, math.inf, -math.inf, 1e30], dtype=dtype)
    y = run(npu_quantize, x, ONE, None, width)
    low, high = RANGES[width]
    assert (unpack(y) if width == INT4 else y).tolist() == [0, 2, 2, 0, 0, high, low, high]


@each_shape([(), (0,), (0, 8), (3, 0)])
def test_scalars_and_empty_tensors(shape):
    x = torch.full(shape, 6.0)
    y = run(npu_quantize, x, 2 * ONE, None, torch.qint8)
    assert_identical(y, torch.full(shape, 3, dtype=torch.int8))
    assert_identical(run(npu_anti_quant, y, 2 * ONE), x.half())


def check_dynamic(results, values, width=torch.int8, dtype=torch.float32, dims=(-1,)):
    y, scale, *offset = results
    low, high = RANGES[width]
    if not offset:
        step = values.abs().amax(dims, keepdim=True) / high
        assert_quantized(y, values / step, width)
    else:
        most, least = values.amax(dims, keepdim=True), values.amin(dims, keepdim=True)
        step = (most - least) / (high - low)
        # The range cancels, and its error reaches everything else.
        growth = (most.abs() + least.abs()) / (most - least)
        magnitude = high + growth * (most.abs() + least.abs()) / step
        assert_quantized(y, (values - most) / step + high, width, magnitude=magnitude)
        zero = (high - most / step).view(scale.shape)
        assert_rounded(offset[0], zero, accumulation_type(dtype), magnitude=magnitude.view(scale.shape))
    assert_rounded(scale, step.view(scale.shape), accumulation_type(dtype))


@each_dynamic
@each_dtype()
@each_width
def test_dynamic(operator, dtype, width):
    for n in row_lengths(width):
        # Rows of one sign would show a padding of zeros.
        x = (normal((3, n + (n == 1))) + torch.tensor([[0], [9], [-9]])).to(dtype)
        x[:, 0] += 0.5 * (x[:, 0] == x[:, 1])
        results = call(operator, x, dst_type=width)
        assert results[1].shape == (3,)
        check_dynamic(results, x.double(), width, dtype)


@each_dynamic
@each_layout
def test_dynamic_layouts_and_smoothing(operator, layout):
    x, smooth = arrange(normal((2, 3, 37), torch.half), layout), normal(37, torch.half)
    check_dynamic(call(operator, x, smooth_scales=spaced(smooth)), x.cpu().double() * smooth)


@each_dynamic
@each_width
def test_dynamic_on_several_threads(operator, width):
    x = normal((70, 1000), torch.bfloat16)
    with threads(3):
        check_dynamic(call(operator, x, dst_type=width), x.double(), width)


@each_dynamic
@each_width
@each_shape(PACKED_SHAPES)
def test_dynamic_rows_of_whole_packs(operator, width, shape):
    for dtype in (torch.float32, torch.half):
        x, smooth = normal(shape, dtype), normal(shape[-1], dtype)
        x[0, -1] = 40
        check_dynamic(call(operator, x, smooth_scales=smooth, dst_type=width), x.double() * smooth, width)


@each_dynamic
@each_width
def test_dynamic_of_misaligned_operands(operator, width):
    for x, smooth in each_misaligned(normal((3, 64)), normal(64)):
        results = call(operator, x, smooth_scales=smooth, dst_type=width)
        check_dynamic(results, x.cpu().double() * smooth.cpu(), width)


@each_dynamic
def test_a_nan_anywhere_in_a_wide_row_reaches_its_scale(operator):
    x = normal((4, 33_000), torch.bfloat16)
    x[0, 0] = x[1, 20_001] = x[2, -1] = math.nan
    assert call(operator, x)[1].isnan().tolist() == [True, True, True, False]


def test_a_scale_without_dimensions_may_be_on_the_host():
    y = npu_quantize(torch.tensor([[2.0, -6]]).npu(), torch.tensor(2.0), torch.tensor(1.0), torch.qint8)
    assert y.tolist() == [[2, -2]]


@each_dynamic
@pytest.mark.parametrize(("mode", "dims", "shape"), [("perchannel", (1,), (2, 16)), ("pertensor", (0, 1, 2), (1,))])
def test_dynamic_over_channels_and_tensors(operator, mode, dims, shape):
    x, smooth = normal((2, 7, 16), torch.half), normal((7, 1) if mode == "perchannel" else 16, torch.half)
    results = call(operator, x, smooth_scales=smooth.flatten(), quant_mode=mode)
    assert results[1].shape == shape
    check_dynamic(results, x.double() * smooth, dims=dims)


@each_dynamic
def test_fuzzed_group_ends(operator):
    choose = random.Random(0)
    x, smooth = normal((2, 3, 19), torch.half), normal((3, 19), torch.half)
    for _ in range(60):
        ends = [*sorted(choose.choices(range(7), k=2)), 6]
        if choose.random() < 0.5:
            ends[choose.randrange(3)] = choose.choice([-1, 0, 5, 7, 2**31 - 1, -(2**31)])
        keywords = {"smooth_scales": smooth, "group_index": torch.tensor(ends, dtype=torch.int32)}
        counts = [end - start for start, end in itertools.pairwise([0, *ends])]
        if min(counts) < 0 or ends[-1] != 6:
            with rejected_by("npu_dynamic_quant.*group_index"):
                call(operator, x, **keywords)
        else:
            factors = smooth.repeat_interleave(torch.tensor(counts), 0).view(x.shape)
            check_dynamic(call(operator, x, **keywords), x.double() * factors)


@each_dtype(dtypes=[torch.half, torch.float64])
def test_rows_of_zeros_and_of_special_values(dtype):
    x = torch.zeros(3, 37, dtype=dtype)
    x[1, 36], x[2, 3], x[1:, 0] = math.nan, -math.inf, 1
    y, scale = run(npu_dynamic_quant, x)
    assert not y.any()
    assert_identical(scale, torch.tensor([0, math.nan, math.inf], dtype=scale.dtype))
    y, scale, offset = run(npu_dynamic_quant_asymmetric, x)
    assert_identical((y[0] - offset[0]) * scale[0], torch.zeros(37, dtype=scale.dtype))
    assert_identical(scale, torch.tensor([1e-12, math.nan, math.inf], dtype=scale.dtype))


@each_dynamic
@each_shape([(0, 8), (3, 0), (2, 0, 8)])
def test_dynamic_of_nothing(operator, shape):
    y, *parameters = run(operator, normal(shape))
    assert y.shape == shape
    assert all(each.shape == shape[:-1] and each.isfinite().all() for each in parameters)


@each_dtype()
@each_width
def test_anti_quant(dtype, width):
    for n in row_lengths(width):
        x, scale, offset = integers((2, 2, n), width), normal(n), normal(n, std=9)
        y = call(
            npu_anti_quant, pack(x) if width == INT4 else x, scale, offset=offset, dst_dtype=dtype, src_dtype=width
        )
        assert_rounded(y, (x.double() + offset) * scale, dtype)


@each_width
def test_anti_quant_of_views_with_one_scale(width):
    x, scale = integers((3, 24), width), normal(1, torch.bfloat16)
    y = run(npu_anti_quant, spaced(pack(x) if width == INT4 else x), scale)
    assert_rounded(y, x.double() * scale, torch.half)


def test_int4pack_puts_the_first_element_lowest():
    weight = torch.tensor([[1, 2, 3, 4, 5, 6, -8, -1]], dtype=torch.int32)
    assert run(npu_convert_weight_to_int4pack, weight).item() % 2**32 == 0xF8654321


@each_shape([(5, 8), (3, 72), (2, 3, 16), (0, 8), (3, 0)])
def test_int4pack_keeps_the_low_four_bits(shape):
    weight = torch.randint(-999, 999, shape, dtype=torch.int32)
    assert_identical(run(npu_convert_weight_to_int4pack, spaced(weight), 8), pack(weight))


@pytest.mark.parametrize(
    ("scale", "offset", "round_mode", "expected"),
    [
        (1.0, None, 0, 0x4000_3F80_0000),
        (-1.0, None, None, 0x4000_BF80_0000),
        (1 + 0.75 * 2**-10, None, 0, 0x4000_3F80_0000),
        (1 + 0.75 * 2**-10, None, 1, 0x4000_3F80_2000),
        (1 + 0.5 * 2**-10, None, 1, 0x4000_3F80_0000),
        (-1 - 1.5 * 2**-10, None, 1, 0x4000_BF80_4000),
        (2 - 2**-20, None, 1, 0x4000_4000_0000),
        (1.0, 2.5, 0, 0x4040_3F80_0000),
        (1.0, -1.0, 0, 0x7FE0_3F80_0000),
        (1.0, 999.0, 0, 0x5FE0_3F80_0000),
        (1.0, -999.0, 0, 0x6000_3F80_0000),
    ],
)
def test_trans_quant_param_bits(scale, offset, round_mode, expected):
    out = run(npu_trans_quant_param, torch.tensor([scale]), offset and torch.tensor([offset]), round_mode)
    assert out.dtype == torch.int64
    assert out.item() == expected


@pytest.mark.parametrize(("scale", "offset", "shape"), [(1, 4, (4,)), (4, 1, (4,)), ((1, 4), 4, (1, 4)), (0, 0, (0,))])
def test_trans_quant_param_broadcasts(scale, offset, shape):
    scale, offset = normal(scale), normal(offset, std=9)
    whole = run(npu_trans_quant_param, scale.expand(shape).contiguous(), offset.expand(shape).contiguous())
    assert_identical(run(npu_trans_quant_param, spaced(scale), spaced(offset)), whole)


X = torch.ones(3, 12)


@pytest.mark.parametrize(
    ("name", "args", "keywords", "message"),
    [
        ("npu_quantize", (X.int(), ONE, None, torch.qint8), {}, "input to be float16"),
        ("npu_quantize", (X, torch.ones(3), None, torch.qint8), {}, "scales to have one value"),
        ("npu_quantize", (X, ONE, torch.ones(3), torch.qint8), {}, "zero_points to have one value"),
        ("npu_quantize", (X, torch.ones(12), None, torch.qint8, 2), {}, "axis"),
        ("npu_quantize", (X, ONE, None, torch.half), {}, "dtype to be"),
        ("npu_quantize", (X, ONE, None, INT4), {}, "multiple of 8"),
        ("npu_dynamic_quant", (X[0],), {}, "at least 2"),
        ("npu_dynamic_quant", (X,), {"smooth_scales": torch.ones(3)}, "smooth_scales"),
        ("npu_dynamic_quant", (X,), {"smooth_scales": X, "group_index": torch.tensor([3])}, "smooth_scales"),
        ("npu_dynamic_quant", (X,), {"group_index": ONE}, "group_index"),
        ("npu_dynamic_quant", (X,), {"dst_type": torch.uint8}, "dst_type"),
        ("npu_dynamic_quant_asymmetric", (X,), {"dst_type": INT4}, "multiple of 8"),
        ("npu_dynamic_quant_asymmetric", (X,), {"quant_mode": "perhead"}, "quant_mode"),
        ("npu_anti_quant", (X, ONE), {}, "x to be int8"),
        ("npu_anti_quant", (X.int(), torch.ones(12)), {}, r"\[96\]"),
        ("npu_anti_quant", (X.int()[0, 0], ONE), {}, "scalar"),
        ("npu_anti_quant", (X.int(), ONE), {"src_dtype": torch.int8}, "as declared"),
        ("npu_anti_quant", (X.int(), ONE), {"offset": torch.ones(2)}, "offset"),
        ("npu_anti_quant", (X.int(), ONE), {"dst_dtype": torch.int8}, "dst_dtype"),
        ("npu_convert_weight_to_int4pack", (X.int(),), {}, "multiple of 8"),
        ("npu_convert_weight_to_int4pack", (X.long(),), {}, "int32"),
        ("npu_convert_weight_to_int4pack", (X.int()[0],), {}, "dimensions"),
        ("npu_trans_quant_param", (ONE, None, 2), {}, "round_mode"),
        ("npu_trans_quant_param", (ONE[0],), {}, "dimensions"),
        ("npu_trans_quant_param", (torch.ones(2), torch.ones(3)), {}, "offset"),
    ],
)
def test_rejects(name, args, keywords, message):
    with rejected_by(f"{name}: .*{message}"):
        call(getattr(torch_npu, name), *args, **keywords)


@pytest.mark.parametrize(
    ("name", "args", "keywords"),
    [
        ("npu_quantize", (X, ONE, None, torch.float8_e5m2), {}),
        ("npu_dynamic_quant", (X,), {"dst_type": torch_npu.hifloat8}),
        ("npu_dynamic_quant", (X,), {"dst_type_max": 15.0}),
        ("npu_anti_quant", (X.to(torch.uint8), ONE), {"src_dtype": torch_npu.hifloat8}),
        ("npu_convert_weight_to_int4pack", (X,), {}),
    ],
)
def test_small_floats_are_not_implemented(name, args, keywords):
    with pytest.raises(NotImplementedError, match=name):
        call(getattr(torch_npu, name), *args, **keywords)
