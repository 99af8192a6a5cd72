import torch
from described_calls import Call, bf16, f16, f32, f64, holding, i8, i32

DIVIDE = Call("npu_quantize", input=f16(2, 8), scales=f32(8), zero_points=None, dtype=torch.qint8, axis=-1)
MULTIPLY = DIVIDE.but(scales=f16(8), div_mode=False)
NZ = MULTIPLY.but(input=f32(1, 256, 64).nz, scales=f32(1), dtype=torch.quint4x2)
ANTI = Call("npu_anti_quant", x=i8(2, 8), scale=f32(8))
PARAM = Call("npu_trans_quant_param", scale=f32(8))
PACK = Call("npu_convert_weight_to_int4pack", weight=i32(2, 8))
EIGHT = (1, 1, 1, 1, 1, 1, 2, 8)


def ends(*values, dtype=torch.int32):
    return {"smooth_scales": f16(len(values), 8), "group_index": holding(*values, dtype=dtype)}


def dynamic(operator):
    call = Call(operator, input=f16(2, 8))
    return [
        call.but(input=bf16(2, 8)).breaks("dynamic-quant-dtype", input=f32(2, 8)),
        call.but(input=f16(*EIGHT)).breaks("dynamic-quant-rank", input=f16(1, *EIGHT)),
        call.breaks("dynamic-quant-mode", quant_mode="pertensor"),
        call.but(smooth_scales=f16(8)).breaks("dynamic-quant-smooth-scales", smooth_scales=bf16(8)),
        call.but(smooth_scales=f16(8)).breaks("dynamic-quant-smooth-scales", smooth_scales=f16(1, 8)),
        call.but(**ends(1, 2)).breaks("dynamic-quant-smooth-scales", **ends(1, 2, dtype=torch.int64)),
        call.but(input=f16(1024, 8), **ends(*range(1, 1025))).breaks(
            "dynamic-quant-smooth-scales", input=f16(1025, 8), **ends(*range(1, 1026))
        ),
        call.breaks("dynamic-quant-operands", input=f16(8)),
        call.breaks("dynamic-quant-operands", dst_type=torch.uint8),
        call.but(dst_type=torch.quint4x2).breaks("dynamic-quant-operands", input=f16(2, 12)),
        call.but(**ends(1, 2)).breaks("dynamic-quant-operands", smooth_scales=f16(3, 8)),
        call.but(**ends(1, 2)).breaks("dynamic-quant-group-index", **ends(2, 1)),
        call.but(**ends(2)).breaks("dynamic-quant-group-index", **ends(1)),
    ]


CASES = [
    DIVIDE.but(input=f32(2, 8)).breaks("quantize-input-dtype", input=f64(2, 8)),
    DIVIDE.but(input=f16(*EIGHT)).breaks("quantize-rank", input=f16(1, *EIGHT)),
    MULTIPLY.but(dtype=torch.quint4x2).breaks("quantize-output-dtype", div_mode=True),
    DIVIDE.but(scales=f16(8), dtype=torch.quint8).breaks("quantize-output-dtype", div_mode=False),
    DIVIDE.breaks("quantize-dividing", scales=f32(1, 8)),
    DIVIDE.but(input=bf16(2, 8), scales=bf16(8)).breaks("quantize-dividing", input=f16(2, 8)),
    DIVIDE.but(zero_points=i32(8)).breaks("quantize-dividing", zero_points=f32(8)),
    DIVIDE.but(input=bf16(2, 8), scales=bf16(8), zero_points=bf16(8)).breaks("quantize-dividing", zero_points=i8(8)),
    DIVIDE.breaks("quantize-dividing", input=f16(2, 8).nz),
    MULTIPLY.but(input=f32(2, 8)).breaks("quantize-multiplying", input=bf16(2, 8)),
    MULTIPLY.but(zero_points=f16(8)).breaks("quantize-multiplying", zero_points=i8(8)),
    MULTIPLY.but(input=f16(3, 2, 8), scales=f16(1, 1, 8)).breaks("quantize-multiplying", scales=f16(1, 8)),
    MULTIPLY.but(input=f16(8, 8, 8), axis=-2).breaks("quantize-multiplying", axis=-3),
    MULTIPLY.but(zero_points=f16(8)).breaks("quantize-zero-points-shape", zero_points=f16(1)),
    NZ.breaks("quantize-nz", input=f32(1, 128, 64).nz),
    NZ.breaks("quantize-nz", zero_points=f32(1)),
    NZ.breaks("quantize-nz", dtype=torch.qint8),
    DIVIDE.breaks("quantize-channels", scales=f32(2)),
    DIVIDE.but(axis=1).breaks("quantize-channels", axis=2),
    MULTIPLY.but(dtype=torch.quint4x2, scales=f16(1)).breaks("quantize-channels", input=f16(2, 12)),
    ANTI.but(scale=bf16(8)).breaks("anti-quant-dtype", scale=f16(8)),
    ANTI.but(offset=f32(8)).breaks("anti-quant-dtype", offset=bf16(8)),
    ANTI.but(dst_dtype=torch.bfloat16).breaks("anti-quant-dtype", dst_dtype=torch.float32),
    ANTI.but(x=i32(2, 1), src_dtype=torch.quint4x2).breaks("anti-quant-dtype", src_dtype=torch.int32),
    ANTI.but(x=i8(*EIGHT)).breaks("anti-quant-shape", x=i8(1, *EIGHT)),
    ANTI.breaks("anti-quant-shape", scale=f32(1, 8)),
    ANTI.but(offset=f32(8)).breaks("anti-quant-shape", offset=f32(1)),
    ANTI.breaks("anti-quant-operands", x=f16(2, 8)),
    ANTI.but(src_dtype=torch.int8).breaks("anti-quant-operands", x=i32(2, 1)),
    ANTI.but(scale=f32(1)).breaks("anti-quant-operands", scale=f32(2)),
    *dynamic("npu_dynamic_quant"),
    *dynamic("npu_dynamic_quant_asymmetric"),
    PARAM.breaks("trans-quant-param-dtype", scale=f16(8)),
    PARAM.but(offset=f32(8)).breaks("trans-quant-param-dtype", offset=bf16(8)),
    PARAM.breaks("trans-quant-param-layout", scale=f32(0)),
    PARAM.breaks("trans-quant-param-layout", scale=f32(8).strided),
    PARAM.breaks("trans-quant-param-layout", offset=f32(8).strided),
    PARAM.but(offset=f32(1)).breaks("trans-quant-param-layout", offset=f32()),
    PARAM.but(scale=f32(1, 8), offset=f32(1, 8)).breaks("trans-quant-param-layout", scale=f32(2, 8)),
    PARAM.breaks("trans-quant-param-operands", scale=f32(1, 1, 8)),
    PARAM.breaks("trans-quant-param-operands", offset=f32(2)),
    PARAM.but(round_mode=1).breaks("trans-quant-param-operands", round_mode=2),
    PACK.breaks("int4pack-layout", weight=i32(2, 8).transposed),
    PACK.breaks("int4pack-layout", weight=i32(0, 8)),
    PACK.breaks("int4pack-operand", weight=i8(2, 8)),
    PACK.breaks("int4pack-operand", weight=i32(8)),
    PACK.breaks("int4pack-operand", weight=i32(2, 12)),
]
