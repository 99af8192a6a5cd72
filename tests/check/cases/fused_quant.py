import torch
from described_calls import Call, bf16, f16, f32, holding, i8, i32, i64


def rows(dtype, *shape):
    return {"x1": dtype(*shape), "x2": dtype(*shape), "gamma": dtype(shape[-1])}


def grouped(width):
    return {"x": i32(3, width), "weight_scale": f32(2, width), "group_index": holding(1, 2)}


STATIC = Call("npu_add_rms_norm_quant", **rows(f16, 2, 32), scales1=f32(32), zero_points1=i32(32))
BF16 = STATIC.but(**rows(bf16, 2, 32), scales1=bf16(32), zero_points1=bf16(32))
TWICE = STATIC.but(scales2=f32(32), zero_points2=i32(32))
ONE_SCALE = STATIC.but(scales1=f16(1), zero_points1=i8(1), beta=f16(32))
DYNAMIC = Call("npu_add_rms_norm_dynamic_quant", **rows(f16, 2, 32))
SMOOTH = DYNAMIC.but(smooth_scale1=f16(32), smooth_scale2=f16(32))
SWIGLU = Call("npu_dequant_swiglu_quant", x=i32(3, 64), weight_scale=f32(64), activation_scale=f32(3), quant_mode=1)
HALF = SWIGLU.but(x=f16(3, 64), weight_scale=None, activation_scale=None)
FIXED = SWIGLU.but(quant_mode=0, quant_scale=f32(1), quant_offset=f32(1))
GROUPED = SWIGLU.but(**grouped(64))
FIXED_GROUPED = GROUPED.but(quant_mode=0, quant_scale=f32(2), quant_offset=f32(2))
EIGHT = (1, 1, 1, 1, 1, 1, 2, 32)


def shared(call):
    return [
        call.breaks("add-rms-norm-quant-dtype", **rows(f32, 2, 32)),
        call.breaks("add-rms-norm-quant-dtype", gamma=f32(32)),
        call.but(beta=f16(32)).breaks("add-rms-norm-quant-dtype", beta=bf16(32)),
        call.but(**rows(f16, *EIGHT)).breaks("add-rms-norm-quant-rank", **rows(f16, 1, *EIGHT)),
        call.breaks("add-rms-norm-quant-operands", x2=f16(1, 32)),
        call.breaks("add-rms-norm-quant-operands", x2=bf16(2, 32)),
        call.breaks("add-rms-norm-quant-operands", gamma=f16(16)),
    ]


