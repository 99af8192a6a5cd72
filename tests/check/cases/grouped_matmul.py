import torch
from described_calls import Call, bf16, f16, f32, f64, holding, i8, i32, i64

STACKED = Call(
    "npu_grouped_matmul", x=[f16(4, 16)], weight=[f16(2, 16, 8)], group_list=holding(1, 4), split_item=2, group_type=0
)
BF16 = STACKED.but(x=[bf16(4, 16)], weight=[bf16(2, 16, 8)])
LISTED = STACKED.but(weight=[f16(16, 8)] * 2)
APART = LISTED.but(x=[f16(2, 16)] * 2, group_list=None, split_item=0, group_type=-1)
INTS = LISTED.but(group_list=[1, 4], group_type=None)
DEPTH = STACKED.but(x=[f16(16, 4).transposed], weight=[f16(4, 8)], group_type=2)
WEIGHT_ONLY = STACKED.but(weight=[i8(2, 16, 8)], antiquant_scale=[f16(2, 8)], antiquant_offset=[f16(2, 8)])
GROUPS = STACKED.but(weight=[i32(2, 2, 8).transposed], antiquant_scale=[f16(2, 8, 8)])
INT8 = STACKED.but(x=[i8(4, 16)], weight=[i8(2, 16, 8)], scale=[f32(2, 8)], output_dtype=torch.float16)
TOKENS = INT8.but(per_token_scale=[f32(4)])
INT4 = INT8.but(x=[i32(4, 2)], weight=[i32(2, 16, 1)], scale=[i64(2, 8)])
MIXED = INT4.but(x=[i8(4, 16)], scale=[i64(2, 1, 8)], bias=[f32(2, 8)], per_token_scale=[f32(4, 1)])
INT8_INTS = INTS.but(x=[i8(4, 16)], weight=[i8(16, 8)] * 2, scale=[i64(8)] * 2)
ADD = Call("npu_grouped_matmul_add_", input=f32(2, 16, 8), x=f16(4, 16), weight=f16(4, 8), group_list=holding(1, 4))


def groups(count):
    return {"weight": [f16(count, 16, 8)], "group_list": holding(*[4] * count)}


def weights(count):
    return {"weight": [f16(16, 8)] * count, "group_list": holding(*[4] * count)}


