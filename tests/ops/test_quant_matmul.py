"""Products of integers: npu_quant_matmul and aten::_int_mm."""

import random

import pytest
import torch
from op_checks import (
    HALF_TYPES,
    assert_identical,
    assert_rounded,
    each_dtype,
    each_shape,
    normal,
    rejected_by,
    run,
    threads,
    uniform,
)
from quant_cases import INT4, assert_quantized, call, each_order, integers, pack, spaced, stored, top_19_bits
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import torch_npu
from torch_npu import npu_quant_matmul

OUTPUT_TYPES = [*HALF_TYPES, torch.float32]
ONE = torch.ones(1)


def product(x1, x2):
    """Exact, since every sum is far below 2^53."""
    return x1.double() @ x2.double()


def int32_product(x1, x2, **keywords):
    return call(npu_quant_matmul, x1, x2, ONE, output_dtype=torch.int32, **keywords)


def packed_scale(*args):
    return run(torch_npu.npu_trans_quant_param, *args)


@each_order
@pytest.mark.parametrize("m", [1, 2, 3, 4, 5, 7, 8, 9, 13, 32, 33, 47])
def test_sums_are_exact(m, by_columns):
    for k, n in [(1, 1), (2, 50), (15, 7), (16, 16), (33, 97), (130, 65), (1031, 19)]:
        x1, x2 = integers((m, k)), integers((k, n))
        assert_identical(int32_product(x1, stored(x2, by_columns=by_columns)), product(x1, x2).int())


@each_order
@each_shape([(401, 18, 33), (35, 530, 410), (2, 19, 4200)])
def test_products_of_several_blocks_do_not_depend_on_threads(shape, by_columns):
    m, k, n = shape
    x1, x2, scale, tokens = integers((m, k)), integers((k, n)), normal(n), normal(m)
    weight, results = stored(x2, by_columns=by_columns), []
    for count in (1, 3):
        with threads(count):
            results.append(call(npu_quant_matmul, x1, weight, scale, pertoken_scale=tokens, output_dtype=torch.float32))
    assert_identical(*results)
    assert_rounded(results[0], product(x1, x2) * scale * tokens[:, None], torch.float32)


@each_order
@pytest.mark.parametrize("m", [1, 34])
@pytest.mark.parametrize(("left", "right"), [(-128, -128), (-128, 127), (127, -128), (127, 127)])
def test_extreme_values_do_not_saturate(left, right, m, by_columns):
    k = 2049
    x1, x2 = torch.full((m, k), left, dtype=torch.int8), torch.full((k, 9), right, dtype=torch.int8)
    assert (int32_product(x1, stored(x2, by_columns=by_columns)) == left * right * k).all()


@pytest.mark.parametrize(("k", "expected"), [(2**17 - 1, 2**31 - 2**14), (2**17, -(2**31))])
def test_sums_wrap_only_past_int32(k, expected):
    x = torch.full((1, k), -128, dtype=torch.int8)
    assert int32_product(x, x.T).item() == expected


def test_random_views_and_batches():
    choose = random.Random(0)
    for _ in range(60):
        m, k, n = (choose.choice([1, 2, 9, choose.randint(1, 45)]) for _ in range(3))
        batch = [choose.randint(1, 3) for _ in range(choose.randint(0, 3))]

        def operand(*matrix, batch=batch):
            own = [choose.choice([1, size]) for size in batch[choose.randint(0, len(batch)) :]]
            values = integers((*own, *matrix))
            view = choose.choice(
                [
                    values.npu,
                    lambda: spaced(values),
                    lambda: values.mT.contiguous().npu().mT,
                    lambda: torch.cat([values, values], -1).npu()[..., 1 : 1 + matrix[1]],
                    lambda: values[..., :1].npu().expand(values.shape),
                    lambda: values[..., :1, :].npu().expand(values.shape),
                ]
            )()
            return view.cpu(), view

        (x1, left), (x2, right) = operand(m, k), operand(k, n)
        scale, sums = normal(n), product(x1, x2)
        tokens = normal(choose.choice([(m,), sums.shape[:-1]]))
        out = call(
            npu_quant_matmul, left, right, spaced(scale), pertoken_scale=spaced(tokens), output_dtype=torch.float32
        )
        assert_rounded(out, sums * scale * tokens[..., None], torch.float32)


@each_dtype(dtypes=OUTPUT_TYPES)
@each_dtype("bias_dtype", [torch.int32, *OUTPUT_TYPES])
@pytest.mark.parametrize("bias_shape", [(19,), (2, 1, 19)], ids=["shared", "batched"])
def test_integer_bias_comes_before_the_scales_and_floating_bias_after(dtype, bias_dtype, bias_shape):
    x1, x2, scale, tokens = integers((2, 5, 40)), integers((40, 19)), normal(19, std=0.01), uniform(5, 0.1, 1)
    bias = normal(bias_shape, bias_dtype, std=999)
    out = call(npu_quant_matmul, x1, x2, scale, pertoken_scale=tokens, bias=bias, output_dtype=dtype)
    before, after = (bias.double(), 0 * bias) if bias_dtype == torch.int32 else (0, bias.double())
    scaled = (product(x1, x2) + before) * scale * tokens[:, None]
    assert_rounded(out, scaled + after, dtype, magnitude=scaled.abs() + after.abs())


