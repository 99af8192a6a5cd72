import torch
from described_calls import Call, bf16, f16, f32, i8, i32, i64

INT8 = Call("npu_quant_matmul", x1=i8(2, 32), x2=i8(32, 16), scale=f32(16))
HALF = INT8.but(output_dtype=torch.float16)
BF16 = INT8.but(output_dtype=torch.bfloat16)
TOKENS = HALF.but(pertoken_scale=f32(2))
BLOCKS = BF16.but(x1=i8(2, 256), x2=i8(256, 256), scale=f32(2, 2), pertoken_scale=f32(2, 2))
INT4 = HALF.but(x1=i32(2, 4), x2=i32(32, 2))
INT4_GROUPS = INT4.but(
    x1=i32(2, 128), x2=i32(128, 256).transposed, scale=f32(4, 256), offset=f16(4, 256), pertoken_scale=f32(2, 1)
)
MIXED = TOKENS.but(x2=i32(32, 2), scale=i64(16), offset=f32(16))
MIXED_GROUPS = MIXED.but(
    x1=i8(2, 512), x2=i32(512, 2), scale=i64(2, 16), pertoken_scale=f32(2, 1), group_sizes=[0, 0, 256]
)

CASES = [
    BF16.but(x2=i8(32, 65535), scale=f32(1)).breaks("quant-matmul-width", x2=i8(32, 65536)),
    BF16.but(x2=i8(32, 65536).transposed, scale=f32(1)).breaks("quant-matmul-width", x2=i8(32, 65536).nz),
    BF16.but(x1=i8(2, 65535), x2=i8(65535, 16)).breaks("quant-matmul-width", x1=i8(2, 65536), x2=i8(65536, 16)),
    BF16.but(x1=i8(65536, 32)).breaks("quant-matmul-width", x1=i8(65536, 32).transposed),
    INT4.but(x2=i32(32, 8191), scale=f32(1)).breaks("quant-matmul-width", x2=i32(32, 8192)),
    INT8.but(x1=i8(1, 1, 1, 1, 2, 32)).breaks("quant-matmul-rank", x1=i8(1, 1, 1, 1, 1, 2, 32)),
    INT8.but(x1=i8(1, 32)).breaks("quant-matmul-empty", x1=i8(0, 32)),
    INT8.but(x2=i8(32, 1), scale=f32(1)).breaks("quant-matmul-empty", x2=i8(32, 0)),
    INT8.but(x2=i8(32, 16).nz).breaks("quant-matmul-format", x1=i8(2, 32).nz),
    INT4.breaks("quant-matmul-operand-dtypes", x2=i8(32, 16)),
    INT8.but(output_dtype=torch.int32).breaks("quant-matmul-output-dtype", output_dtype=torch.float32),
    TOKENS.breaks("quant-matmul-output-dtype", output_dtype=None),
    INT4.breaks("quant-matmul-output-dtype", output_dtype=torch.int8),
    HALF.but(scale=i64(16)).breaks("quant-matmul-scale-dtype", output_dtype=torch.bfloat16),
    BF16.but(scale=bf16(16)).breaks("quant-matmul-scale-dtype", output_dtype=torch.float16),
    TOKENS.breaks("quant-matmul-scale-dtype", scale=f16(16)),
    TOKENS.breaks("quant-matmul-scale-dtype", scale=i64(16)),
    MIXED.breaks("quant-matmul-scale-dtype", scale=f32(16)),
    BF16.but(bias=f32(16)).breaks("quant-matmul-bias-dtype", output_dtype=torch.float16),
    TOKENS.but(bias=f16(16)).breaks("quant-matmul-bias-dtype", bias=bf16(16)),
    INT8.but(bias=i32(16)).breaks("quant-matmul-bias-shape", bias=i32(1, 16)),
    INT8.but(x1=i8(3, 2, 32), bias=i32(3, 1, 16)).breaks("quant-matmul-bias-shape", bias=i32(1, 1, 16)),
    TOKENS.breaks("quant-matmul-pertoken-dtype", pertoken_scale=f16(2)),
    TOKENS.breaks("quant-matmul-pertoken-shape", pertoken_scale=f32(2, 1)),
    TOKENS.but(x1=i8(3, 2, 32)).breaks("quant-matmul-pertoken-shape", pertoken_scale=f32(6)),
    INT8.breaks("quant-matmul-scale-shape", scale=f32(1, 16)),
    INT8.but(offset=f32(16)).breaks("quant-matmul-offset", output_dtype=torch.float16),
    INT8.but(offset=f32(1)).breaks("quant-matmul-offset", offset=f16(1)),
    BLOCKS.breaks("quant-matmul-block-size", scale=f32(2, 4)),
    INT4.breaks("quant-matmul-int4-layout", x1=i32(2, 4).transposed),
    INT4.breaks("quant-matmul-int4-layout", x2=i32(1, 32, 2)),
    INT4.but(x2=i32(4, 16).transposed).breaks("quant-matmul-int4-layout", x2=i32(4, 16)),
    INT4_GROUPS.breaks("quant-matmul-int4-groups", x2=i32(128, 128).transposed, scale=f32(4, 128), offset=f16(4, 128)),
    INT4_GROUPS.breaks("quant-matmul-int4-groups", scale=f32(8, 256), offset=f16(8, 256)),
    INT4_GROUPS.breaks("quant-matmul-int4-groups", offset=None),
    INT4_GROUPS.breaks("quant-matmul-int4-groups", bias=f32(256)),
    MIXED.breaks("quant-matmul-int8-by-int4", x1=i8(2, 32).transposed),
    MIXED.but(x1=i8(2, 29576), x2=i32(29576, 2)).breaks("quant-matmul-int8-by-int4", x1=i8(2, 29578), x2=i32(29578, 2)),
    MIXED.breaks("quant-matmul-int8-by-int4", pertoken_scale=None),
    MIXED.breaks("quant-matmul-int8-by-int4", offset=None),
    MIXED.breaks("quant-matmul-int8-by-int4", bias=f32(16)),
    MIXED_GROUPS.breaks("quant-matmul-int8-by-int4", x1=i8(2, 384), x2=i32(384, 2)),
    MIXED_GROUPS.breaks("quant-matmul-int8-by-int4", group_sizes=None),
    INT8.breaks("quant-matmul-operands", x1=f16(2, 32)),
    INT8.breaks("quant-matmul-operands", x1=i8(32)),
    INT8.breaks("quant-matmul-operands", x2=i8(33, 16)),
    INT8.but(x1=i8(3, 2, 32), x2=i8(1, 32, 16)).breaks("quant-matmul-operands", x2=i8(2, 32, 16)),
    INT8.breaks("quant-matmul-channels", scale=f32(2)),
    INT8.breaks("quant-matmul-channels", offset=f32(2)),
    INT8.breaks("quant-matmul-channels", bias=i32(1, 1, 16)),
    INT4_GROUPS.breaks("quant-matmul-channels", offset=f16(2, 256)),
    TOKENS.breaks("quant-matmul-int32-output", output_dtype=torch.int32),
    MIXED_GROUPS.breaks("quant-matmul-group-sizes", group_sizes=[0, 256]),
    MIXED_GROUPS.breaks("quant-matmul-group-sizes", group_sizes=[0, -1, 256]),
]
