"""npu_kv_rmsnorm_rope_cache and its second version."""

import itertools
import math
import random

import pytest
import torch
from op_checks import (
    arrange,
    assert_identical,
    assert_rounded,
    each_dtype,
    each_layout,
    normal,
    rejected_by,
    to_device,
    uniform,
    wide,
)

import torch_npu

MODES = ["Norm", "PA", "PA_BNSD", "PA_NZ", "PA_BLK_BNSD", "PA_BLK_NZ"]
BATCH, LENGTH, BLOCKS, BLOCK_SIZE, POSITIONS = 2, 5, 6, 3, 7
EPSILON = 0.01
CACHES = {"k_cache": ("k_rope_scale", "k_rope_offset"), "ckv_cache": ("c_kv_scale", "c_kv_offset")}

each_mode = pytest.mark.parametrize("mode", MODES)
each_form = pytest.mark.parametrize("with_v", [False, True])


def arguments(mode, dtype=torch.float16, with_v=False, sizes=(64, 32), quantized=()):
    """On the CPU. `sizes` are those of the normalised and the rotated part."""
    heads, (latent, rope) = 2 if with_v else 1, sizes
    lead = (BATCH, heads, LENGTH)
    if mode == "Norm":
        slots, index = (BATCH + 1, heads, POSITIONS), [[6, 0, -1, 2, 3], [0, 1, 2, 6, 4]]
    else:
        slots = (BLOCKS, BLOCK_SIZE, heads)
        index = [15, 3, -1, 7] if "BLK" in mode else [17, 0, -1, 4, 5, 9, 3, 12, 1, 8]
    args = {
        "kv": normal((*lead, latent if with_v else latent + rope), dtype),
        "gamma": normal(latent, dtype),
        "cos": normal((*lead, rope), dtype),
        "sin": normal((*lead, rope), dtype),
        "index": torch.tensor(index),
        "v": normal((*lead, 96), dtype) if with_v else None,
        "epsilon": EPSILON,
        "cache_mode": mode,
    }
    for name, size in zip(CACHES, (latent, 96) if with_v else (rope, latent), strict=True):
        args[name] = torch.randint(-99, 99, (*slots, size)).to(torch.int8 if name in quantized else dtype)
        if name in quantized:
            scale, offset = CACHES[name]
            args[scale] = uniform((heads, size) if with_v else size, -60, 60)
            args[offset] = uniform(size, -9, 9) if with_v else None
    return args


def on_device(args):
    return {name: to_device(value) for name, value in args.items()}


def exact_tokens(args):
    """k and c in fp64, each with the size of the terms that it is a sum of."""
    kv, gamma, cos, sin = (wide(args[name]) for name in ("kv", "gamma", "cos", "sin"))
    x, width = kv[..., : len(gamma)], cos.shape[-1]
    x = x / (x.square().mean(-1, keepdim=True) + EPSILON).sqrt() * gamma
    rope, rest = (kv[..., len(gamma) :], x[..., :0]) if args["v"] is None else (x[..., :width], x[..., width:])
    even, odd = rope[..., 0::2], rope[..., 1::2]
    along, across = torch.cat([even, odd], -1) * cos, torch.cat([-odd, even], -1) * sin
    k, k_terms = torch.cat([along + across, rest], -1), torch.cat([along.abs() + across.abs(), rest.abs()], -1)
    c = x if args["v"] is None else wide(args["v"])
    return (k, k_terms), (c, c.abs())