def test_int32_output_takes_the_bias_and_no_scale():
    x1, x2, bias = integers((3, 40)), integers((40, 19)), torch.randint(-(2**30), 2**30, (19,), dtype=torch.int32)
    out = call(npu_quant_matmul, x1, x2, normal(19), bias=bias, output_dtype=torch.int32)
    assert_identical(out, (product(x1, x2) + bias).int())


@pytest.mark.parametrize("channels", [1, 19])
def test_float16_output_sees_19_bits_of_a_scale_packed_or_not(channels):
    x1, x2, scale = integers((4, 40)), integers((40, 19)), normal(channels, std=0.01)
    for given in (scale, packed_scale(scale), packed_scale(scale).view(torch.uint64)):
        out = call(npu_quant_matmul, x1, x2, given, output_dtype=torch.float16)
        assert_rounded(out, product(x1, x2) * top_19_bits(scale), torch.float16)


@each_dtype("scale_dtype", [torch.float32, torch.bfloat16])
def test_bfloat16_output_sees_the_whole_scale(scale_dtype):
    x1, x2, scale = integers((40, 40)), integers((40, 19)), normal(19, scale_dtype)
    out = call(npu_quant_matmul, x1, x2, scale, output_dtype=torch.bfloat16)
    assert_rounded(out, product(x1, x2) * scale, torch.bfloat16)


def test_int8_output_saturates_after_a_nine_bit_offset():
    x1, x2, scale, offset = integers((9, 40)), integers((40, 37)), normal(37, std=0.004), normal(37, std=200)
    scaled = product(x1, x2) * top_19_bits(scale)
    exact = scaled + offset.round().clamp(-256, 255)
    out = call(npu_quant_matmul, x1, x2, scale, offset=offset)
    assert_quantized(out, exact, magnitude=scaled.abs() + 256)
    assert {-128, 127} < set(out.flatten().tolist())
    assert_identical(run(npu_quant_matmul, x1, x2, packed_scale(scale, offset)), out)


@each_order
def test_int4_operands(by_columns):
    x1, x2, bias = integers((2, 5, 72), INT4), integers((72, 24), INT4), integers((24,)).int()
    out = int32_product(pack(x1), stored(x2, INT4, by_columns), bias=bias, x1_dtype=torch_npu.int4, x2_dtype=INT4)
    assert_identical(out, (product(x1, x2) + bias).int())


