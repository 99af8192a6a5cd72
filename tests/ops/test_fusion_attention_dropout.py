import math

import numpy as np
import pytest
import torch
from fusion_cases import (
    CAUSAL,
    HEADS,
    assert_same_function,
    attend,
    diagonals,
    each_path,
    operands,
    packed_operands,
    packed_reference,
    reference,
)
from op_checks import assert_identical, rejected_by, threads
from torch.utils.checkpoint import checkpoint

from torch_npu import _npu_dropout_gen_mask, npu_fusion_attention, npu_fusion_attention_v2, npu_fusion_attention_v3


def generate(size, p, seed=1, offset=0):
    return _npu_dropout_gen_mask(torch.empty(0, device="npu"), size, p, seed, offset)


def unpack(mask, *shape):
    return torch.from_numpy(np.unpackbits(mask.cpu().numpy(), count=math.prod(shape), bitorder="little")).view(shape)


def dropout_factors(queries=5, keys=7, device="npu", dtype=torch.float64, **options):
    """Even weights and an identity for values make the output the mask itself."""
    q, k = (torch.zeros(2, HEADS, tokens, 1, dtype=dtype, device=device) for tokens in (queries, keys))
    v = torch.eye(keys, dtype=dtype, device=device).expand(2, HEADS, -1, -1)
    return attend(q, k, v, **options)[0].cpu() * keys


@pytest.mark.parametrize("device", ["npu", "cpu"])
@pytest.mark.parametrize("create_graph", [False, True])
def test_backward_repeats_the_dropout(device, create_graph):
    inputs = [x.detach().to(device).requires_grad_() for x in operands()]
    torch.manual_seed(0)
    dropout_factors(device=device, keep_prob=0.6)
    factors = dropout_factors(device=device, keep_prob=0.6)
    torch.manual_seed(0)
    first, second = (attend(*inputs, keep_prob=0.6)[0] for _ in range(2))
    assert not torch.equal(first, second)
    exact = reference(*inputs, factors=factors)[0]
    torch.testing.assert_close(second.cpu(), exact)
    gradients = torch.autograd.grad(second.sum(), inputs, create_graph=create_graph)
    torch.testing.assert_close(gradients, torch.autograd.grad(exact.sum(), inputs))


def test_dropout_keeps_its_share_whatever_the_threads():
    with threads(3):
        factors = dropout_factors(127, 101, dtype=torch.float32, keep_prob=0.8, seed=5)
    with threads(1):
        assert_identical(factors, dropout_factors(127, 101, dtype=torch.float32, keep_prob=0.8, seed=5))
    kept = factors > 0
    torch.testing.assert_close(factors, kept.float() / 0.8)
    assert abs(kept.double().mean() - 0.8) < 4 * math.sqrt(0.8 * 0.2 / kept.numel())
    assert not torch.equal(factors, dropout_factors(127, 101, dtype=torch.float32, keep_prob=0.8, seed=5, offset=4))


def test_dropout_draws_from_the_devices_generator():
    inputs = [x.detach().to("npu:1") for x in operands()]
    torch.manual_seed(7)
    others = [torch.get_rng_state(), torch.npu.get_rng_state(0)]
    with torch.inference_mode():
        first, second = (attend(*inputs, keep_prob=0.5) for _ in range(2))
    assert (first[4:6], second[4:6]) == ((7, 0), (7, 12))
    assert_identical(attend(*inputs, keep_prob=0.5, seed=7, offset=12)[0], second[0])
    torch.testing.assert_close([torch.get_rng_state(), torch.npu.get_rng_state(0)], others)


def test_packed_dropout_survives_checkpointing():
    inputs = packed_operands(6, 6)

    def forward(*inputs):
        return attend(*inputs, "TND", actual_seq_qlen=[3, 6], actual_seq_kvlen=[3, 6], keep_prob=0.5)[0]

    torch.manual_seed(1)
    expected = torch.autograd.grad(forward(*inputs).sum(), inputs, create_graph=True)
    torch.manual_seed(1)
    actual = torch.autograd.grad(checkpoint(forward, *inputs, use_reentrant=False).sum(), inputs)
    torch.testing.assert_close(actual, expected)