def stored(args, name, tokens):
    """The named cache in fp64, with `tokens` written to it one by one."""
    cache, mode, index = (
        wide(args[name]).clone(memory_format=torch.contiguous_format),
        args["cache_mode"],
        args["index"],
    )
    entries = index.reshape(BATCH, -1).tolist()
    for sequence, position in itertools.product(range(BATCH), range(tokens.shape[2])):
        token, entry = (
            tokens[sequence, :, position],
            entries[sequence][position // (BLOCK_SIZE if "BLK" in mode else 1)],
        )
        block, place = entry // BLOCK_SIZE, (position if "BLK" in mode else entry) % BLOCK_SIZE
        if entry < 0:
            continue
        if mode == "Norm":
            cache[sequence, :, entry] = token
        elif "NZ" in mode:
            width = 32 if args[name].dtype == torch.int8 else 16
            cache[block].view(-1, BLOCK_SIZE, width)[:, place] = token.reshape(-1, width)
        else:
            cache[block, place] = token
    return cache


def check(args):
    given = on_device(args)
    before = {name: value.cpu().clone() if isinstance(value, torch.Tensor) else value for name, value in args.items()}
    results = torch_npu.npu_kv_rmsnorm_rope_cache(**given, is_output_kv=True)
    for name, cache, out, (exact, terms) in zip(CACHES, results[:2], results[2:], exact_tokens(before), strict=True):
        assert cache is given[name]
        assert_rounded(out, exact, args["kv"].dtype, magnitude=terms, ulps=8)
        scale, offset = (args.get(each) for each in CACHES[name])
        if scale is None:
            assert_identical(wide(cache), stored(before, name, wide(out)))
        else:
            levels = (exact.transpose(1, 2) * scale + (0 if offset is None else offset)).transpose(1, 2)
            # Half a level of rounding, and fp32 arithmetic on terms of up to a thousand levels.
            assert (wide(cache) - stored(before, name, levels.clamp(-128, 127))).abs().max() <= 0.5 + 1e-3


@each_dtype()
@each_mode
@each_form
def test_modes(dtype, mode, with_v):
    check(arguments(mode, dtype, with_v))


@each_mode
@each_form
@pytest.mark.parametrize("quantized", [("k_cache",), ("ckv_cache",), tuple(CACHES)], ids="+".join)
def test_int8_caches_take_the_unrounded_tokens(mode, with_v, quantized):
    check(arguments(mode, torch.bfloat16, with_v, quantized=quantized))


@each_form
@pytest.mark.parametrize("sizes", [(512, 64), (2, 2), (19, 6), (67, 34), (5, 0)], ids=str)
def test_sizes(with_v, sizes):
    check(arguments("PA", torch.bfloat16, with_v, sizes))


def test_tables_broadcast():
    args = arguments("Norm", with_v=True)
    check(args | {name: args[name][:, :1, :1] for name in ("cos", "sin")})


@each_layout
@pytest.mark.parametrize("mode", ["Norm", "PA"])
def test_strided_tensors(layout, mode):
    args = arguments(mode, with_v=mode == "Norm")
    names = ["kv", "gamma", "cos", "sin", "v", *([] if layout == "expanded" else CACHES)]
    check(args | {name: arrange(args[name], layout) for name in names if args[name] is not None})


def test_nz_blocks_may_lie_apart():
    args = arguments("PA_NZ")
    pool = torch.stack([args["k_cache"]] * 2, 1).npu()
    check(args | {"k_cache": pool[:, 1]})
    assert_identical(pool[:, 0], args["k_cache"])


def test_a_cache_in_a_private_format():
    torch_npu.npu.config.allow_internal_format = True
    args = arguments("PA")
    check(args | {"ckv_cache": torch_npu.npu_format_cast(args["ckv_cache"].npu(), 29)})


@each_mode
def test_no_tokens(mode):
    args = arguments(mode)
    args |= {name: args[name][:, :, :0] for name in ("kv", "cos", "sin")} | {"index": args["index"][:0]}
    *caches, k, c = torch_npu.npu_kv_rmsnorm_rope_cache(**on_device(args))
    assert (k.shape, c.shape) == ((BATCH, 1, 0, 32), (BATCH, 1, 0, 64))
    for name, cache in zip(CACHES, caches, strict=True):
        assert_identical(cache, args[name])


def test_the_second_version_and_its_functional_form():
    args = arguments("PA_NZ", with_v=True, quantized=["k_cache"])
    *caches, k, c = torch_npu.npu_kv_rmsnorm_rope_cache(**on_device(args))
    given = on_device(args)
    results = torch_npu.npu_kv_rmsnorm_rope_cache_v2_functional(**given)
    assert_identical(given["k_cache"], args["k_cache"])
    results += (*torch_npu.npu_kv_rmsnorm_rope_cache_v2(**given, k_cache_dtype=torch.int8), *map(given.get, CACHES))
    for actual, expected in zip(results, [k, c, *caches] * 2, strict=True):
        assert_identical(actual, expected)
    assert results[1].data_ptr() != given["v"].data_ptr()
    with rejected_by("npu_kv_rmsnorm_rope_cache_v2: expected ckv_cache to be Char"):
        torch_npu.npu_kv_rmsnorm_rope_cache_v2(**given, ckv_cache_dtype=torch.int8)
    with pytest.raises(NotImplementedError, match="8-bit and 4-bit floats"):
        torch_npu.npu_kv_rmsnorm_rope_cache_v2(**given, k_cache_dtype=torch.float8_e5m2)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("kv", lambda kv: kv[0], "4D tensor expected for input kv"),
        ("kv", lambda kv: kv.int(), "kv to be float16"),
        ("kv", lambda kv: kv[:1].expand(2**40, -1, -1, -1), r"at most 2\^36"),
        ("gamma", lambda gamma: gamma[1:], "gamma to have shape"),
        ("sin", lambda sin: sin[:1], "sin to have shape"),
        ("kv", lambda kv: kv[:, :, :3], "cos to broadcast"),
        ("index", lambda index: index[1:], "index to have 10 elements"),
        ("index", lambda index: index.float(), "int32 or int64"),
        ("k_cache", lambda cache: cache[..., :16], r"k_cache to be \[blocks, block_size, 1, 32\]"),
        ("k_cache", lambda cache: cache[:3], "same slots"),
        ("k_cache", lambda cache: cache.char(), "k_cache to be Half without a scale"),
        ("ckv_cache", lambda cache: cache.repeat(1, 1, 1, 2)[..., :64], "contiguous in NZ order"),
        ("ckv_cache", lambda cache: cache[:1].expand_as(cache), "not to share memory"),
        ("c_kv_scale", lambda _: torch.ones(64).npu(), "ckv_cache to be Char with a scale"),
        ("c_kv_offset", lambda _: torch.ones(64).npu(), "only an offset"),
        ("cache_mode", lambda _: "paged", "one of Norm, PA"),
    ],
)
def test_bad_arguments_change_nothing(name, spoil, message):
    args = arguments("PA_NZ")
    given = on_device(args)
    with rejected_by(f"npu_kv_rmsnorm_rope_cache: .*{message}"):
        torch_npu.npu_kv_rmsnorm_rope_cache(**given | {name: spoil(given.get(name))})
    for cache in CACHES:
        assert_identical(given[cache], args[cache])