CASES = [
    STACKED.but(**weights(128)).breaks("grouped-matmul-tensor-count", **weights(129)),
    STACKED.but(**groups(1024)).breaks("grouped-matmul-group-count", **groups(1025)),
    STACKED.but(weight=[f16(2, 16, 65535).huge]).unrun("grouped-matmul-width", weight=[f16(2, 16, 65536).huge]),
    STACKED.but(weight=[f16(2, 16, 65536).transposed]).unrun("grouped-matmul-width", weight=[f16(2, 16, 65536)]),
    STACKED.but(x=[f16(4, 65535)], weight=[f16(2, 65535, 2)]).breaks(
        "grouped-matmul-width", x=[f16(4, 65536)], weight=[f16(2, 65536, 2)]
    ),
    STACKED.breaks("grouped-matmul-transposed-x", x=[f16(4, 16).transposed]),
    LISTED.but(weight=[f16(16, 8).transposed] * 2).breaks(
        "grouped-matmul-transposed-weights", weight=[f16(16, 8).transposed, f16(16, 8)]
    ),
    STACKED.but(weight=[f16(2, 16, 16).nz]).breaks("grouped-matmul-format", x=[f16(4, 16).nz]),
    STACKED.but(x=[f32(4, 16)], weight=[f32(2, 16, 8)]).breaks(
        "grouped-matmul-dtype", x=[f64(4, 16)], weight=[f64(2, 16, 8)]
    ),
    WEIGHT_ONLY.breaks(
        "grouped-matmul-dtype", x=[f32(4, 16)], antiquant_scale=[f32(2, 8)], antiquant_offset=[f32(2, 8)]
    ),
    BF16.but(bias=[f32(2, 8)]).breaks("grouped-matmul-dtype", bias=[bf16(2, 8)]),
    INT8.breaks("grouped-matmul-dtype", scale=[bf16(2, 8)]),
    INT8.but(scale=[i64(2, 8)], output_dtype=None).breaks("grouped-matmul-dtype", scale=[f32(2, 8)]),
    INT4.breaks("grouped-matmul-dtype", scale=[f32(2, 8)]),
    WEIGHT_ONLY.breaks("grouped-matmul-dtype", antiquant_scale=[f32(2, 8)]),
    WEIGHT_ONLY.breaks("grouped-matmul-dtype", antiquant_offset=[f32(2, 8)]),
    STACKED.but(output_dtype=torch.float16).breaks("grouped-matmul-output-dtype", output_dtype=torch.float32),
    INTS.but(output_dtype=torch.float16).breaks("grouped-matmul-output-dtype", output_dtype=torch.float32),
    INT8.but(scale=None, output_dtype=torch.int32).breaks(
        "grouped-matmul-output-dtype", scale=[f32(2, 8)], output_dtype=torch.float32
    ),
    MIXED.but(offset=[f32(2, 1, 8)]).breaks("grouped-matmul-terms", x=[i32(4, 2)], bias=None, per_token_scale=None),
    INT4.breaks("grouped-matmul-terms", bias=[f32(2, 8)]),
    WEIGHT_ONLY.breaks("grouped-matmul-terms", antiquant_offset=None),
    LISTED.but(bias=[f16(8)] * 2).breaks("grouped-matmul-term-shape", bias=[f16(1, 8)] * 2),
    INT8.breaks("grouped-matmul-term-shape", scale=[f32(2, 1)]),
    WEIGHT_ONLY.breaks("grouped-matmul-term-shape", antiquant_scale=[f16(2, 2, 8)], antiquant_offset=[f16(2, 2, 8)]),
    GROUPS.breaks("grouped-matmul-int4-groups", antiquant_scale=[f16(2, 16, 8)]),
    GROUPS.but(weight=[i32(16, 1)] * 2, antiquant_scale=[f16(2, 8)] * 2).breaks(
        "grouped-matmul-int4-groups", antiquant_scale=[f16(2, 8), f16(4, 8)]
    ),
    STACKED.breaks("grouped-matmul-group-list-dtype", group_list=holding(1, 4, dtype=torch.int32)),
    INT8.but(group_list=holding((1, 3), (0, 1)), group_list_type=2).breaks(
        "grouped-matmul-group-list-type", x=[f16(4, 16)], weight=[f16(2, 16, 8)], scale=None
    ),
    APART.but(split_item=1).breaks("grouped-matmul-split-item", split_item=2),
    LISTED.breaks("grouped-matmul-split-item", split_item=1),
    STACKED.but(**groups(1)).breaks("grouped-matmul-weight-rank", **weights(1)),
    APART.breaks("grouped-matmul-weight-rank", weight=[f16(2, 16, 8)]),
    DEPTH.breaks("grouped-matmul-k-groups", x=[f16(16, 4)]),
    DEPTH.breaks("grouped-matmul-k-groups", weight=[f16(4, 8).transposed]),
    DEPTH.but(weight=[f16(2, 8)] * 2, group_list=None, split_item=0).breaks(
        "grouped-matmul-k-groups", bias=[f16(8)] * 2
    ),
    TOKENS.but(act_type=2).breaks("grouped-matmul-activation", act_type=3),
    STACKED.breaks("grouped-matmul-activation", act_type=1),
    TOKENS.breaks("grouped-matmul-per-token-scale", per_token_scale=[f16(4)]),
    TOKENS.breaks("grouped-matmul-per-token-scale", per_token_scale=[f32(4, 1)]),
    TOKENS.breaks("grouped-matmul-per-token-scale", scale=[i64(2, 8)], output_dtype=None),
    INT8.but(tuning_config=[4]).breaks("grouped-matmul-tuning-config", tuning_config=[5]),
    INTS.breaks("grouped-matmul-int-list", group_list=[1, 3]),
    INTS.breaks("grouped-matmul-int-list", group_list=[4], weight=[f16(16, 8)]),
    INTS.but(x=[f16(1, 16), f16(3, 16)]).breaks("grouped-matmul-int-list", split_item=0),
    INTS.breaks("grouped-matmul-int-list", weight=[f16(2, 16, 8)]),
    INT8_INTS.breaks("grouped-matmul-int-list-ignores", per_token_scale=[f32(4)]),
    INTS.breaks("grouped-matmul-int-list-ignores", act_type=1),
    INTS.but(group_list=[0, 4]).breaks("grouped-matmul-int-list-ignores", group_list_type=1),
    STACKED.but(split_item=3).breaks("grouped-matmul-options", split_item=4),
    TOKENS.but(act_type=5).breaks("grouped-matmul-options", act_type=6),
    STACKED.breaks("grouped-matmul-options", group_list_type=3),
    STACKED.breaks("grouped-matmul-options", group_type=1),
    APART.breaks("grouped-matmul-options", group_list=holding(2, 4)),
    APART.but(x=[f16(1, 1, 1, 1, 2, 16)] * 2).breaks("grouped-matmul-ranks", x=[f16(1, 1, 1, 1, 1, 2, 16)] * 2),
    STACKED.breaks("grouped-matmul-ranks", x=[f16(1, 4, 16)]),
    LISTED.breaks("grouped-matmul-ranks", weight=[f16(1, 16, 8)] * 2),
    LISTED.breaks("grouped-matmul-lists", bias=[f16(8)]),
    TOKENS.breaks("grouped-matmul-lists", per_token_scale=[f32(4)] * 2),
    LISTED.breaks("grouped-matmul-lists", weight=[f16(16, 8), f16(16, 16)]),
    STACKED.breaks("grouped-matmul-modes", weight=[bf16(2, 16, 8)]),
    STACKED.breaks("grouped-matmul-modes", scale=[f32(2, 8)]),
    STACKED.breaks("grouped-matmul-modes", antiquant_scale=[f16(2, 8)]),
    GROUPS.breaks("grouped-matmul-modes", antiquant_scale=[f16(2, 3, 8)]),
    GROUPS.breaks("grouped-matmul-modes", antiquant_offset=[f16(2, 8)]),
    STACKED.breaks("grouped-matmul-group-list", group_list=None),
    STACKED.breaks("grouped-matmul-group-list", group_list=holding(1, 2, 4)),
    STACKED.breaks("grouped-matmul-group-list", group_list=holding(4, 1)),
    LISTED.but(x=[f16(1, 16), f16(3, 16)]).breaks("grouped-matmul-group-list", group_list=holding(2, 4)),
    ADD.breaks("grouped-matmul-add-dtype", x=f32(4, 16), weight=f32(4, 8)),
    ADD.breaks("grouped-matmul-add-dtype", input=f16(2, 16, 8)),
    ADD.breaks("grouped-matmul-add-dtype", group_list=holding(1, 4, dtype=torch.int32)),
    ADD.breaks("grouped-matmul-add-sizes", group_list=holding(1, 3), group_list_type=1),
]