CASES = [
    *shared(STATIC),
    *shared(DYNAMIC),
    BF16.breaks("add-rms-norm-quant-scale-dtype", **rows(f16, 2, 32)),
    BF16.breaks("add-rms-norm-quant-scale-dtype", zero_points1=i32(32)),
    STATIC.but(scales1=f16(32), zero_points1=i8(32)).breaks("add-rms-norm-quant-scale-dtype", zero_points1=f16(32)),
    TWICE.breaks("add-rms-norm-quant-scale-dtype", scales2=f16(32)),
    TWICE.breaks("add-rms-norm-quant-scale-dtype", zero_points2=i8(32)),
    ONE_SCALE.breaks("add-rms-norm-quant-shape", beta=None),
    ONE_SCALE.breaks("add-rms-norm-quant-shape", zero_points1=None),
    STATIC.breaks("add-rms-norm-quant-shape", gamma=f16(1, 32), scales1=f32(1, 32), zero_points1=None),
    STATIC.breaks("add-rms-norm-quant-shape", zero_points1=i32(1)),
    STATIC.breaks("add-rms-norm-quant-shape", beta=f16(1)),
    TWICE.breaks("add-rms-norm-quant-shape", scales2=f32(1)),
    TWICE.breaks("add-rms-norm-quant-shape", zero_points2=i32(1)),
    STATIC.but(x1=f16(2**31 - 1, 32).huge, x2=f16(2**31 - 1, 32).huge).unrun(
        "add-rms-norm-quant-size", x1=f16(2**31, 32).huge, x2=f16(2**31, 32).huge
    ),
    STATIC.breaks("add-rms-norm-quant-axis", axis=0),
    DYNAMIC.but(**rows(f16, 1, 32)).breaks("add-rms-norm-dynamic-quant-shape", **rows(f16, 32)),
    DYNAMIC.breaks("add-rms-norm-dynamic-quant-shape", beta=f16(1)),
    SMOOTH.breaks("add-rms-norm-dynamic-quant-shape", smooth_scale1=f16(1)),
    SMOOTH.breaks("add-rms-norm-dynamic-quant-shape", smooth_scale2=f16(1, 32)),
    SMOOTH.breaks("add-rms-norm-dynamic-quant-smooth-dtype", smooth_scale1=f32(32)),
    SMOOTH.breaks("add-rms-norm-dynamic-quant-smooth-dtype", smooth_scale2=bf16(32)),
    DYNAMIC.breaks("add-rms-norm-dynamic-quant-options", gamma=f16(2, 32)),
    DYNAMIC.but(output_mask=[False, True]).breaks("add-rms-norm-dynamic-quant-options", output_mask=[False, False]),
    SMOOTH.but(output_mask=[True, True]).breaks("add-rms-norm-dynamic-quant-options", output_mask=[True, False]),
    DYNAMIC.but(y_dtype=torch.quint4x2).breaks("add-rms-norm-dynamic-quant-options", **rows(f16, 2, 12)),
    HALF.breaks("dequant-swiglu-dtype", x=f32(3, 64)),
    HALF.but(x=bf16(3, 64), group_index=holding(1, 2)).breaks("dequant-swiglu-dtype", x=f16(3, 64)),
    SWIGLU.breaks("dequant-swiglu-dtype", weight_scale=bf16(64)),
    SWIGLU.breaks("dequant-swiglu-dtype", activation_scale=f16(3)),
    SWIGLU.but(bias=i32(64)).breaks("dequant-swiglu-dtype", bias=i64(64)),
    SWIGLU.but(quant_scale=f32(32)).breaks("dequant-swiglu-dtype", quant_scale=f16(32)),
    FIXED.breaks("dequant-swiglu-dtype", quant_offset=f16(1)),
    GROUPED.breaks("dequant-swiglu-dtype", group_index=holding(1, 2, dtype=torch.int32)),
    SWIGLU.breaks("dequant-swiglu-terms", weight_scale=None),
    FIXED_GROUPED.breaks("dequant-swiglu-terms", quant_scale=None),
    FIXED.breaks("dequant-swiglu-terms", quant_offset=None),
    GROUPED.breaks("dequant-swiglu-terms", quant_offset=f32(2)),
    SWIGLU.breaks("dequant-swiglu-shape", weight_scale=f32(1)),
    GROUPED.but(bias=i32(2, 64)).breaks("dequant-swiglu-shape", bias=i32(2)),
    GROUPED.but(quant_scale=f16(2, 32)).breaks("dequant-swiglu-shape", quant_scale=f16(2)),
    FIXED_GROUPED.breaks("dequant-swiglu-shape", quant_offset=f32(2, 32)),
    GROUPED.breaks("dequant-swiglu-width", **grouped(96)),
    GROUPED.but(**grouped(10560)).breaks("dequant-swiglu-width", **grouped(10624)),
    FIXED_GROUPED.but(**grouped(7232), bias=i32(2, 7232), swiglu_mode=1).breaks(
        "dequant-swiglu-width", **grouped(7296), bias=i32(2, 7296)
    ),
    HALF.breaks("dequant-swiglu-operands", x=f16(3, 63)),
    HALF.breaks("dequant-swiglu-operands", activation_scale=f32(3)),
    SWIGLU.breaks("dequant-swiglu-operands", activation_scale=f32(2)),
    SWIGLU.breaks("dequant-swiglu-operands", quant_mode=2),
    SWIGLU.but(swiglu_mode=2).breaks("dequant-swiglu-operands", swiglu_mode=3),
    GROUPED.breaks("dequant-swiglu-group-index", group_index=holding(2, 2)),
    GROUPED.breaks("dequant-swiglu-group-index", group_index=holding(-1, 2)),
]
