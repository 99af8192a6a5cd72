import pytest
import torch
from op_checks import HALF_TYPES, assert_identical, assert_rounded, each_dtype, normal, rejected_by, uniform, wide
from test_grouped_matmul import ACTIVATIONS, by_sizes, grouped

SIZES = [3, 0, 14, 1]
GROUPS, M, K, N = len(SIZES), sum(SIZES), 96, 24
GROUP_OF_ROW = torch.arange(GROUPS).repeat_interleave(torch.tensor(SIZES))

each_order = pytest.mark.parametrize("transposed", [False, True])


def integers(shape, bits=8):
    return torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), shape, dtype=torch.int8)


def packed(values):
    nibbles = (values.long() & 15).unflatten(-1, (-1, 8))
    return (nibbles << torch.arange(0, 32, 4)).sum(-1).int()


def stored(weight, bits, transposed):
    pack = packed if bits == 4 else torch.Tensor.contiguous
    return pack(weight.mT).mT if transposed else pack(weight)


def packed_scale(scale):
    return scale.view(torch.int32).long() & 0xFFFFFFFF


def products(x, weight):
    return (wide(x).unsqueeze(1) @ wide(weight)[GROUP_OF_ROW]).squeeze(1)


def each_row(term):
    return wide(term)[GROUP_OF_ROW]