def test_bad_sizes():
    with rejected_by("multiple of 16 in NZ order"):
        check(arguments("PA_NZ", sizes=(24, 16)))
    with rejected_by(r"broadcast to \[1, 32\]"):
        check(arguments("PA", quantized=["k_cache"]) | {"k_rope_scale": torch.ones(31)})
    args = arguments("PA_BLK_BNSD")
    with rejected_by("positive block size"):
        check(args | {name: args[name][:, :0] for name in CACHES})


@each_mode
def test_fuzzed_indices_are_stored_or_refused_whole(mode):
    draw, outcomes = random.Random(0), set()
    args = arguments(mode, sizes=(16, 16))
    limit, shape = POSITIONS if mode == "Norm" else BLOCKS * BLOCK_SIZE, args["index"].shape
    wild = [-2, limit, 2**32, 2**63 - 1, -(2**63)]
    for _ in range(40):
        entries = [draw.choice(wild if draw.random() < 0.15 else range(-1, limit)) for _ in range(math.prod(shape))]
        args["index"] = torch.tensor(entries).view(shape)
        outcomes.add(max(entries) < limit)
        if max(entries) < limit:
            check(args)
            continue
        given = on_device(args)
        with pytest.raises(IndexError, match="an element of index"):
            torch_npu.npu_kv_rmsnorm_rope_cache(**given)
        for cache in CACHES:
            assert_identical(given[cache], args[cache])
    assert outcomes == {False, True}