@each_order
@pytest.mark.parametrize(("k", "group", "given"), [(128, 32, 0), (128, 64, 64), (72, 32, 32), (48, 16, 0)])
def test_int4_groups_subtract_their_offsets(k, group, given, by_columns):
    x1, x2, tokens = integers((5, k), INT4), integers((k, 24), INT4), normal((5, 1))
    scale, offset = normal((-(-k // group), 24)), integers((-(-k // group), 24), INT4).half()
    rows = torch.arange(k) // group
    weight = (x2.double() - offset[rows]) * scale[rows]
    keywords = {"offset": offset, "pertoken_scale": tokens, "group_sizes": [1, 1, given]}
    out = call(npu_quant_matmul, pack(x1), stored(x2, INT4, by_columns), scale, output_dtype=torch.half, **keywords)
    magnitude = product(x1.abs(), weight.abs()) * tokens.abs()
    assert_rounded(out, product(x1, weight) * tokens, torch.half, magnitude=magnitude)


@pytest.mark.parametrize("m", [1, 11])
def test_int8_by_int4_gives_the_product_with_the_offset_that_the_chip_needs(m):
    x1, x2, scale, tokens = integers((m, 128)), integers((128, 24), INT4), uniform((2, 24), 0.1, 1), normal((m, 1))
    weight = x2 * top_19_bits(scale).repeat_interleave(64, 0)
    keywords = {"pertoken_scale": tokens, "group_sizes": [0, 0, 64], "output_dtype": torch.float32}
    magnitude = product(x1.double().abs() + 16, weight.abs()) * tokens.abs()
    for offset, shift in [(8 * weight.sum(0).float(), 0), (torch.zeros(24), 8), (None, 0)]:
        out = call(npu_quant_matmul, x1, pack(x2), packed_scale(scale), offset=offset, **keywords)
        assert_rounded(out, product(x1.double() - shift, weight) * tokens, torch.float32, magnitude=magnitude)


def test_scales_for_blocks_of_both_operands():
    x1, x2, scale, tokens = integers((5, 80)), integers((80, 40)), normal((3, 3)), normal((5, 3))
    rows = torch.arange(80) // 32
    left, right = x1.double() * tokens[:, rows], x2.double() * scale[rows][:, torch.arange(40) // 16]
    keywords = {"pertoken_scale": tokens, "group_sizes": [1, 16, 32], "output_dtype": torch.float32}
    out = call(npu_quant_matmul, x1, x2, scale, **keywords)
    assert_rounded(out, left @ right, torch.float32, magnitude=left.abs() @ right.abs())


@each_order
def test_fractal_nz_weight(by_columns):
    torch_npu.npu.config.allow_internal_format = True
    x1, x2 = integers((3, 70)), integers((70, 45))
    blocked = torch_npu.npu_format_cast((x2.T.contiguous() if by_columns else x2).npu(), 29)
    assert torch_npu.get_npu_format(blocked) == 29
    assert_identical(int32_product(x1, blocked.T if by_columns else blocked), product(x1, x2).int())


@each_shape([(0, 8, 5), (3, 0, 5), (3, 8, 0)])
def test_empty_operands(shape):
    m, k, n = shape
    bias = integers((n,)).int()
    assert_identical(int32_product(integers((m, k)), integers((k, n)), bias=bias), bias.expand(m, n))
    assert_identical(run(torch._int_mm, integers((m, k)), integers((k, n))), torch.zeros(m, n, dtype=torch.int32))


def test_row_count_stays_symbolic():
    mode = FakeTensorMode(shape_env=ShapeEnv())
    x = mode.from_tensor(normal((5, 16), torch.half).npu(), static_shapes=False)
    weight, scale = (mode.from_tensor(each.npu(), static_shapes=True) for each in (integers((16, 24)), normal(24)))
    with mode:
        x1, tokens = torch_npu.npu_dynamic_quant(x)
        out = npu_quant_matmul(x1, weight, scale, pertoken_scale=tokens, output_dtype=torch.half)
    assert out.shape[0].node.expr.is_Symbol
    assert out.shape[1] == 24


@each_order
def test_int_mm(by_columns):
    x1, x2 = integers((37, 70)), integers((70, 45))
    weight = stored(x2, by_columns=by_columns).npu()
    assert_identical(run(torch._int_mm, x1, weight), product(x1, x2).int())
    out = torch.empty(37, 45, dtype=torch.int32, device="npu")
    assert torch._int_mm(x1.npu(), weight, out=out) is out
    assert_identical(out, product(x1, x2).int())


def test_int_mm_rejects_what_pytorch_does():
    for x1, x2 in [(integers((2, 3)), integers((4, 2))), (normal((2, 3)), integers((3, 2)))]:
        with rejected_by("int_mm"):
            run(torch._int_mm, x1, x2)


def call_with(**changes):
    arguments = {"x1": integers((3, 16)), "x2": integers((16, 8)), "scale": torch.ones(8)}
    return call(npu_quant_matmul, **(arguments | changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x1": normal((3, 16))}, "x1 to be int8"),
        ({"x1": integers((16,))}, "x1 to have at least 2"),
        ({"x2": integers((16,))}, "x2 to have at least 2"),
        ({"x2": integers((15, 8))}, "k = 16"),
        ({"x1": integers((2, 3, 16)), "x2": integers((3, 16, 8))}, "broadcast"),
        ({"x1_dtype": torch.uint8}, "as declared"),
        ({"scale": torch.ones(7)}, "scale to have shape"),
        ({"scale": torch.ones(8).int()}, "scale to be floating"),
        ({"scale": torch.ones(3, 8)}, "each group of k"),
        ({"scale": torch.ones(2, 3)}, "each group of n"),
        ({"scale_dtype": torch.half}, "scale_dtype"),
        ({"offset": torch.ones(7)}, "offset to have shape"),
        ({"pertoken_scale": torch.ones(4)}, "each of 3 rows"),
        ({"pertoken_scale": torch.ones(3, 2)}, "pertoken_scale to have shape"),
        ({"bias": torch.ones(7)}, "bias to have shape"),
        ({"bias": torch.ones(8).long()}, "bias to be int32"),
        ({"output_dtype": torch.int16}, "output_dtype to be"),
        ({"output_dtype": -1}, "name a dtype"),
        ({"output_dtype": torch.int32, "pertoken_scale": torch.ones(3)}, "int32 output"),
        ({"group_sizes": [0, 16]}, "group_sizes"),
        ({"group_sizes": [0, 0, -1]}, "group_sizes"),
    ],
)
def test_rejects(changes, message):
    with rejected_by(f"npu_quant_matmul.*{message}"):
        call_with(**changes)


@pytest.mark.parametrize(
    "changes",
    [
        {"x1_dtype": torch_npu.hifloat8},
        {"x2_dtype": torch_npu.int4},
        {"output_dtype": torch.float8_e4m3fn},
        {"y_scale": ONE},
        {"group_sizes": [2, 0, 0]},
    ],
)
def test_modes_of_later_chips_are_not_implemented(changes):
    with pytest.raises(NotImplementedError, match="npu_quant_matmul"):
        call_with(**changes)


def test_absurd_output_is_refused():
    one = integers((1, 1)).npu()
    with pytest.raises(torch.OutOfMemoryError, match="npu_quant_matmul"):
        npu_quant_matmul(one.expand(2**31, 1), one.expand(1, 2**31), ONE.npu())
