from described_calls import Call, bf16, f16, f32, i8, i32, i64

HALF = Call("npu_weight_quant_batchmatmul", x=f16(2, 128), weight=i8(128, 64), antiquant_scale=f16(64))
BF16 = HALF.but(x=bf16(2, 128), antiquant_scale=bf16(64))
GROUPS = HALF.but(antiquant_scale=f16(2, 64), antiquant_group_size=64)
REQUANTIZED = HALF.but(quant_scale=f32(64), quant_offset=f32(64))
ENCODED = HALF.but(weight=i8(128, 64).transposed, antiquant_scale=i64(64))
NZ = HALF.but(weight=i8(128, 64).nz)
NZ_GROUPS = GROUPS.but(weight=i32(128, 8).nz)
WIDE = HALF.but(x=f16(2, 2), weight=i8(2, 65535), antiquant_scale=f16(1))

CASES = [
    HALF.breaks("weight-quant-rank", x=f16(1, 2, 128)),
    WIDE.breaks("weight-quant-size", weight=i8(2, 65536).transposed),
    WIDE.but(x=f16(2, 65535), weight=i8(65535, 2)).breaks("weight-quant-size", x=f16(2, 65536), weight=i8(65536, 2)),
    WIDE.but(x=f16(65535, 2).transposed, weight=i8(2, 2)).breaks("weight-quant-size", x=f16(65536, 2).transposed),
    HALF.but(x=f16(1, 128)).breaks("weight-quant-empty", x=f16(0, 128)),
    HALF.breaks("weight-quant-dtype", x=f32(2, 128), antiquant_scale=f32(64)),
    HALF.breaks("weight-quant-dtype", antiquant_scale=f32(64)),
    HALF.but(antiquant_offset=f16(64)).breaks("weight-quant-dtype", antiquant_offset=i32(64)),
    ENCODED.but(antiquant_offset=i32(64)).breaks("weight-quant-dtype", antiquant_offset=f16(64)),
    HALF.but(bias=f16(64)).breaks("weight-quant-dtype", bias=f32(64)),
    BF16.but(bias=f32(64)).breaks("weight-quant-dtype", bias=bf16(64)),
    REQUANTIZED.breaks("weight-quant-dtype", quant_scale=f16(64)),
    REQUANTIZED.breaks("weight-quant-dtype", quant_offset=f16(64)),
    NZ.breaks("weight-quant-format", x=f16(2, 128).nz),
    HALF.but(x=f16(2, 128).transposed).breaks("weight-quant-strides", x=f16(2, 128).strided),
    HALF.breaks("weight-quant-strides", weight=i8(128, 64).strided),
    GROUPS.but(weight=i8(128, 64).transposed, antiquant_scale=f16(2, 64).transposed).breaks(
        "weight-quant-strides", weight=i8(128, 64)
    ),
    HALF.breaks("weight-quant-strides", antiquant_offset=f16(64).strided),
    HALF.breaks("weight-quant-strides", bias=f16(64).strided),
    HALF.but(weight=i32(16, 64).transposed).breaks("weight-quant-int4-layout", weight=i32(16, 64)),
    HALF.but(weight=i32(128, 8)).breaks("weight-quant-int4-layout", weight=i32(128, 8).transposed),
    WIDE.but(x=f16(2, 8), weight=i32(1, 2).transposed).breaks("weight-quant-int4-layout", weight=i32(1, 1).transposed),
    GROUPS.but(antiquant_group_size=96).breaks("weight-quant-group-size", antiquant_group_size=80),
    GROUPS.breaks("weight-quant-group-size", antiquant_group_size=128, antiquant_scale=f16(1, 64)),
    HALF.but(antiquant_scale=f16(1, 1)).breaks("weight-quant-shape", antiquant_scale=f16()),
    GROUPS.breaks("weight-quant-shape", antiquant_scale=f16(64)),
    HALF.but(antiquant_offset=f16(64)).breaks("weight-quant-shape", antiquant_offset=f16(1, 64)),
    HALF.but(quant_scale=f32(1, 64)).breaks("weight-quant-shape", quant_scale=f32(1, 1)),
    REQUANTIZED.breaks("weight-quant-shape", quant_offset=f32(1)),
    HALF.but(bias=f16(1, 64)).breaks("weight-quant-shape", bias=f16(1)),
    ENCODED.but(x=f16(96, 128)).breaks("weight-quant-int64-scale", x=f16(97, 128)),
    ENCODED.breaks("weight-quant-int64-scale", weight=i8(128, 64)),
    ENCODED.breaks("weight-quant-int64-scale", x=f16(2, 96), weight=i8(96, 64).transposed),
    ENCODED.breaks("weight-quant-int64-scale", antiquant_scale=i64(1)),
    ENCODED.breaks("weight-quant-int64-scale", quant_scale=f32(64)),
    NZ.breaks("weight-quant-nz", quant_scale=f32(64)),
    NZ.breaks("weight-quant-nz", antiquant_scale=f16(1)),
    HALF.but(weight=i32(16, 64).transposed.nz).breaks("weight-quant-nz", weight=i32(128, 8).nz),
    NZ_GROUPS.breaks("weight-quant-nz", antiquant_group_size=32, antiquant_scale=f16(4, 64)),
    HALF.breaks("weight-quant-operands", weight=f16(128, 64)),
    HALF.breaks("weight-quant-operands", weight=i8(127, 64)),
    HALF.breaks("weight-quant-operands", antiquant_scale=f16(2, 64)),
    REQUANTIZED.breaks("weight-quant-options", quant_scale=None),
    HALF.but(inner_precise=1).breaks("weight-quant-options", inner_precise=2),
]
