"""Inputs, encodings and comparisons that the quantisation tests share."""

import numpy as np
import pytest
import torch
from op_checks import run

INT4 = torch.quint4x2
RANGES = {torch.int8: (-128, 127), torch.uint8: (0, 255), torch.int32: (-(2**31), 2**31 - 1), INT4: (-8, 7)}
EPS = torch.finfo(torch.float32).eps

each_width = pytest.mark.parametrize("width", [torch.int8, INT4], ids=["int8", "int4"])
each_order = pytest.mark.parametrize("by_columns", [False, True], ids=["by_rows", "by_columns"])


def integers(shape, width=torch.int8):
    """Values from the whole range of int8 or int4, as int8."""
    low, high = RANGES[width]
    return torch.randint(low, high + 1, shape, dtype=torch.int8)


def pack(values):
    nibbles = values.numpy().astype(np.uint32).reshape(*values.shape[:-1], values.shape[-1] // 8, 8) % 16
    words = (nibbles << np.arange(0, 32, 4, dtype=np.uint32)).sum(-1, dtype=np.uint32)
    return torch.from_numpy(words.view(np.int32)).contiguous()


def unpack(words):
    nibbles = (words.long().unsqueeze(-1) >> torch.arange(0, 32, 4)) & 15
    return ((nibbles + 8) % 16 - 8).flatten(-2).to(torch.int8)


def stored(weight, width=torch.int8, by_columns=False):
    """A weight [..., k, n] as the operators take it."""
    lines = (weight.mT if by_columns else weight).contiguous()
    lines = pack(lines) if width == INT4 else lines
    return lines.mT if by_columns else lines


def top_19_bits(scale):
    """A float32 cut to the 11 significant bits that the chip's matrix unit keeps, in fp64."""
    fraction, exponent = torch.frexp(scale.double())
    return torch.ldexp((fraction * 2**11).trunc() / 2**11, exponent)


def spaced(tensor):
    """The tensor on the device, with gaps in every dimension that hold other values."""
    backing = torch.full([2 * size + 1 for size in tensor.shape], 99, dtype=tensor.dtype, device="npu")
    return backing[(slice(1, None, 2),) * tensor.dim()].copy_(tensor)


def call(operator, *args, **keywords):
    """`run`, with keywords."""

    def positional(*values):
        return operator(*values[: len(args)], **dict(zip(keywords, values[len(args) :], strict=True)))

    return run(positional, *args, *keywords.values())


def assert_quantized(actual, exact, width=torch.int8, *, magnitude=None, ulps=4):
    """Asserts that `actual` is the nearest integer in range to a value within `ulps` fp32 epsilons of `exact`."""
    assert actual.dtype == (torch.int32 if width == INT4 else width)
    actual = unpack(actual) if width == INT4 else actual
    assert actual.shape == exact.shape
    slack = ulps * EPS * (exact.abs() if magnitude is None else magnitude)
    wrong = ~((actual.double() - exact.clamp(*RANGES[width])).abs() <= 0.5 + slack)
    assert not wrong.any(), f"got {actual[wrong][:5].tolist()} for {exact[wrong][:5].tolist()}"