@each_path
@pytest.mark.parametrize("operator", [npu_fusion_attention, npu_fusion_attention_v2, npu_fusion_attention_v3], ids=str)
def test_the_returned_seed_and_offset_name_the_mask(operator, dtype):
    inputs = operands(37, 70, dtype)
    attend(*inputs, keep_prob=0.5)
    out, _, _, _, seed, offset, *_ = attend(*inputs, operator=operator, keep_prob=0.7, atten_mask=CAUSAL, sparse_mode=3)
    kept = unpack(generate([2, HEADS, 37, 70], 1 - 0.7, int(seed), int(offset)), 2, HEADS, 37, 70)
    assert_same_function(out, reference(*inputs, diagonals(37, 70) <= 33, factors=kept.double() / 0.7)[0], inputs)


@each_path
def test_packed_scores_are_numbered_one_sequence_after_another(dtype):
    inputs, sizes = packed_operands(22, 26, dtype), [HEADS * 3 * 7, 0, HEADS * 19 * 19]
    out = attend(*inputs, "TND", actual_seq_qlen=[3, 3, 22], actual_seq_kvlen=[7, 7, 26], keep_prob=0.5, seed=9)[0]
    kept = unpack(generate([sum(sizes)], 0.5, seed=9), sum(sizes)).split(sizes)

    def dropout(n, queries, keys):
        return {"factors": 2 * kept[n].view(HEADS, queries, keys)}

    assert_same_function(out, packed_reference(*inputs, [3, 3, 22], [7, 7, 26], dropout), inputs)


@each_path
@pytest.mark.parametrize("keep_prob", [0.8])
@pytest.mark.parametrize("operator", [npu_fusion_attention, npu_fusion_attention_v2], ids=str)
def test_any_dropout_mask_decides_in_both_passes(operator, keep_prob, dtype):
    inputs, mask = operands(9, 21, dtype), torch.randint(256, (HEADS * 9 * 21 // 4,), dtype=torch.uint8)
    state = torch.npu.get_rng_state()
    out, *_, seed, offset, _ = attend(*inputs, operator=operator, keep_prob=keep_prob, dropout_mask=mask, offset=8)
    assert (seed, offset) == (0, 8)
    assert_identical(torch.npu.get_rng_state(), state)
    factors = unpack(mask, 2, HEADS, 9, 21).double() / keep_prob
    assert_same_function(out, reference(*inputs, factors=factors)[0], inputs)


@pytest.mark.parametrize(("size", "length"), [([], 16), ([0, 3], 0), ([128], 16), ([3, 43], 32)], ids=str)
def test_masks_come_in_blocks_of_128_bits(size, length):
    used = math.ceil(math.prod(size) / 8)
    assert generate(size, 0).tolist() == [255] * used + [0] * (length - used)
    assert generate(size, 1).tolist() == [0] * length


def test_masks_of_neighbouring_seeds_and_offsets_are_independent():
    count = 2**16
    states = [(0, 0), (1, 0), (0, 1), (0, 12), (-1, 0), (2**32, 0)]
    bits = torch.stack([unpack(generate([count], 0.3, *state), count) for state in states]).double()
    assert (bits.mean(1) - 0.7).abs().max() < 5 * math.sqrt(0.21 / count)
    assert (bits.corrcoef() - torch.eye(len(states))).abs().max() < 5 / math.sqrt(count)


@pytest.mark.parametrize(("size", "p"), [([4], -0.1), ([4], 1.1), ([4], math.nan), ([-4], 0.5), ([2**40] * 2, 0.5)])
def test_generation_rejects_bad_arguments(size, p):
    with rejected_by("_npu_dropout_gen_mask"):
        generate(size, p)