def along_depth(term):
    """[groups, blocks, n] as [groups, k, n]."""
    return wide(term).repeat_interleave(K // term.shape[1], 1)


@each_order
def test_int32_output_is_exact(transposed):
    x, weight = integers((M, K)), integers((GROUPS, K, N))
    x[0], weight[0, :, 0] = -128, -128
    bias = torch.randint(-999, 999, (GROUPS, N), dtype=torch.int32)
    y = by_sizes(x, [stored(weight, 8, transposed)], SIZES, bias=[bias], output_dtype=torch.int32)
    assert_identical(y, (products(x, weight) + each_row(bias)).int())


def test_int8_output_rounds_adds_the_packed_offset_and_saturates():
    x, weight = integers((M, K), 4), integers((GROUPS, K, N), 4)
    scale, offset = 2.0 ** torch.randint(-3, 1, (GROUPS, N)), torch.randint(-20, 20, (GROUPS, N))
    y = by_sizes(x, [*weight], SIZES, scale=[*(packed_scale(scale) | (offset & 511) << 37)])
    assert_identical(y, (products(x, weight) * each_row(scale) + each_row(offset)).round().clamp(-128, 127).char())


@each_dtype(dtypes=HALF_TYPES)
@pytest.mark.parametrize("bias_dtype", [torch.int32, torch.float32])
@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize("scale_shape", [(GROUPS, N), (GROUPS,)], ids=["channel", "tensor"])
def test_int8_products_are_scaled(scale_shape, per_token, bias_dtype, dtype):
    x, weight, bias = integers((M, K)), integers((GROUPS, K, N)), normal((GROUPS, N), std=99).to(bias_dtype)
    scale = uniform(scale_shape, 1e-3, 1e-2, torch.bfloat16 if dtype == torch.bfloat16 else torch.float32)
    tokens = uniform(M, 0.5, 2)
    factor = each_row(scale.view(GROUPS, -1)) * (wide(tokens)[:, None] if per_token else 1)
    terms = products(x, weight) * factor, each_row(bias) * (factor if bias_dtype == torch.int32 else 1)
    keywords = {"scale": [scale], "bias": [bias], "per_token_scale": [tokens] if per_token else None}
    y = by_sizes(x, [weight], SIZES, output_dtype=dtype, **keywords)
    assert_rounded(y, sum(terms), dtype, magnitude=terms[0].abs() + terms[1].abs())


@pytest.mark.parametrize("act_type", ACTIVATIONS)
def test_activation_follows_the_scales(act_type):
    x, weight, scale, tokens = integers((M, K)), integers((GROUPS, K, N)), uniform((GROUPS, N), 0, 1e-4), normal(M)
    keywords = {"scale": [scale], "per_token_scale": [tokens], "act_type": act_type, "output_dtype": torch.float16}
    exact = products(x, weight) * each_row(scale) * wide(tokens)[:, None]
    y = by_sizes(x, [weight], SIZES, **keywords)
    assert_rounded(y, ACTIVATIONS[act_type](exact), torch.float16, magnitude=exact.abs(), ulps=8)


@each_dtype(dtypes=HALF_TYPES)
@each_order
@pytest.mark.parametrize(("bits", "blocks"), [(8, 1), (4, 1), (4, 3), (4, 12)])
def test_weight_only(bits, blocks, transposed, dtype):
    x, weight, bias = normal((M, K), dtype), integers((GROUPS, K, N), bits), normal((GROUPS, N))
    scale, offset = (normal((GROUPS, blocks, N), dtype, std=0.1) for _ in range(2))
    exact = products(x, (weight + along_depth(offset)) * along_depth(scale)) + each_row(bias)
    terms = products(x.abs(), (wide(weight).abs() + 1) * along_depth(scale).abs()) + each_row(bias).abs()
    arguments = {"weight": stored(weight, bits, transposed), "bias": bias}
    arguments |= {"antiquant_scale": scale.squeeze(1), "antiquant_offset": offset.squeeze(1)}
    y = by_sizes(x, sizes=SIZES, **{name: [tensor] for name, tensor in arguments.items()})
    assert_rounded(y, exact, dtype, magnitude=terms)
    ys = grouped(list(x.split(SIZES)), group_type=-1, **{name: [*tensor] for name, tensor in arguments.items()})
    assert_identical(torch.cat(ys), y)


@each_order
@pytest.mark.parametrize("blocks", [1, 3])
def test_int4_by_int4(blocks, transposed):
    x, weight, tokens = integers((M, K), 4), integers((GROUPS, K, N), 4), uniform(M, 0.5, 2)
    scale = normal((GROUPS, blocks, N))
    keywords = {"scale": [packed_scale(scale)], "per_token_scale": [tokens], "output_dtype": torch.float16}
    y = by_sizes(packed(x), [stored(weight, 4, transposed)], SIZES, **keywords)
    scaled, factor = weight * along_depth(scale), wide(tokens)[:, None]
    assert_rounded(y, products(x, scaled) * factor, torch.float16, magnitude=products(x.abs(), scaled.abs()) * factor)


@pytest.mark.parametrize(("blocks", "has_bias", "has_offset"), [(3, True, False), (3, False, False), (1, True, True)])
def test_int8_by_int4_with_the_prescribed_bias(blocks, has_bias, has_offset):
    x, weight, tokens = integers((M, K)), integers((GROUPS, K, N), 4), uniform((M, 1), 0.5, 2)
    scale, offset = normal((GROUPS, blocks, N), std=0.1), normal((GROUPS, 1, N), std=0.1)
    scaled = weight * along_depth(scale)
    keywords = {"scale": [packed_scale(scale)], "per_token_scale": [tokens], "output_dtype": torch.float16}
    keywords |= {"bias": [8 * scaled.sum(1).float()] if has_bias else None, "offset": [offset] if has_offset else None}
    y = by_sizes(x, [packed(weight)], SIZES, **keywords)
    exact = products(x, scaled + has_offset * wide(offset)) * wide(tokens)
    terms = products(wide(x).abs() + 16, scaled.abs() + wide(offset).abs()) * wide(tokens)
    assert_rounded(y, exact, torch.float16, magnitude=terms)


X, WEIGHT, SCALE = integers((M, K)), integers((GROUPS, K, N)), torch.ones(GROUPS, N)
GOOD = {"x": X, "weight": [WEIGHT], "sizes": SIZES, "scale": [SCALE], "output_dtype": torch.float16}
WEIGHT_ONLY = {"x": X.half(), "scale": None, "antiquant_scale": [SCALE]}
BAD = {
    "no_scale": {"scale": None},
    "scale_columns": {"scale": [SCALE[:, 1:]]},
    "scale_dtype": {"scale": [SCALE.int()]},
    "blocks_of_int8": {"scale": [torch.ones(GROUPS, 3, N)]},
    "scaled_int32": {"output_dtype": torch.int32},
    "output_dtype": {"output_dtype": torch.int64},
    "activation_of_integers": {"output_dtype": torch.int8, "act_type": 1},
    "token_count": {"per_token_scale": [torch.ones(M + 1)]},
    "floating_weight": {"weight": [WEIGHT.half()]},
    "int4_by_int8": {"x": packed(X)},
    "packed_depth": {"weight": [packed(WEIGHT)[:, 1:]]},
    "antiquant_of_integers": {"antiquant_scale": [SCALE]},
    "no_antiquant_scale": WEIGHT_ONLY | {"antiquant_scale": None},
    "uneven_blocks": WEIGHT_ONLY | {"antiquant_scale": [torch.ones(GROUPS, 5, N)]},
    "no_blocks": WEIGHT_ONLY | {"antiquant_scale": [torch.ones(GROUPS, 0, N)]},
    "empty_blocks": WEIGHT_ONLY
    | {"x": X[:, :0].half(), "weight": [WEIGHT[:, :0]], "antiquant_scale": [torch.ones(GROUPS, 2, N)]},
    "offset_blocks": WEIGHT_ONLY | {"antiquant_offset": [torch.ones(GROUPS, 3, N)]},
}


@pytest.mark.parametrize("case", BAD)
def test_rejects(case):
    with rejected_by("npu_grouped_matmul: expected"):
        by_sizes(**GOOD | BAD[case])
