from described_calls import Call, bf16, f16, f32, f64, i8, i64

PLAIN = Call("npu_transpose_batchmatmul", input=f16(2, 3, 16), weight=f16(2, 16, 16))
CUBES = PLAIN.but(input=f16(16, 16, 16), weight=f16(16, 16, 16))
SCALED = PLAIN.but(scale=i64(32))


def sized(batch, k, n):
    return {"input": f16(batch, 1, k).huge, "weight": f16(batch, k, n).huge}


def rows_first(batch, k):
    return {"input": f16(1, batch, k).huge, "weight": f16(batch, k, 16).huge, "perm_x1": [1, 0, 2]}


CASES = [
    CUBES.but(perm_x1=[1, 0, 2]).breaks("transpose-bmm-permutation", perm_x1=[0, 2, 1]),
    CUBES.but(perm_x2=[0, 1, 2]).breaks("transpose-bmm-permutation", perm_x2=[0, 2, 1]),
    CUBES.but(perm_y=[1, 0, 2]).breaks("transpose-bmm-permutation", perm_y=[0, 1, 2]),
    PLAIN.breaks("transpose-bmm-alignment", **sized(2, 24, 16)),
    PLAIN.breaks("transpose-bmm-alignment", **sized(2, 16, 24)),
    PLAIN.but(**sized(65535, 16, 16)).unrun("transpose-bmm-size", **sized(65536, 16, 16)),
    PLAIN.but(**sized(2, 65520, 16)).unrun("transpose-bmm-size", **sized(2, 65536, 16)),
    PLAIN.but(**sized(2, 16, 65520)).unrun("transpose-bmm-size", **sized(2, 16, 65536)),
    PLAIN.but(**rows_first(127, 512)).unrun("transpose-bmm-size", **rows_first(128, 512)),
    PLAIN.but(**sized(4095, 16, 16), scale=i64(65520)).unrun(
        "transpose-bmm-size", **sized(4096, 16, 16), scale=i64(65536)
    ),
    PLAIN.breaks("transpose-bmm-empty", input=f16(2, 0, 16)),
    PLAIN.but(input=f32(2, 3, 16), weight=f32(2, 16, 16)).breaks(
        "transpose-bmm-dtype", input=f64(2, 3, 16), weight=f64(2, 16, 16)
    ),
    PLAIN.breaks("transpose-bmm-bias", bias=f16(16)),
    SCALED.breaks("transpose-bmm-scale", scale=f32(32)),
    SCALED.breaks("transpose-bmm-scale", scale=i64(1)),
    SCALED.breaks("transpose-bmm-scale", input=bf16(2, 3, 16), weight=bf16(2, 16, 16)),
    SCALED.breaks("transpose-bmm-scale", batch_split_factor=2),
    PLAIN.but(batch_split_factor=2).breaks("transpose-bmm-split-factor", batch_split_factor=4),
    PLAIN.breaks("transpose-bmm-operands", input=i8(2, 3, 16), weight=i8(2, 16, 16)),
    PLAIN.breaks("transpose-bmm-operands", input=f16(3, 16)),
    PLAIN.breaks("transpose-bmm-operands", input=f16(2, 3, 32)),
    PLAIN.breaks("transpose-bmm-operands", perm_x1=[1, 1, 2]),
    PLAIN.breaks("transpose-bmm-operands", batch_split_factor=0),
]
