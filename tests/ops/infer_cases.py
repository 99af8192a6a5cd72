"""The fp64 reference of inference attention, and the layouts and pages that its operators take."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from op_checks import accumulation_type, assert_rounded, normal, to_device

import torch_npu

HEADS, KV_HEADS, SIZE, SCALE = 6, 2, 24, 0.25
# An error of a few epsilons in a score is as much again in its weight, times the size of the score.
ULPS = 64


@dataclass
class Expected:
    """Tensors are [B, N, S, D]."""

    out: torch.Tensor
    lse: torch.Tensor
    magnitude: torch.Tensor

    def map(self, function):
        return Expected(function(self.out), function(self.lse), function(self.magnitude))

    def check(self, out, dtype, lse=None):
        assert_rounded(out, self.out, dtype, magnitude=self.magnitude, ulps=ULPS)
        if lse is not None:
            magnitude = self.lse.abs().nan_to_num(posinf=0) + 1
            assert_rounded(lse, self.lse, accumulation_type(dtype), magnitude=magnitude, ulps=ULPS)


def reference(query, key, value, hidden=None, bias=0.0, sinks=None, scale=SCALE):
    """Attention over whole [B, N, S, D] tensors. Lengths and bands are all spelled out in `hidden`."""
    key, value = (tensor.double().repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    scores = query.double() @ key.mT * scale + bias
    if hidden is not None:
        scores = scores.masked_fill(hidden, -math.inf)
    lse = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        lse = lse.logaddexp(sinks.double().view(-1, 1, 1))
    lse = lse.masked_fill(lse == -math.inf, math.inf)
    weights = (scores - lse).exp()
    return Expected(weights @ value, lse, weights @ value.abs())


def operands(batch, queries, keys, dtype=torch.float32, value_size=SIZE):
    shapes = [(HEADS, queries, SIZE), (KV_HEADS, keys, SIZE), (KV_HEADS, keys, value_size)]
    return [normal((batch, *shape), dtype) for shape in shapes]


def beyond(lengths, size, first=None):
    """[B, size]: true outside each sequence."""
    first = torch.tensor(first or [0] * len(lengths)).unsqueeze(1)
    positions = torch.arange(size) - first
    return (positions < 0) | (positions >= torch.tensor(lengths).unsqueeze(1))


def padding_mask(query_lengths, queries, key_lengths, keys, first_queries=None, first_keys=None):
    rows, columns = beyond(query_lengths, queries, first_queries), beyond(key_lengths, keys, first_keys)
    return rows[:, None, :, None] | columns[:, None, None, :]


def band_mask(queries, keys, shifts, before=math.inf, after=0):
    """[B, 1, queries, keys]: query i of sequence b sees the keys from i + shift - before to i + shift + after."""
    distance = torch.arange(keys) - torch.arange(queries).unsqueeze(1) - torch.tensor(shifts).view(-1, 1, 1, 1)
    return (distance < -before) | (distance > after)


def in_layout(tensor, layout, lengths=None):
    """A [B, N, S, D] tensor in one of the layouts. Packed ones keep the given lengths."""
    if "T" in layout:
        tokens = torch.cat([entry[:, :length] for entry, length in zip(tensor, lengths, strict=True)], 1)
        return (tokens.transpose(0, 1) if layout == "TND" else tokens).contiguous()
    if layout == "BSH":
        return in_layout(tensor, "BSND").flatten(2)
    if layout == "NSD":
        return tensor[0]
    return tensor.permute(["BNSD".index(letter) for letter in layout]).contiguous()


class Pager:
    """Scatters [B, N, S, D] tensors over shuffled pages. Two spare pages, and a spare column of -1, are never read."""

    def __init__(self, batch, keys, page_size):
        self.page_size, self.width = page_size, math.ceil(keys / page_size)
        self.count = batch * self.width + 2
        self.pages = torch.randperm(self.count)[2:].view(batch, self.width)
        self.table = torch.cat([self.pages, torch.full((batch, 1), -1)], 1).int()

    def __call__(self, tensor, layout):
        batch, heads, keys, size = tensor.shape
        poison = math.nan if tensor.is_floating_point() else 99
        padded = tensor.new_full((batch, heads, self.width * self.page_size, size), poison)
        padded[:, :, :keys] = tensor
        cache = tensor.new_full((self.count, heads, self.page_size, size), poison)
        cache[self.pages] = padded.unflatten(2, (self.width, self.page_size)).transpose(1, 2)
        if layout == "NZ":
            return cache.unflatten(3, (-1, 8)).transpose(2, 3).contiguous()
        return in_layout(cache, layout)


def compressed_mask():
    return torch.ones(2048, 2048, dtype=torch.bool).triu_(1)


def call(operator, *tensors, **settings):
    return operator(*to_device(tensors), **{name: to_device(value) for name, value in settings.items()})


def with_defaults(operator, heads, scale):
    defaults = {heads: HEADS, "num_key_value_heads": KV_HEADS, scale: SCALE, "input_layout": "BNSD"}
    return partial(call, operator, **defaults)


fused = with_defaults(torch_npu.npu_fused_infer_attention_score, "num_heads", "scale")
fused_v2 = with_defaults(torch_npu.npu_fused_infer_attention_score_v2, "num_query_heads", "softmax_scale")
prompt = with_defaults(torch_npu.npu_prompt_flash_attention, "num_heads", "scale_value")
incremental = with_defaults(torch_npu.npu_incre_flash_attention, "num_heads", "scale_value")
